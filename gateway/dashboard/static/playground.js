// A client of the Responses API. The gateway keeps the conversation, and the page's address names its session.
// Each turn is a background response, so it goes on while the page is away.

import { asInput, attached, setAttached } from "./attachments.js";
import { badge, call, element, home, notice, toast, verdict } from "./common.js";
import { refresh } from "./live.js";
import { Reply } from "./reply.js";

const [scroller, chat, composer, message, model, send, stop, timeline] =
  "scroller chat composer message model send stop timeline".split(" ").map((id) => document.getElementById(id));
const LAST_CHAT = "toolway-playground";
const ENDED = ["completed", "incomplete", "failed", "cancelled"];
const RETRY_MS = 1000;

const { session, key } = chat.dataset;
const owner = new URLSearchParams({ key });
const address = new URLSearchParams({ session, key });
let reply = null;
/** The id of the response that is running. */
let running = null;

const fileUrl = (path) => `${home}/api/sessions/${encodeURIComponent(session)}/files/${path.split("/").map(encodeURIComponent).join("/")}?${owner}`;

function addQuestion(text, files) {
  const names = files.length && element("div", "", ...files.map((name) => badge("", name)));
  return chat.appendChild(element("div", "question text", names, text));
}

function addReply() {
  reply = new Reply(fileUrl);
  chat.append(reply.node);
}

function setBusy(isBusy) {
  chat.ariaBusy = isBusy ? "true" : null;
  send.disabled = isBusy;
  send.hidden = Boolean(running);
  stop.hidden = !running;
  stop.disabled = false;
}

/** In the page's address, and for the menu's link. */
function rememberChat() {
  address.set("model", model.value);
  history.replaceState(null, "", `?${address}`);
  sessionStorage.setItem(LAST_CHAT, address);
}

// What has been said

function showPart(part) {
  if (part.type === "question") {
    addQuestion(part.text, part.files);
    return addReply();
  }
  if (!reply) addReply();
  if (part.type === "answer") reply.addAnswer(part.html);
  if (part.type === "note") reply.add(element("p", "note", part.text));
  if (part.type === "ending") reply.end(part);
  if (part.type === "step") {
    const { call_id, tool_name, formatted, success, cached, elapsed_ms } = part;
    reply.openStep(call_id, tool_name, part.arguments);
    reply.closeStep(call_id, success === null ? [] : verdict({ result: { success }, metadata: { cached, elapsed_ms } }), formatted);
  }
}

async function showHistory() {
  setBusy(true);
  try {
    const past = await (await call("GET", `playground/history?${address}`)).json();
    past.parts.forEach(showPart);
    if (past.response_id) await watch(past.response_id);
  } catch (error) {
    chat.append(notice("bad", error.message));
  }
  setBusy(false);
}

// A turn

async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
  }
}

/** Draws a response from its first event, and gives it once it has ended. A broken stream is taken up where it broke. */
async function follow(id) {
  const offline = notice("warning", "The connection to the gateway was lost. Trying again…");
  let last = -1;
  while (true) {
    try {
      const stream = await call("GET", `playground/responses/${id}?${owner}&stream=true&starting_after=${last}`);
      offline.remove();
      for await (const event of eventsOf(stream)) {
        if (event.type === "error") break;
        last = event.sequence_number;
        reply.take(event);
        if (event.gateway?.event.startsWith("approval_")) refresh();
        if (ENDED.includes(event.response?.status)) return event.response;
      }
    } catch (error) {
      if (error.status < 500) {
        offline.remove();
        return { status: "failed", error };
      }
    }
    reply.add(offline);
    await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
  }
}

async function watch(id) {
  if (!reply) addReply();
  running = id;
  setBusy(true);
  const ending = await follow(id);
  running = null;
  reply.end(ending);
  refresh(); // its approvals have ended with it
  return ending;
}

async function start(text, files) {
  const content = [...(text ? [{ type: "input_text", text }] : []), ...(await Promise.all(files.map(asInput)))];
  const request = {
    model: model.value,
    input: [{ role: "user", content }],
    background: true,
    gateway: { mode: "auto", events: true, session_id: session },
  };
  const { id } = await (await call("POST", `playground/responses?${owner}`, JSON.stringify(request))).json();
  if (timeline) timeline.hidden = false;
  return id;
}

async function ask(text, files) {
  addQuestion(text, files.map((file) => file.name));
  addReply();
  scroller.scrollTop = 0; // its end, since it is reversed
  setBusy(true);
  rememberChat();
  let ending;
  try {
    ending = await watch(await start(text, files));
  } catch (error) {
    ending = { status: "failed", error };
    reply.end(ending);
  }
  if (ending.status === "failed" && !message.value && !attached().length) {
    message.value = text;
    setAttached(files);
  }
  setBusy(false);
  message.focus();
}

composer.addEventListener("submit", (event) => {
  event.preventDefault();
  const [text, files] = [message.value.trim(), attached()];
  if (chat.ariaBusy || !(text || files.length)) return;
  message.value = "";
  setAttached([]);
  ask(text, files);
});

message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  composer.requestSubmit();
});

stop.addEventListener("click", async () => {
  stop.disabled = true;
  await call("POST", `playground/responses/${running}/cancel?${owner}`).catch((error) => toast(error.message, "bad"));
  stop.disabled = false;
});

for (const example of scroller.querySelectorAll("[data-example]")) {
  example.addEventListener("click", () => ask(example.textContent, []));
}

// The menu's link names no session, and leads back to this tab's latest chat.
const lastChat = sessionStorage.getItem(LAST_CHAT);
if (!location.search && lastChat) {
  location.replace(`?${lastChat}`);
} else {
  rememberChat();
  showHistory();
}
