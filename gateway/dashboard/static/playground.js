// Opens the chat element on the session that the page's address names, with the visitor's cookie in place of a token.

import { Session, words } from "../../chat.js";
import { home } from "./common.js";

const LAST_CHAT = "toolway-playground";

const chat = document.getElementById("chat");
const model = document.getElementById("model");
const { session, key } = chat.dataset;

/** In the element, in the page's address, and for the menu's link. */
function rememberChat() {
  const address = new URLSearchParams({ session, key, model: model.value });
  chat.setAttribute("model", model.value);
  history.replaceState(null, "", `?${address}`);
  sessionStorage.setItem(LAST_CHAT, address);
}

function openChat() {
  words.awaitsApprover = "It waits for an approver.";
  model.addEventListener("input", rememberChat);
  rememberChat();
  // With no model, the gateway would choose one.
  chat.addEventListener("toolway-send", (event) => model.reportValidity() || event.preventDefault());
  // The visitor has been signed out, or a restricted session has been deleted, whose id cannot be used again.
  chat.addEventListener("toolway-ended", (event) => {
    event.preventDefault();
    if (event.detail.status === 401) location.reload();
    else location.replace(`?${new URLSearchParams({ session: "", key, model: model.value })}`);
  });
  const routes = { api: `${home}/api`, responses: `${home}/playground/responses` };
  chat.open(new Session({ id: session, query: { key }, headers: { "x-toolway-dashboard": "1" }, isOperators: true, ...routes }));
}

// The menu's link names no session, and leads back to this tab's latest chat.
const lastChat = sessionStorage.getItem(LAST_CHAT);
if (!location.search && lastChat) location.replace(`?${lastChat}`);
else openChat();
