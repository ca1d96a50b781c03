// Keeps each [data-live] part of the page as the server would render it now.

import { parse } from "./common.js";

const EVERY_MS = 2000;
const indicator = document.getElementById("live");
const still = document.querySelector("[data-still]") !== null;
let paused = still;
let latest = 0;

export async function refresh() {
  const mine = ++latest;
  try {
    const response = await fetch(location.href, { signal: AbortSignal.timeout(20000) });
    const fresh = parse(await response.text());
    if (mine !== latest) return; // it may be from before a change
    const signedOut = response.status === 401 || response.status === 403;
    const showsFailure = document.querySelector("[data-failed]") !== null;
    const isGone = response.status === 404 || response.status === 410;
    // The first key, or a new secret for one's own, signs this browser out for a moment. The secret must not be lost.
    if (signedOut && document.querySelector("[data-own-key][aria-busy], #secret[open]")) return;
    if (signedOut || (showsFailure ? response.ok : isGone)) return location.reload();
    if (!response.ok) return show("Stale");
    const focused = document.activeElement;
    for (const part of document.querySelectorAll("[data-live]")) morph(part, fresh.getElementById(part.id));
    if (focused !== document.activeElement) focused.focus({ preventScroll: true }); // its row has moved
    show(paused ? "Paused" : "Live");
  } catch {
    show("Offline");
  }
}

function show(state) {
  indicator.textContent = indicator.dataset.state = state;
}

// Changing nodes in place keeps the focus, the selection, what is being typed and what has been unfolded. An element
// with an id is only ever matched with itself, so a button never comes to stand for another approval.
function morph(node, model) {
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (node.data !== model.data) node.data = model.data;
    return;
  }
  if (node.hasAttribute("data-keep") || node.isEqualNode(model)) return;
  const isUntouched = node.matches("input[value]") && node.value === node.defaultValue;
  for (const name of node.getAttributeNames()) {
    if (!model.hasAttribute(name) && name !== "open" && name !== "aria-busy") node.removeAttribute(name);
  }
  for (const { name, value } of model.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  if (isUntouched) node.value = node.defaultValue; // once it has been typed in, it does not follow by itself
  const wanted = [...model.childNodes].filter(matters);
  const ids = new Set(wanted.map((child) => child.id));
  let held = [...node.childNodes].filter(matters);
  const gone = held.filter((child) => child.id && !ids.has(child.id));
  if (gone.some((child) => child.matches("tr:has(a:focus)"))) return; // newer rows wait until the reader has moved on
  for (const child of gone) child.remove();
  held = held.filter((child) => child.parentNode);
  for (const child of wanted) {
    const index = held.findIndex((each) => each.nodeName === child.nodeName && each.id === child.id);
    const [match] = index < 0 ? [] : held.splice(index, 1);
    if (index !== 0) node.insertBefore(match ?? child, held[0] ?? null);
    if (match) morph(match, child);
  }
  for (const child of held) child.remove();
}

const matters = (node) => node.nodeType === Node.ELEMENT_NODE || node.data.trim() !== "";

async function poll() {
  if (!paused && !document.hidden) await refresh();
  setTimeout(poll, EVERY_MS);
}

indicator.addEventListener("click", () => {
  paused = !paused;
  show(paused ? "Paused" : "Live");
});
if (still) {
  indicator.disabled = true;
  show("Paused");
}
setTimeout(poll, EVERY_MS);
