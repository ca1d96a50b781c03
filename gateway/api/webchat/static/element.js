// <toolway-chat>: its attributes, its frame, and which session it is in.

import { Composer } from "./composer.js";
import { Conversation } from "./conversation.js";
import { button, element, icon } from "./dom.js";
import { Session, backOff, mayPass } from "./session.js";
import { Transcript } from "./transcript.js";
import { words } from "./words.js";

export { Session, words };

const STYLES = new URL("chat.css", import.meta.url).href;

export class ToolwayChat extends HTMLElement {
  static observedAttributes = ["token", "token-url", "heading", "greeting", "placeholder"];

  #view = null;
  #heading = element("h2");
  #banner = Object.assign(element("p", "banner"), { role: "status" });
  #alert = Object.assign(element("div", "alert"), { role: "alert" });
  #conversation = null;
  #session = null;
  /** Counts the changes of session, so that a token which comes late is dropped. */
  #changes = 0;
  #hasFetched = false;
  #onVisibility = () => this.#conversation?.setWatched(!document.hidden);

  connectedCallback() {
    document.addEventListener("visibilitychange", this.#onVisibility);
    // The script that has just imported this one may yet change `words`.
    setTimeout(() => {
      if (!this.isConnected) return;
      this.#view ??= this.#build();
      this.#label();
      this.#begin();
    });
  }

  disconnectedCallback() {
    document.removeEventListener("visibilitychange", this.#onVisibility);
    this.#leave();
  }

  attributeChangedCallback(name, before, now) {
    if (!this.#view || before === now) return;
    this.#label();
    if (name.startsWith("token") && this.isConnected) {
      this.#session = null;
      this.#begin();
    }
  }

  /** For a page that reaches a session in some other way than by its token. */
  open(session) {
    this.#session = session;
    if (this.#view) this.#begin();
  }

  /** Sends a message as the user. Gives whether it was taken, which it is not during a turn. */
  send(text) {
    return this.#send({ text, files: [] });
  }

  focus(options) {
    this.#view?.composer.box.focus(options);
  }

  #send(message) {
    const isWanted = this.dispatchEvent(new CustomEvent("toolway-send", { detail: { text: message.text }, bubbles: true, cancelable: true }));
    return Boolean(isWanted && this.#conversation?.send(message));
  }

  #build() {
    const say = (text) => this.#alert.replaceChildren(text ? element("p", "", text) : "");
    const transcript = new Transcript({
      retry: (turn) => this.#conversation?.retry(turn),
      decide: (wait, decision) => this.#conversation?.decide(wait, decision),
      earlier: (turnId) => this.#conversation?.earlier(turnId),
    });
    const composer = new Composer({
      send: (message) => this.#send(message),
      stop: () => this.#conversation?.stop(),
      complain: say,
    });
    const header = element("header", "", element("span", "avatar", icon("chat")), this.#heading, Object.assign(element("slot"), { name: "actions" }));
    const frame = element("section", "frame", header, this.#banner, transcript.node, element("footer", "", this.#alert, composer.node));
    header.part = "header";
    composer.takeDropsOn(frame);
    const styles = Object.assign(element("link"), { rel: "stylesheet", href: STYLES });
    frame.hidden = true;
    styles.onload = styles.onerror = () => {
      frame.hidden = false;
      if (this.hasAttribute("autofocus")) this.focus();
    };
    this.attachShadow({ mode: "open" }).append(styles, frame);
    this.addEventListener("click", ({ target }) => {
      const suggestion = target.closest("[slot=suggestions]");
      if (suggestion && this.send(suggestion.textContent.trim())) this.focus();
    });
    const showConnection = (text) => this.#banner.textContent === text || (this.#banner.textContent = text);
    return { frame, transcript, composer, say, showConnection, model: () => this.getAttribute("model") || undefined, ended: (status) => this.#end(status) };
  }

  #label() {
    const { frame, transcript, composer } = this.#view;
    frame.ariaLabel = this.#heading.textContent = this.getAttribute("heading") ?? words.heading;
    transcript.greeting.textContent = this.getAttribute("greeting") ?? words.greeting;
    composer.box.placeholder = this.getAttribute("placeholder") ?? words.placeholder;
  }

  #leave() {
    const unsent = this.#conversation?.unsent;
    this.#changes++;
    this.#conversation?.close();
    this.#conversation = null;
    if (!this.#view) return unsent;
    this.#view.composer.isBusy = false;
    this.#view.showConnection("");
    this.#view.say("");
    return unsent;
  }

  #begin() {
    this.#leave();
    this.#view.transcript.clear();
    const token = this.getAttribute("token");
    if (this.#session) this.#enter(this.#session);
    else if (token) this.#enter(Session.ofToken(token));
    else if (this.hasAttribute("token-url")) this.#fetchToken();
  }

  #enter(session) {
    if (!session) return this.#end();
    this.#view.composer.node.hidden = false;
    this.#conversation = new Conversation(session, this.#view);
    this.#conversation.setWatched(true);
  }

  /** The session has been deleted or has expired, or its token has been replaced. */
  #end(status = 401) {
    const { transcript, composer } = this.#view;
    const hasBeenOpen = transcript.isLoaded;
    const hadTurns = Boolean(transcript.lastTurn);
    const unsent = this.#leave();
    const change = this.#changes;
    transcript.clear();
    if (unsent) composer.restore(unsent);
    const isOurs = this.dispatchEvent(new CustomEvent("toolway-ended", { detail: { status }, bubbles: true, cancelable: true }));
    if (!isOurs || change !== this.#changes) return;
    const mayRenew = this.hasAttribute("token-url");
    // A new token that fails at once must not make session after session.
    if (mayRenew && (hasBeenOpen || !this.#hasFetched)) return this.#fetchToken(hadTurns ? words.renewed : "");
    this.#offerNewChat(mayRenew ? () => this.#fetchToken() : () => location.reload());
  }

  #offerNewChat(start) {
    this.#view.composer.node.hidden = true;
    this.#alert.replaceChildren(element("div", "ended", element("p", "", words.ended), button("button primary", start, words.newChat)));
  }

  async #fetchToken(remark = "") {
    const change = ++this.#changes;
    this.#hasFetched = true;
    this.#view.say(remark);
    for (let tries = 0; change === this.#changes; tries++) {
      const response = await fetch(this.getAttribute("token-url"), { method: "POST" }).catch(() => ({}));
      const reply = response.ok && (await response.json().catch(() => null));
      if (change !== this.#changes) return;
      const session = reply && Session.ofToken(reply.token);
      if (session) return this.#enter(session);
      if (!mayPass(response)) return this.#offerNewChat(() => this.#fetchToken());
      this.#view.showConnection(words.reconnecting);
      await backOff(tries);
    }
  }
}

if (!customElements.get("toolway-chat")) customElements.define("toolway-chat", ToolwayChat);
