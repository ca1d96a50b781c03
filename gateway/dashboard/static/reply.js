// One reply in the playground: its text, its tool steps, and what it ends with.

import { badge, block, call, element, home, notice, parse, verdict } from "./common.js";

const PICTURES = ["image/png", "image/jpeg", "image/gif", "image/webp"];
const CUT = {
  max_output_tokens: "This answer was cut short: the model reached its limit of output tokens.",
  content_filter: "This answer was cut short by the provider's content filter.",
};
const NEEDS = { approval: "needs approval", confirmation: "needs confirmation", input: "needs an answer", sign_in: "needs a sign-in" };
const HURRIED = {
  max_steps: "The turn reached its limit of steps or calls, so the model had to answer with what it had.",
  repeated: "The model kept repeating a call, so it had to answer with what it had.",
};

export const isPicture = (mediaType) => PICTURES.includes(mediaType);
const note = (text) => element("p", "note", text);
const link = (className, href, ...children) => Object.assign(element("a", className, ...children), { href });
const signInLink = ({ server, url }) => Object.assign(link("button", url, `Sign in to ${server}`), { target: "_blank", rel: "noreferrer" });
const nodesOf = (html) => parse(html).body.childNodes;

export class Reply {
  node = element("div", "reply");
  /** The calls that have no result yet, by their own id, or by their item's until that is known. */
  #steps = new Map();
  /** The messages and reasoning of a stream, by item id. */
  #texts = new Map();
  #latestItem = null;

  /** `fileUrl` gives the address of a path in the session's workspace. */
  constructor(fileUrl) {
    this.fileUrl = fileUrl;
  }

  /** An event of the Responses API. */
  take({ type, item, item_id, delta, response, gateway }) {
    if (type === "response.output_item.added") this.#latestItem = item;
    if (type === "response.output_text.delta" || type === "response.refusal.delta") this.#write(item_id, delta);
    if (type === "response.reasoning_summary_text.delta") this.#think(item_id, delta);
    // The arguments come as text here. In the event `tool_call`, JavaScript has rounded any long number.
    if (type === "response.mcp_call_arguments.delta") this.openStep(item_id, this.#latestItem.name, delta);
    if (type === "response.output_item.done" && item.type === "mcp_call") this.#closeCall(item);
    else if (type === "response.output_item.done") this.#closeText(item);
    if (gateway) this.#takeDetails(gateway);
    if (response) this.#labelSteps(response.gateway.waiting_for);
  }

  /** These need `gateway.events`, which a turn that another client began may not have asked for. */
  #takeDetails(details) {
    const { event, call_id } = details;
    const step = this.#steps.get(call_id);
    if (event === "tool_call") {
      this.#steps.set(call_id, this.#steps.get(this.#latestItem.id));
      this.#steps.delete(this.#latestItem.id);
    }
    if (event === "approval_decided" && step) step.isRefused = !details.approve;
    if (event === "tool_progress") step?.progress.replaceChildren(details.text);
    if (event === "tool_result") this.closeStep(call_id, verdict(details), details.formatted);
    if (event === "abandoned") for (const id of details.item_ids) this.#texts.get(id)?.remove(); // a crash cut them
    if (event === "compaction") {
      this.add(note(`${details.messages} older messages were ${details.method === "summary" ? "summarised" : "left out"}.`));
    }
  }

  add(node) {
    return this.node.appendChild(node);
  }

  // Text

  addAnswer(html) {
    this.add(element("div", "answer prose", ...nodesOf(html)));
  }

  #write(id, piece) {
    if (!this.#texts.has(id)) this.#texts.set(id, this.add(element("div", "answer text")));
    this.#texts.get(id).append(piece);
  }

  #think(id, piece) {
    if (!this.#texts.has(id)) this.#texts.set(id, this.add(element("details", "step", element("summary", "", "Reasoning"), block(""))));
    this.#texts.get(id).lastChild.append(piece);
  }

  async #closeText({ id, type }) {
    const node = this.#texts.get(id);
    if (!node) return;
    const html = type === "message" && (await rendered("answer", JSON.stringify({ text: node.textContent })));
    if (!html) return;
    node.replaceChildren(...nodesOf(html));
    node.classList.replace("text", "prose");
  }

  // Steps

  /** `given` is the arguments' JSON text. */
  openStep(id, name, given) {
    const [state, raw, progress] = [badge("", "running"), block(given), note("")];
    const summary = element("summary", "", element("code", "", name), element("span", "note clamp", given), state);
    const node = this.add(element("details", "step", summary, raw));
    const layOut = async () => {
      const html = await rendered("arguments", given);
      if (html) raw.replaceWith(...nodesOf(html));
    };
    node.addEventListener("toggle", layOut, { once: true });
    this.add(progress).classList.add("text");
    this.#steps.set(id, { node, name, state, progress });
  }

  closeStep(id, badges, result) {
    const step = this.#steps.get(id);
    if (!step) return;
    step.state.replaceWith(...badges);
    step.progress.remove();
    if (result) step.node.append(block(result));
    this.#steps.delete(id);
  }

  #closeCall({ id, status, output, error }) {
    if (status === "completed") this.closeStep(id, [badge("good", "done")], output);
    if (status === "failed") this.closeStep(id, [badge("bad", "failed")], error.content);
  }

  #labelSteps(approvals) {
    for (const [id, { name, state, progress, isRefused }] of this.#steps) {
      const wait = approvals.find((each) => (id.startsWith("mcp_tw") ? each.tool_name === name : each.call_id === id));
      state.textContent = wait ? NEEDS[wait.kind] : isRefused ? "refused" : "running";
      state.classList.toggle("warning", Boolean(wait));
      if (wait?.kind === "sign_in") progress.replaceChildren(signInLink(wait));
    }
  }

  // The end

  /** `response` has ended, in any way. */
  end({ status, error, incomplete_details, usage, gateway }) {
    for (const id of this.#steps.keys()) this.closeStep(id, [badge("warning", "stopped")]);
    const { files = [], sources = [], sign_in = [], stop_reason, usage: total } = gateway ?? {};
    const isEmpty = ![...this.node.querySelectorAll(".answer")].some((answer) => answer.textContent.trim());
    if (status === "failed") this.add(notice("bad", error.message));
    if (status === "cancelled") this.add(note("Stopped."));
    if (status === "incomplete") this.add(notice("warning", CUT[incomplete_details?.reason] ?? "This answer was cut short."));
    if (status === "completed" && isEmpty) this.add(notice("warning", "The model's answer was empty."));
    if (HURRIED[stop_reason]) this.add(notice("warning", HURRIED[stop_reason]));
    this.#addFiles(files);
    if (sign_in.length) this.add(element("div", "row", ...sign_in.map(signInLink)));
    if (sources.length) this.add(element("ul", "sources", ...sources.map(citation))).ariaLabel = "Sources";
    if (usage) this.add(note(`${total?.prompt_tokens ?? usage.input_tokens} input and ${usage.output_tokens} output tokens`));
  }

  /** A file's own `url` expires, and may be on a host that this page may not load from. */
  #addFiles(files) {
    for (const { path } of files.filter((file) => isPicture(file.media_type))) {
      this.add(element("div", "picture", Object.assign(element("img", ""), { src: this.fileUrl(path), alt: path })));
    }
    const download = ({ path, size }) => link("button", this.fileUrl(path), element("span", "clamp", path), element("span", "note", sizeOf(size)));
    if (files.length) this.add(element("div", "row files", ...files.map(download)));
  }
}

/** HTML from the server. If there is none, the plain text stays. */
async function rendered(what, body) {
  try {
    return (await (await call("POST", `playground/${what}`, body)).json()).html;
  } catch {
    return null;
  }
}

/** It leads to the document's own address, or else to the passage, by a link that does not expire. */
function citation({ label, title, doc_id, page, heading, url, passage_url }) {
  const isOwn = /^https?:\/\//i.test(url) && !url.includes("/passages?ticket=");
  const made = link("", isOwn ? url : home + passage_url, title || doc_id);
  Object.assign(made, { target: "_blank", rel: "noreferrer" });
  const place = [page && `page ${page}`, heading !== title && heading].filter(Boolean).join(" · ");
  return element("li", "", element("code", "note", `[${label}] `), made, place && element("span", "note", ` ${place}`));
}

export function sizeOf(bytes) {
  const power = Math.min(Math.floor(Math.log2(bytes || 1) / 10), 3);
  return `${Number((bytes / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB"][power]}`;
}
