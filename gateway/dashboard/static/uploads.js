// The knowledge page's queue of uploads, in which each file gets its own answer.

import { call, element, home, notice } from "./common.js";
import { confirmed } from "./dialogs.js";
import { refresh } from "./live.js";

const FILES_IN_A_REQUEST = 500;
const FORM_BYTES = 1000; // at most, around each file
const NEW_COLLECTION = "+";
const NAMESAKES_SHOWN = 5;

const upload = document.getElementById("upload");
const { file: picker, collection: choice, fresh: newName } = upload.elements;

function showNewName() {
  newName.hidden = newName.disabled = choice.value !== NEW_COLLECTION;
}
choice.addEventListener("change", showNewName);
addEventListener("pageshow", showNewName); // going back restores the choice

// A request is sent as soon as the one before has left the browser, since from then on the gateway finishes it whether
// or not the page stays open. Only a file of the same name waits for the answer, so that the later one wins.
let lastSent = Promise.resolve();
let unsent = 0;
const answers = new Map();

addEventListener("beforeunload", (event) => unsent && event.preventDefault());

upload.addEventListener("submit", (event) => {
  event.preventDefault();
  const files = [...picker.files];
  const into = choice.value === NEW_COLLECTION ? newName.value : choice.value;
  const what = `${files.length === 1 ? files[0].name : `${files.length} files`}, for ${into}`;
  const report = element("div", "stack long-list", notice("", `${what}: queued.`));
  const say = (tone, text) => report.replaceChildren(notice(tone, `${what}: ${text}`));
  upload.querySelector(".outcome").prepend(report);
  picker.value = "";

  const copies = Promise.all(files.map(copyOf)); // now, since a file may change while it waits
  unsent += 1;
  lastSent = lastSent.then(async () => {
    try {
      if (!(await isMeantFor(into, files))) return say("", "not uploaded.");
      const replies = await sendAll(await copies, into);
      say("", "being indexed…");
      Promise.all(replies).then(async (all) => {
        report.replaceChildren(...outcomeOf(all, into));
        document.dispatchEvent(new Event("changed"));
        await refresh();
      });
    } catch (error) {
      say("bad", `not uploaded. ${error.message}`);
    } finally {
      unsent -= 1;
    }
  });
});

/** A file that another collection has may be a correction of that one, on its way to the wrong place. */
async function isMeantFor(collection, files) {
  const found = await (await tell("namesakes", collection, files)).json();
  if (!found.length) return true;
  const places = found.slice(0, NAMESAKES_SHOWN).map((each) => `${each.name} is already in ${each.collection}.`);
  if (found.length > NAMESAKES_SHOWN) places.push(`So are ${found.length - NAMESAKES_SHOWN} more.`);
  return confirmed(`${places.join(" ")} Upload to ${collection} all the same? Other collections stay as they are.`);
}

function tell(route, collection, files) {
  return call("POST", `knowledge/${route}`, JSON.stringify({ collection, names: files.map(({ name }) => name) }));
}

/** Resolves once all have left the browser, with the promises of the replies. */
async function sendAll(files, into) {
  const replies = [{ documents: [], unreadable: Object.fromEntries(files.filter((each) => each.cause).map(causeOf)) }];
  for (const group of grouped(files.filter((each) => each.copy).map((each) => each.copy))) {
    await Promise.all(group.map(({ name }) => answers.get(`${into}/${name}`)));
    const { sent, answered } = send(group, into);
    for (const { name } of group) answers.set(`${into}/${name}`, answered);
    replies.push(answered);
    await sent;
  }
  const oversized = files.filter((each) => each.isTooLarge);
  if (oversized.length) {
    const noted = tell("oversized", into, oversized).then((response) => response.json());
    replies.push(noted.catch((error) => failureOf(oversized, `it is too large. ${error.message}`)));
  }
  return replies;
}

const causeOf = ({ name, cause }) => [name, cause];

function failureOf(files, message) {
  return { documents: [], unreadable: {}, failure: `${files.map(({ name }) => name).join(", ")}: ${message}` };
}

async function copyOf(file) {
  const { name } = file;
  if (file.size + FORM_BYTES > Number(upload.dataset.limit)) return { name, isTooLarge: true };
  try {
    return { name, copy: new File([await file.arrayBuffer()], name) };
  } catch {
    return { name, cause: "it has been changed or moved since you chose it; choose it again" };
  }
}

/** As few requests as the limit on their size allows. */
function grouped(files) {
  const groups = [];
  let room = 0;
  for (const file of files) {
    if (file.size + FORM_BYTES > room || groups.at(-1).length === FILES_IN_A_REQUEST) {
      groups.push([]);
      room = Number(upload.dataset.limit);
    }
    groups.at(-1).push(file);
    room -= file.size + FORM_BYTES;
  }
  return groups;
}

/** Unlike fetch, XMLHttpRequest tells when the body has been sent. Neither promise is ever rejected. */
function send(files, collection) {
  const form = new FormData();
  for (const file of files) form.append("file", file);
  const request = new XMLHttpRequest();
  request.open("POST", `${home}/api/knowledge/documents?${new URLSearchParams({ collection })}`);
  request.setRequestHeader("x-toolway-dashboard", "1");
  request.responseType = "json";
  const ended = (target) => new Promise((resolve) => target.addEventListener("loadend", resolve));
  const answered = ended(request).then(() => {
    if (request.status === 200) return request.response;
    const { code, message } = request.response?.error ?? {};
    const otherwise = request.status ? `The gateway answered ${request.status}.` : "The gateway cannot be reached.";
    const namesThem = code === "invalid_document" && message.startsWith(`${files[0].name}: `);
    return namesThem ? { documents: [], unreadable: {}, failure: message } : failureOf(files, message ?? otherwise);
  });
  const sent = Promise.race([ended(request.upload), answered]);
  request.send(form);
  return { sent, answered };
}

function outcomeOf(replies, into) {
  const documents = replies.flatMap((reply) => reply.documents);
  const added = documents.filter((each) => !each.replaced);
  const replaced = documents.filter((each) => each.replaced);
  const counted = ({ length }) => `${length} document${length > 1 ? "s" : ""}`;
  const unreadable = replies.flatMap((reply) => Object.entries(reply.unreadable));
  return [
    added.length && notice("good", `Added ${counted(added)} to ${into}.`),
    replaced.length && notice("good", `Replaced ${counted(replaced)} in ${into}.`),
    ...unreadable.map(([name, cause]) => notice("warning", `Not added to ${into}. ${name}: ${cause}`)),
    ...documents.map((each) => each.warning && notice("warning", `In ${into}, ${each.doc_id}: ${each.warning}`)),
    ...replies.map((reply) => reply.failure && notice("bad", `Not added to ${into}. ${reply.failure}`)),
  ].filter(Boolean);
}
