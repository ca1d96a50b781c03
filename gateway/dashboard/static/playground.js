// An ordinary client of the chat route: a streamed turn in auto mode, in a session, with events.

import { badge, block, call, element, home, notice, parse, verdict } from "./common.js";

const [chat, composer, message, model, send, stop, timeline] = "chat composer message model send stop timeline"
  .split(" ")
  .map((id) => document.getElementById(id));
const session = `playground-${crypto.getRandomValues(new Uint32Array(1))[0].toString(16).padStart(8, "0")}`;
let running = null;

/** As on the Approvals page, invisible characters are spelt out. */
const pretty = (value) =>
  JSON.stringify(value, null, 2).replace(/\p{Cf}/gu, (found) => `\\u${found.codePointAt(0).toString(16).padStart(4, "0")}`);

/** One turn's reply, drawn as its chunks arrive. */
class Reply {
  node = element("div", "reply");
  steps = new Map();
  text = null;
  reasoning = null;

  take({ error, choices, usage, gateway }) {
    if (error) throw new Error(error.message);
    const delta = choices[0]?.delta ?? {};
    if (delta.reasoning_content || delta.reasoning) this.think(delta.reasoning_content || delta.reasoning);
    if (delta.content || delta.refusal) this.write(delta.content || delta.refusal);
    if (gateway?.event) this[gateway.event]?.(gateway);
    if (usage) this.add(element("p", "note", `${usage.prompt_tokens} input and ${usage.completion_tokens} output tokens`));
  }

  write(piece) {
    this.text ??= this.add(element("div", "text"));
    this.text.append(piece);
  }

  think(piece) {
    this.reasoning ??= this.add(element("details", "step", element("summary", "", "Reasoning"), block(""))).lastChild;
    this.reasoning.append(piece);
  }

  tool_call({ call_id, tool_name, arguments: given }) {
    const summary = element("summary", "", element("code", "", tool_name), element("span", "note clamp", pretty(given)));
    const state = summary.appendChild(badge("", "running"));
    this.steps.set(call_id, { state, node: this.add(element("details", "step", summary, block(pretty(given)))) });
  }

  approval_required({ approval }) {
    const step = this.steps.get(approval.call_id);
    const decide = (label, className, approve) => {
      const button = element("button", className, label);
      Object.assign(button.dataset, { call: `POST api/approvals/${approval.id}`, body: JSON.stringify({ approve }) });
      return button;
    };
    step.state.textContent = "needs approval";
    step.node.open = true;
    step.node.lastChild.replaceWith(element("pre", "whole", pretty(approval.arguments))); // a hook may have changed them
    step.node.append(element("div", "row end", decide("Refuse", "danger", false), decide("Approve", "primary", true)));
  }

  tool_result(report) {
    const step = this.steps.get(report.call_id);
    this.settle(step, ...verdict(report));
    step.node.append(block(report.formatted));
    this.steps.delete(report.call_id);
  }

  compaction({ method, messages }) {
    this.add(element("p", "note", `${messages} older messages were ${method === "summary" ? "summarised" : "left out"}.`));
  }

  settle(step, ...badges) {
    step.state.replaceWith(...badges);
    step.node.querySelector(".row")?.remove();
  }

  add(node) {
    this.endText();
    return this.node.appendChild(node);
  }

  end() {
    this.endText();
    for (const step of this.steps.values()) this.settle(step, badge("warning", "stopped"));
  }

  endText() {
    if (this.text) renderMarkdown(this.text);
    this.text = this.reasoning = null;
  }
}

/** If this fails, the plain text stays. */
async function renderMarkdown(node) {
  const body = JSON.stringify({ markdown: node.textContent });
  const response = await call("POST", "playground/markdown", body).catch(() => null);
  if (!response) return;
  const { html } = await response.json();
  following(() => node.replaceWith(element("div", "prose", ...parse(html).body.firstChild.childNodes)));
}

/** Keep the end in view, unless the reader has scrolled away from it. */
function following(change) {
  const atEnd = chat.scrollHeight - chat.scrollTop - chat.clientHeight < 60;
  change();
  if (atEnd) chat.scrollTop = chat.scrollHeight;
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
  }
}

function setRunning(controller) {
  running = controller;
  send.hidden = Boolean(controller);
  stop.hidden = !controller;
  chat.ariaBusy = controller ? "true" : null;
}

async function ask(content) {
  const reply = new Reply();
  const request = {
    model: model.value,
    messages: [{ role: "user", content }],
    stream: true,
    stream_options: { include_usage: true },
    gateway: { mode: "auto", events: true, session_id: session },
  };
  chat.querySelector(".empty")?.remove();
  chat.append(element("p", "question text", content), reply.node);
  chat.scrollTop = chat.scrollHeight;
  setRunning(new AbortController());
  try {
    const response = await call("POST", "chat/completions", JSON.stringify(request), running.signal);
    timeline.hidden = false;
    for await (const chunk of chunksOf(response)) following(() => reply.take(chunk));
  } catch (error) {
    const stopped = running.signal.aborted;
    following(() => reply.add(stopped ? element("p", "note", "Stopped.") : notice("bad", error.message)));
    if (!stopped) message.value ||= content;
  }
  reply.end();
  setRunning(null);
  message.focus();
}

timeline.href = `${home}/session?${new URLSearchParams({ key: timeline.dataset.key, id: session })}`;

composer.addEventListener("submit", (event) => {
  event.preventDefault();
  const content = message.value.trim();
  if (running || !content) return;
  message.value = "";
  ask(content);
});

message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  composer.requestSubmit();
});

stop.addEventListener("click", () => running?.abort());

for (const example of chat.querySelectorAll("[data-example]")) {
  example.addEventListener("click", () => ask(example.textContent));
}
