// One call of a tool. A customer sees its title, and an operator can unfold it.

import { element, forScreenReaders, icon, scrolling } from "./dom.js";
import { words } from "./words.js";

const ICONS = { running: "spinner", waiting: "clock", done: "check", failed: "warning", unknown: "warning", refused: "cross", not_run: "cross" };

export function stepNode({ title, state, progress, call }) {
  const isPlain = state === "done" || state === "running";
  const status = isPlain ? forScreenReaders(words[state]) : element("span", "state", words[state]);
  const text = element("span", "", element("span", "title", title), " ", status, progress && element("span", "state", progress));
  if (!call) return element("div", `step ${state}`, element("div", "line", icon(ICONS[state]), text));
  const facts = [call.cached && words.cached, call.elapsed_ms >= 0 && timeOf(call.elapsed_ms)].filter(Boolean).join(" · ");
  const summary = element("summary", "line", icon(ICONS[state]), text, element("code", "", call.tool_name), element("span", "facts", facts));
  const blocks = [call.arguments, call.result].filter(Boolean).map((each) => scrolling(element("pre", "", each)));
  return element("details", `step ${state}`, summary, ...blocks);
}

export function thoughtNode() {
  return element("details", "thought", element("summary", "line", words.reasoning), scrolling(element("pre")));
}

function timeOf(ms) {
  return ms < 1000 ? `${Number(ms.toPrecision(ms < 100 ? 2 : 3))} ms` : `${(ms / 1000).toFixed(1)} s`;
}
