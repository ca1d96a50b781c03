// A model's answer as nodes. markdown-it only reads it: its tokens become elements of a fixed few kinds.
//
// Models write Markdown and plain text alike, so only what is clearly Markdown is read as such. Sums, paths, names with
// underscores, numbers and line breaks stay as they were written.

import { copyButton } from "./clipboard.js";
import { element, link, scrolling } from "./dom.js";
import MarkdownIt from "./markdown-it.js";
import { words } from "./words.js";

const LONGEST = 100000;
const TAGS = new Set("p blockquote ul ol strong em s thead tbody tr th td".split(" "));
/** Any underscore, and stars between two operands, as in `2*3*4` and `(a+b)**2`. */
const NO_EMPHASIS = /_+|(?<=[A-Za-z0-9)\]])\*+(?=[A-Za-z0-9([])/y;
const BAR = /(?<!\\)\|/;
const ROW_EDGES = /^[\s>]*\|?|(?<!\\)\|\s*$/g;
const CITATION = /([[【][^[\]【】\n]{6,200}[\]】])/;

const parser = new MarkdownIt({ linkify: true }).disable(["reference", "escape", "entity", "lheading", "code"]);
parser.linkify.set({ fuzzyLink: false, fuzzyEmail: false }); // `setup.py` is no address
parser.inline.ruler.before("emphasis", "plain_signs", (state, isSilent) => {
  NO_EMPHASIS.lastIndex = state.pos;
  const signs = NO_EMPHASIS.exec(state.src)?.[0].slice(0, state.posMax - state.pos);
  if (!signs) return false;
  if (!isSilent) state.pending += signs;
  state.pos += signs.length;
  return true;
});
// Markdown drops the cells that a row has too many of, as after a bar in `a|b`. They stay in its last one.
parser.core.ruler.before("inline", "long_rows", ({ src, tokens }) => {
  const lines = src.split("\n");
  for (const [start, token] of tokens.entries()) {
    if (token.type !== "tr_open" || tokens[start + 1].type !== "td_open") continue;
    let count = 0;
    while (tokens[start + 1 + 3 * count].type === "td_open") count++; // a cell is three tokens
    const written = lines[token.map[0]].replace(ROW_EDGES, "").split(BAR);
    if (written.length > count) tokens[start + 3 * count - 1].content = written.slice(count - 1).join("|").replaceAll("\\|", "|").trim();
  }
});

/** `cite` gives the nodes for a bracket of sources' labels, or nothing if it is no such thing. */
export function blocksOf(text, cite) {
  const isOnlySigns = !/[\p{L}\p{N}]/u.test(text); // Markdown would make an empty list of `-`
  if (isOnlySigns || text.length > LONGEST) return [element("p", "", text)];
  const root = element("div");
  addTokens(root, parser.parse(text, {}), cite);
  return [...root.childNodes];
}

function addTokens(root, tokens, cite) {
  const open = [root];
  for (const token of tokens) {
    const parent = open.at(-1);
    if (token.nesting < 0) open.pop();
    else if (token.nesting > 0) open.push(openIn(parent, token));
    else if (token.type === "inline") addTokens(parent, token.children, cite);
    else parent.append(...leafOf(token, cite));
  }
}

/** Returns the node that takes the token's contents. */
function openIn(parent, token) {
  if (token.type === "link_open") return parent.appendChild(link("", token.attrGet("href")));
  if (token.type === "heading_open") return parent.appendChild(element("h3", token.tag));
  if (token.type === "table_open") return parent.appendChild(scrolling(element("div", "table"))).appendChild(element("table"));
  if (token.type === "list_item_open") {
    // An item's number is part of its text. The browser would count for itself, and clip a long number.
    const marker = element("span", "marker", token.info ? token.info + token.markup : "•");
    return parent.appendChild(element("li", "", marker, " ")).appendChild(element("div"));
  }
  const alignment = token.attrGet("style")?.replace("text-align:", "");
  return parent.appendChild(element(TAGS.has(token.tag) ? token.tag : "span", alignment));
}

function leafOf(token, cite) {
  switch (token.type) {
    case "softbreak":
    case "hardbreak":
      return [element("br")];
    case "hr":
      return [element("hr")];
    case "code_inline":
      return [element("code", "", token.content)];
    case "fence":
      return [codeBlock(token.content.replace(/\n$/, ""), token.info.trim())];
    case "image": // fetching it could carry the conversation to a stranger
      return [link("", token.attrGet("src"), token.content || token.attrGet("src"))];
    default:
      return token.content.split(CITATION).flatMap((piece, index) => (index % 2 && cite(piece)) || piece);
  }
}

function codeBlock(code, language) {
  const head = element("div", "code-head", element("span", "", language), copyButton(words.copyCode, () => code));
  return element("div", "code", head, scrolling(element("pre", "", element("code", "", code))));
}
