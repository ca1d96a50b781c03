// A tool's result, as the page that tries a tool shows it.

import { block, element, home, verdict } from "./common.js";

const PICTURES = ["image/png", "image/jpeg", "image/gif", "image/webp"];
const MOST_TEXTS = 10;

export function resultOf(reply) {
  const head = element("div", "row", element("h2", "grow", "Result"), ...verdict(reply));
  return [head, ...(reply.files ?? []).map(fileOf), ...blocksOf(reply)];
}

const lines = (text) => Object.assign(block(text), { className: "lines" });

/** In JSON a table or a traceback is one string, so each is also shown by itself, with its lines. */
function blocksOf({ formatted, result, metadata }) {
  if (metadata.format !== "json") return [lines(formatted)];
  const labelled = ([place, text]) => element("div", "", element("code", "note", place), lines(text));
  const errors = textsIn(result.error, "error").map(labelled);
  return [...errors, block(formatted), ...textsIn(result.data, "data").slice(0, MOST_TEXTS).map(labelled)];
}

/** Each text of several lines, with its place. */
function textsIn(value, place) {
  if (typeof value === "string") return value.trim().includes("\n") ? [[place, value]] : [];
  return Object.entries(value ?? {}).flatMap(([name, each]) => textsIn(each, `${place}.${name}`));
}

function fileOf({ path, media_type: type, url }) {
  if (!url) return element("p", "", path);
  // The link may begin with the gateway's public address, and this page loads nothing from another origin.
  const href = home.replace(/dashboard$/, "") + url.match(/files\/(sessions|callers|conversations)\/.*/)[0];
  const picture = PICTURES.includes(type) && Object.assign(element("img", ""), { src: href, alt: path });
  const link = Object.assign(element("a", "", `Download ${path}`), { href, download: path.split("/").at(-1) });
  return element("figure", "made", picture, link);
}
