// The knowledge page: trying a search, and filtering the documents.

import { badge, call, element, notice } from "./common.js";
import { refresh } from "./live.js";

const CHARS_BEFORE_HIGHLIGHT = 100;

const search = document.getElementById("search");
const filter = document.getElementById("filter");
let latestSearch = null;

search.addEventListener("submit", (event) => {
  event.preventDefault();
  const { query, collection } = search.elements;
  find({ query: query.value, max_chars: 6000, collections: collection.value ? [collection.value] : null });
});

document.addEventListener("changed", () => latestSearch && find({ ...latestSearch }));

async function find(body) {
  latestSearch = body;
  search.ariaBusy = "true";
  const shown = await call("POST", "api/knowledge/search", JSON.stringify(body))
    .then((response) => response.json())
    .then(resultsOf, (error) => [notice("bad", error.message)]);
  if (body !== latestSearch) return;
  search.querySelector(".outcome").replaceChildren(...shown);
  search.ariaBusy = null;
}

/** In place, since loading the page anew would clear the search and the uploads' answers. */
function showOnly(event, words) {
  event.preventDefault();
  filter.elements.q.value = words;
  history.replaceState(null, "", words ? `?${new URLSearchParams({ q: words })}` : location.pathname);
  refresh();
}

filter.addEventListener("submit", (event) => showOnly(event, filter.elements.q.value));
filter.addEventListener("reset", (event) => showOnly(event, ""));

function resultsOf({ results, note }) {
  const said = note ?? (results.length ? null : "Nothing was found.");
  return [...(said ? [notice("", said)] : []), ...results.map(hit)];
}

function hit({ title, doc_id, collection, page, heading, score, weak, content, highlight }, rank) {
  const place = [collection !== "default" && collection, doc_id, page && `page ${page}`, heading];
  const verdict = weak ? badge("warning", "weak match") : badge("accent", score.toFixed(2));
  const head = element("div", "row", element("strong", "grow", title), verdict);
  const note = element("p", "note", place.filter(Boolean).join(" · "));
  const text = weak && rank > 0 ? [compact(content)] : marked(compact(content), compact(highlight));
  return element("article", "hit", head, note, element("p", "text", ...text));
}

/** Pages with no text leave a run of empty lines. */
const compact = (text) => text.replace(/\n{3,}/g, "\n\n");

/** The text from just before the highlight on, so that it is in view without scrolling. */
function marked(content, highlight) {
  const at = highlight ? content.indexOf(highlight) : -1;
  if (at < 0) return [content];
  const before = content.slice(0, at).replace(/\s+/g, " ");
  const isCut = before.length > CHARS_BEFORE_HIGHLIGHT;
  const lead = isCut ? `…${before.slice(-CHARS_BEFORE_HIGHLIGHT).replace(/^\S* /, " ")}` : before;
  return [lead, element("mark", "", highlight), content.slice(at + highlight.length)];
}
