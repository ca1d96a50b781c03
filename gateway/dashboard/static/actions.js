// A button or a form with data-call="METHOD path" calls the API, and the page is then brought up to date.
//
//   data-body     JSON to send                     data-field  on an input: its name in the body
//   data-confirm  a question to ask first          data-in     the object of the body that it goes in
//   data-done     what to say afterwards           data-type   anything but "string" is entered as JSON
//   data-then     a page to go to                  data-show   which of `views` fills the form's .outcome
//   data-changes  on a form: send only the fields that have been edited, so as not to undo somebody else's change
//   data-clear    on a form: empty it afterwards
//   data-upload   on a file input: the folder of the API that a chosen file is put into

import { block, call, element, home, notice, toast, verdict } from "./common.js";
import { refresh } from "./live.js";

const views = {
  toolResult: (reply) => [element("div", "row", element("h2", "grow", "Result"), ...verdict(reply)), ...resultBlocks(reply)],

  secret: ({ name, key }) => {
    const copy = element("button", "", "Copy");
    copy.type = "button";
    copy.hidden = !navigator.clipboard;
    copy.addEventListener("click", () => navigator.clipboard.writeText(key).then(() => toast("Copied.")));
    copy.dataset.secret = "";
    return [notice("good", `This is the secret of ${name}. Keep it now: it cannot be shown again.`), block(key), copy];
  },
};

/** A table or a traceback keeps its lines. In JSON they would be one string, so there they are shown first. */
function resultBlocks({ formatted, result, metadata }) {
  const lines = (text) => Object.assign(block(text), { className: "lines" });
  if (metadata.format !== "json") return [lines(formatted)];
  const texts = textsIn([result.error, result.data]).filter((text) => text.trim().includes("\n"));
  if (!texts.length) return [block(formatted)];
  const asSent = element("details", "", element("summary", "note", "As the model gets it"), block(formatted));
  return [...texts.slice(0, 10).map(lines), asSent];
}

const textsIn = (value) => (typeof value === "string" ? [value] : Object.values(value ?? {}).flatMap(textsIn));

function bodyOf(source, submitter) {
  if (!source.dataset.body && !source.matches("form")) return undefined;
  const body = JSON.parse(source.dataset.body ?? "{}");
  for (const input of source.querySelectorAll("[data-field]")) {
    const skipped = input.matches("button") ? input !== submitter : input.type === "radio" && !input.checked;
    const isWanted = "changes" in source.dataset ? isEdited(input) : input.value !== "" || "required" in input.dataset;
    if (skipped || !isWanted) continue;
    const holder = input.dataset.in ? (body[input.dataset.in] ??= {}) : body;
    holder[input.dataset.field] = valueOf(input);
  }
  return JSON.stringify(body);
}

const isEdited = (input) => (input.type === "checkbox" ? input.checked !== input.defaultChecked : input.value !== input.defaultValue);

function bytesIn(text) {
  const [, number, prefix = "", binary] = text.trim().match(/^(\d+(?:\.\d+)?) *(?:([kmgt])(i)?)?b?$/i) ?? [];
  if (!number) throw new Error(`"${text}" is not a size. Write a number of bytes, or one such as 64 MB or 1 GiB.`);
  return Math.round(number * (binary ? 1024 : 1000) ** (prefix ? "kmgt".indexOf(prefix.toLowerCase()) + 1 : 0));
}

function valueOf(input) {
  const { type = "string", field } = input.dataset;
  if (input.type === "checkbox") return input.checked;
  if (type === "string") return input.value;
  // A list that narrows the checkbox of the same field.
  if (type === "grant" && input.value === "") return input.form.querySelector(`[type=checkbox][data-field=${field}]`).checked;
  if (input.value === "" && "changes" in input.form.dataset) return null;
  if (type === "text") return input.value;
  if (type === "list" || type === "grant") return input.value === "[]" ? [] : input.value.split(/[\s,]+/).filter(Boolean);
  if (type === "time") return new Date(`${input.value}Z`).toISOString();
  if (type === "bytes") return bytesIn(input.value);
  if (input.type === "number") return input.valueAsNumber;
  // An id of twenty digits must not be rounded on its way to the tool.
  const exact = (_, value, context) => (typeof value === "number" && context ? JSON.rawJSON(context.source) : value);
  try {
    return JSON.parse(input.value, exact);
  } catch {
    input.focus();
    throw new Error(`${field} must be ${type === "JSON" ? "valid JSON" : `a JSON ${type}`}.`);
  }
}

function confirmed(question) {
  const dialog = document.getElementById("confirm");
  dialog.querySelector("p").textContent = question;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.returnValue), { once: true }));
}

async function perform(source, submitter) {
  const { call: line, confirm, done, then, show } = { ...source.dataset, ...submitter?.dataset };
  if (source.ariaBusy || (confirm && !(await confirmed(confirm)))) return;
  const outcome = show && source.querySelector(".outcome");
  source.ariaBusy = "true";
  try {
    const reply = await (await call(...line.split(" "), bodyOf(source, submitter))).json();
    if (then) return location.assign(`${home}/${then}`);
    if (outcome) outcome.replaceChildren(...views[show](reply));
    if (done) toast(done);
    if ("changes" in source.dataset || "clear" in source.dataset) source.reset();
  } catch (error) {
    if (outcome) outcome.replaceChildren(notice("bad", error.message));
    else toast(error.message, "bad");
  }
  await refresh();
  source.ariaBusy = null;
}

document.addEventListener("click", (event) => {
  // By the second click of a double click, the next approval may have moved under the pointer.
  if (event.detail > 1 && event.target.closest("button[data-field]")) return event.preventDefault();
  const button = event.target.closest("button[data-call]");
  if (button) perform(button);
});

document.addEventListener("submit", (event) => {
  if (!event.target.dataset.call) return;
  event.preventDefault();
  perform(event.target, event.submitter);
});

document.addEventListener("change", async ({ target }) => {
  const [file] = target.dataset.upload ? target.files : [];
  if (!file) return;
  const form = target.closest("form");
  form.ariaBusy = "true";
  try {
    await call("PUT", `${target.dataset.upload}/${encodeURIComponent(file.name)}`, file);
    const path = form.querySelector('[data-field="path"]');
    if (path) path.value = file.name;
    toast(`Attached ${file.name}.`);
  } catch (error) {
    toast(error.message, "bad");
  }
  form.ariaBusy = null;
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) event.target.closest("form[data-show]")?.requestSubmit();
});
