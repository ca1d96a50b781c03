// One question and its reply. Drawing it again keeps each node that has not changed.

import { copyButton } from "./clipboard.js";
import { button, element, forScreenReaders, icon, setChildren } from "./dom.js";
import { addressOf, citationsIn, fileNode, sourceList } from "./files.js";
import { blocksOf } from "./markdown.js";
import { stepNode, thoughtNode } from "./steps.js";
import { signInLink, waitNode } from "./waits.js";
import { words } from "./words.js";

const HURRIED = ["max_steps", "repeated"];

export function typingNode() {
  return element("div", "typing", forScreenReaders(words.typing), element("i"), element("i"), element("i"));
}

export function questionNode(text, files) {
  const bubble = text && element("p", "question", text);
  return element("div", "asked", forScreenReaders(words.you), ...files, bubble);
}

export class TurnView {
  node = element("div", "turn");
  #reply = element("div", "reply");
  #actions;
  /** The nodes of the last drawing and of this one, each by what it was made from. */
  #before = new Map();
  #now = new Map();

  /** `actions` has `retry(turn)` and `decide(wait, decision)`. */
  constructor(actions) {
    this.#actions = actions;
  }

  draw(turn, isLast) {
    this.turn = turn;
    this.#before = this.#now;
    this.#now = new Map();
    const attached = turn.attached.map((file, index) => this.#file(file, `attached ${index}`));
    const question = turn.question !== null && this.#kept(["question", turn.question], () => questionNode(turn.question, attached));
    const nodes = [
      ...turn.parts.map((part, index) => this.#part(part, index)),
      ...turn.files.map((file) => this.#file(file, "made")),
      ...turn.waits.map((wait) => this.#kept(wait, () => waitNode(wait, (decision) => this.#actions.decide(wait, decision)))),
      ...(turn.state === "running" ? this.#progress() : this.#ending(isLast)),
    ].filter(Boolean);
    setChildren(this.#reply, nodes.length ? [this.#kept("who", () => forScreenReaders(words.assistant)), ...nodes] : []);
    setChildren(this.node, [question, this.#reply].filter(Boolean));
  }

  #kept(source, make) {
    const key = JSON.stringify(source);
    this.#now.set(key, this.#before.get(key) ?? make());
    return this.#now.get(key);
  }

  #part(part, index) {
    if (part.type === "step") {
      const holder = this.#kept(["step", index], () => element("div", "steps"));
      const step = this.#kept([index, part], () => Object.assign(stepNode(part), { open: holder.firstChild?.open }));
      setChildren(holder, [step]);
      return holder;
    }
    if (part.type === "thought") {
      const thought = this.#kept(["thought", index], thoughtNode);
      thought.lastChild.textContent = part.text;
      return thought;
    }
    return part.text.trim() && this.#text(part, index);
  }

  #text({ text }, index) {
    const { sources, state, parts } = this.turn;
    const node = this.#kept(["text", index], () => element("div", "answer"));
    // A screen reader then reads it once, when it is whole.
    node.ariaBusy = state === "running" && index === parts.length - 1 ? "true" : null;
    const blocks = this.#kept([index, text, sources], () => {
      const fresh = blocksOf(text.trim(), (bracket) => citationsIn(bracket, sources));
      return fresh.map((block, place) => (block.isEqualNode(node.childNodes[place]) ? node.childNodes[place] : block));
    });
    setChildren(node, blocks);
    return node;
  }

  /** Each page brings a new link to the same file, and a picture is not to load again for that. */
  #file(file, place) {
    const node = this.#kept([place, file.name, file.size, file.link?.split("?")[0]], () => fileNode(file));
    if (node.href) node.href = addressOf(file.link);
    return node;
  }

  *#progress() {
    const { parts, waits } = this.turn;
    const isAtWork = parts.some((part) => part.state === "running");
    if (!waits.length && !isAtWork && parts.at(-1)?.type !== "text") yield this.#kept("typing", typingNode);
  }

  *#ending(isLast) {
    const { state, question, attached, parts, sources, sign_in, problem, tokens } = this.turn;
    const texts = parts.filter((part) => part.type === "text" && part.text.trim()).map((part) => part.text.trim());
    if (sources.length) yield this.#kept(sources, () => sourceList(sources));
    if (isLast) yield* sign_in.map((each) => this.#kept(each, () => signInLink(each)));
    const remark = this.#remark(texts.length > 0);
    const mayRetry = isLast && (question || attached.length > 0) && (state === "failed" || state === "stopped" || remark === words.empty);
    if (remark) {
      yield this.#kept([remark, problem, mayRetry], () => {
        const retry = mayRetry && button("button small", () => this.#actions.retry(this.turn), icon("retry"), words.retry);
        return element("div", `notice ${state}`, element("p", "", remark, problem && element("span", "problem", problem)), retry);
      });
    }
    if (texts.length && state !== "open") {
      yield this.#kept([texts, tokens], () => {
        const copy = copyButton(words.copy, () => texts.join("\n\n"));
        return element("div", "after", copy, tokens && element("span", "quiet", words.tokens(...tokens)));
      });
    }
  }

  #remark(hasText) {
    const { state, code, parts } = this.turn;
    if (state === "stopped") return words.stopped;
    if (state === "cut_short") return words.cutShort;
    if (state === "failed" && code === "insufficient_quota") return words.spent;
    if (state === "failed") return parts.some((part) => part.state === "done") ? words.halfDone : words.noAnswer;
    if (state === "answered" && !hasText) return words.empty;
    return HURRIED.includes(code) && words.hurried;
  }
}
