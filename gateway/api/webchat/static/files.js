// Pictures, downloads and sources.

import { element, icon, link } from "./dom.js";
import { GATEWAY } from "./session.js";
import { sizeOf, words } from "./words.js";

export const addressOf = (given) => (given?.startsWith("/") ? GATEWAY + given : given);

export function fileNode(file) {
  const href = addressOf(file.link);
  if (!(file.is_picture && href)) return chip(file, href);
  const image = Object.assign(element("img"), { src: href, alt: file.name });
  const made = link("picture", href, image);
  image.onerror = () => {
    made.className = "chip";
    made.replaceChildren(...chip(file).childNodes);
  };
  return made;
}

function chip({ name, size }, href) {
  const made = link("chip", href, icon("file"), element("span", "name", name), size >= 0 && element("span", "quiet", sizeOf(size)));
  made.removeAttribute("target"); // it is a download
  return made;
}

export function sourceList(sources) {
  const items = sources.map(({ title, link: given, page, heading }, index) => {
    const place = [page && words.page(page), heading !== title && heading].filter(Boolean).join(" · ");
    const text = element("span", "", link("", addressOf(given), title), place && element("span", "quiet", ` ${place}`));
    return element("li", "", element("span", "number", String(index + 1)), text);
  });
  return Object.assign(element("ol", "sources", ...items), { ariaLabel: words.sources });
}

/** For a bracket such as `[k3x9ab]`: its sources' numbers, as links. */
export function citationsIn(bracket, sources) {
  const numbers = sources.flatMap(({ label, title, link: given }, index) => {
    if (!bracket.toLowerCase().includes(label)) return [];
    return Object.assign(link("number", addressOf(given), String(index + 1)), { title, ariaLabel: words.source(index + 1) });
  });
  return numbers.length ? numbers : null;
}
