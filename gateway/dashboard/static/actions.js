// A button or a form with data-call="METHOD path" calls the API, and the page is then brought up to date.
// `fields.js` reads its body. Once the call has succeeded, the document gets a `changed` event.
//
//   data-confirm  a question to ask first          data-done  what to say afterwards
//   data-then     a page to go to                  data-show  which of `views` shows the reply
//   data-clear    on a form: empty it afterwards
//   data-own-key  on a form: the secret in its reply replaces whatever let this browser in
//   data-upload   on a file input: the folder of the API that a chosen file is put into

import { call, home, notice, toast } from "./common.js";
import { confirmed, showSecret } from "./dialogs.js";
import { bodyOf, inWordsOf } from "./fields.js";
import { refresh } from "./live.js";
import { resultOf } from "./results.js";

const views = {
  toolResult(reply, form) {
    const outcome = form.querySelector(".outcome");
    outcome.replaceChildren(...resultOf(reply));
    const reveal = () => outcome.scrollIntoView({ block: "nearest" });
    reveal();
    for (const picture of outcome.querySelectorAll("img")) picture.addEventListener("load", reveal);
  },

  async secret(reply, form) {
    form.querySelector(".outcome").replaceChildren();
    const kept = showSecret(reply);
    if (!("ownKey" in form.dataset)) return;
    const body = new URLSearchParams({ key: reply.key });
    // If this fails, the page asks for the key, but only once the dialog has been closed.
    const signedIn = fetch(`${home}/sign-in`, { method: "POST", body, redirect: "manual" }).catch(() => null);
    Promise.all([kept, signedIn]).then(() => location.reload());
    await signedIn;
  },
};

async function perform(source, submitter) {
  const { call: line, confirm, done, then, show } = { ...source.dataset, ...submitter?.dataset };
  if (source.ariaBusy || (confirm && !(await confirmed(confirm)))) return;
  source.ariaBusy = "true";
  try {
    const reply = await (await call(...line.split(" "), bodyOf(source, submitter))).json();
    if (then) return location.assign(`${home}/${then}`);
    if (show) await views[show](reply, source);
    if (done) toast(done);
    if ("changes" in source.dataset || "clear" in source.dataset) source.reset();
    document.dispatchEvent(new Event("changed"));
  } catch (error) {
    complain(source, error.status ? inWordsOf(source, error.message) : error.message);
  }
  await refresh();
  source.ariaBusy = null;
}

function complain(source, message) {
  const outcome = source.querySelector(".outcome");
  if (!outcome) return toast(message, "bad");
  outcome.replaceChildren(notice("bad", message));
  outcome.scrollIntoView({ block: "nearest" });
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
    form.querySelector("output").value = `Attached ${file.name}, as it was at ${new Date().toLocaleTimeString()}.`;
  } catch (error) {
    toast(error.message, "bad");
  }
  target.value = ""; // or else choosing the same file again, once it has been edited, would be no change
  form.ariaBusy = null;
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) event.target.closest("form[data-show]")?.requestSubmit();
});
