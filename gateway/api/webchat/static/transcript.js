// The part that scrolls: the greeting, the turns, and the message that is on its way.

import { button, element, icon, iconButton, scrolling, setChildren } from "./dom.js";
import { TurnView, questionNode, typingNode } from "./turn.js";
import { words } from "./words.js";

const NEAR_PIXELS = 200;

export class Transcript {
  greeting = element("p", "greeting");
  /** Whether the conversation has been read, so that an empty one is known to be so. */
  isLoaded = false;
  #actions;
  #chat = null;
  #views = [];
  #turns = element("div", "turns");
  #outgoing = element("div", "turn outgoing");
  #outgoingMessage = null;
  #log = Object.assign(element("div", "log", this.#turns, this.#outgoing), { role: "log", ariaLabel: words.conversation });
  #earlier = Object.assign(button("button small earlier", () => this.#loadEarlier(), words.earlier), { hidden: true });
  #suggestions = Object.assign(element("slot", "suggestions"), { name: "suggestions", hidden: true });
  #welcome = element("div", "welcome", this.greeting, this.#suggestions);
  #scroller = scrolling(element("div", "scroller", element("div", "column", this.#earlier, this.#welcome, this.#log)));
  #latest = Object.assign(iconButton("down", words.latest, () => this.scrollToEnd()), { hidden: true });
  #frame = 0;
  node = element("div", "transcript", this.#scroller, this.#latest);

  /** `actions` has a turn's, and `earlier(turnId)`, which gives a page or nothing. */
  constructor(actions) {
    this.#actions = actions;
    Object.assign(this.#scroller, { role: "region", ariaLabel: words.conversation });
    this.#scroller.addEventListener("scroll", () => {
      // The column is reversed, so its end is at 0 and it stays there as it grows.
      const { scrollTop, scrollHeight, clientHeight } = this.#scroller;
      this.#latest.hidden = -scrollTop < NEAR_PIXELS;
      if (scrollTop < 0 && scrollHeight - clientHeight + scrollTop < NEAR_PIXELS) this.#loadEarlier();
    });
  }

  get lastTurn() {
    return this.#views.at(-1)?.turn;
  }

  scrollToEnd() {
    this.#scroller.scrollTop = 0;
  }

  clear() {
    this.showPage({ chat: null, turns: [], has_earlier: false });
    this.showOutgoing(null);
    this.isLoaded = false;
  }

  /** Its turns take the place of all from its first one on. */
  showPage({ chat, turns, has_earlier }) {
    if (!this.isLoaded) this.#silence();
    const known = new Map(chat === this.#chat ? this.#views.map((view) => [view.turn.id, view]) : []);
    const followsOn = known.has(turns[0]?.id);
    const before = followsOn ? this.#views.filter((view) => view.turn.id < turns[0].id) : [];
    if (!followsOn) this.#earlier.hidden = !has_earlier;
    this.#chat = chat;
    this.isLoaded = true;
    this.#views = [...before, ...turns.map((turn, index) => this.#draw(known.get(turn.id), turn, index === turns.length - 1))];
    this.#arrange();
  }

  addText(text) {
    this.lastTurn.parts.at(-1).text += text;
    cancelAnimationFrame(this.#frame);
    this.#frame = requestAnimationFrame(() => this.#views.at(-1)?.draw(this.lastTurn, true));
  }

  /** `message` has `text` and `files`. Null: nothing is on its way. */
  showOutgoing(message) {
    this.#outgoingMessage = message && { text: message.text, after: this.lastTurn?.id ?? 0 };
    const files = message?.files.map((file) => element("span", "chip", icon("file"), element("span", "name", file.name)));
    setChildren(this.#outgoing, message ? [questionNode(message.text, files), typingNode()] : []);
    this.#outgoing.ariaLive = "off"; // its turn is announced
    this.#arrange();
  }

  markUnsent() {
    this.#outgoing.querySelector(".typing")?.replaceWith(element("p", "quiet unsent", words.sending));
  }

  #draw(view, turn, isLast) {
    view ??= new TurnView(this.#actions);
    view.draw(turn, isLast);
    return view;
  }

  #arrange() {
    const message = this.#outgoingMessage;
    const hasArrived = message && this.lastTurn?.id > message.after && this.lastTurn.question === message.text;
    if (hasArrived) this.#outgoing.replaceChildren();
    setChildren(this.#turns, this.#views.map((view) => view.node));
    this.#welcome.hidden = !this.#earlier.hidden;
    this.#suggestions.hidden = !this.isLoaded || this.#views.length > 0 || Boolean(message);
  }

  async #loadEarlier() {
    if (this.#earlier.hidden || this.#earlier.ariaBusy) return;
    const first = this.#views[0];
    this.#earlier.ariaBusy = "true";
    const page = await this.#actions.earlier(first.turn.id);
    this.#earlier.ariaBusy = null;
    if (!page || first !== this.#views[0]) return;
    this.#silence();
    this.#views.unshift(...page.turns.map((turn) => this.#draw(null, turn, false)));
    if (!page.has_earlier && this.#earlier.matches(":focus")) this.#scroller.focus();
    this.#earlier.hidden = !page.has_earlier;
    this.#arrange();
  }

  /** A screen reader is not to read out old messages as they are loaded. */
  #silence() {
    this.#log.ariaLive = "off";
    setTimeout(() => (this.#log.ariaLive = "polite"), 300);
  }
}
