// A session, joined to the transcript and the composer: what each of the user's acts does, and what is said of trouble.

import { asInput } from "./attachments.js";
import { Follower } from "./follower.js";
import { Outbox } from "./outbox.js";
import { hasEnded } from "./session.js";
import { explain, words } from "./words.js";

export class Conversation {
  #session;
  #view;
  #follower;
  #outbox = new Outbox();
  /** The message that is on its way, until its turn is on show. */
  #outgoing = null;
  #isClosed = false;

  /** `view` has the `transcript`, the `composer`, `say(text)`, `showConnection(text)`, `model()` and `ended(status)`. */
  constructor(session, view) {
    this.#session = session;
    this.#view = view;
    this.#follower = new Follower(session, {
      take: (event, isFirst) => this.#take(event, isFirst),
      lost: (error) => view.showConnection(error.status < 500 && session.isOperators ? error.message : words.reconnecting),
      ended: view.ended,
    });
  }

  /** A browser has few connections to one host, so a hidden tab gives its up. */
  setWatched(isWatched) {
    if (isWatched && !this.#isClosed) this.#follower.start();
    else this.#follower.stop();
  }

  close() {
    this.#isClosed = true;
    this.#follower.stop();
    this.#outbox.giveUp();
  }

  /** Gives whether the message was taken. */
  send(message, isRetry = false) {
    if (this.#outgoing) return message.text === this.#outgoing.text && !message.files.length; // it is being sent already
    if (this.#view.transcript.lastTurn?.waits.some((wait) => wait.may_agree)) this.#view.say(words.answerFirst);
    if (this.#running) return false;
    this.#deliver(message, isRetry);
    return true;
  }

  /** The gateway knows the same message again, and goes on after the steps that it has done. */
  async retry({ question, attached }) {
    const files = attached.length ? await this.#attempt(() => this.#session.lastFiles()) : [];
    if (files && !this.#isClosed) this.send({ text: question, files }, true);
  }

  async stop() {
    if (this.#outgoing && !this.#outgoing.isDelivered) return this.#outbox.giveUp();
    if (this.#running) await this.#attempt(() => this.#session.cancel(this.#running));
    else if (this.#outgoing) this.#outgoing.isToStop = true;
  }

  decide(wait, decision) {
    return this.#attempt(async () => {
      try {
        await this.#session.decide(wait.id, decision);
      } catch (error) {
        if (error.status !== 404 && error.status !== 409) throw error;
        this.#view.say(words.tooLate);
      }
      this.#view.composer.box.focus({ preventScroll: true });
      return true;
    });
  }

  earlier(turnId) {
    return this.#attempt(() => this.#session.earlier(turnId));
  }

  get #running() {
    return this.#view.transcript.lastTurn?.response_id;
  }

  #take(event, isFirst) {
    const { transcript, composer } = this.#view;
    if (event.type === "more") return transcript.addText(event.text);
    this.#view.showConnection("");
    if (event.most_file_bytes) composer.attachments.mostBytes = event.most_file_bytes;
    transcript.showPage(event);
    const outgoing = this.#outgoing;
    if (isFirst && outgoing?.isDelivered) {
      this.#setOutgoing(null);
      if (outgoing.isToStop) this.stop();
    }
    composer.isBusy = Boolean(this.#outgoing || this.#running);
  }

  async #deliver(message, isRetry) {
    const { transcript, composer } = this.#view;
    const outgoing = { ...message, isRetry };
    this.#view.say("");
    this.#setOutgoing(outgoing);
    transcript.scrollToEnd();
    try {
      const content = await Promise.all(message.files.map(asInput));
      if (message.text) content.unshift({ type: "input_text", text: message.text });
      await this.#outbox.deliver(this.#session, content, this.#view.model(), () => transcript.markUnsent());
      outgoing.isDelivered = true;
      this.setWatched(true);
    } catch (error) {
      if (this.#isClosed) return;
      this.#setOutgoing(null);
      if (!isRetry) composer.restore(message);
      if (error.name !== "AbortError") this.#complain(error);
    }
  }

  #setOutgoing(outgoing) {
    this.#outgoing = outgoing;
    this.#view.transcript.showOutgoing(outgoing?.isRetry ? null : outgoing);
    this.#view.composer.isBusy = Boolean(outgoing || this.#running);
  }

  /** The message that had not gone when the session ended. */
  get unsent() {
    const outgoing = this.#outgoing;
    return outgoing && !outgoing.isDelivered && !outgoing.isRetry ? outgoing : null;
  }

  async #attempt(work) {
    this.#view.say("");
    try {
      return await work();
    } catch (error) {
      if (!this.#isClosed) this.#complain(error);
      return null;
    }
  }

  #complain(error) {
    if (hasEnded(error)) return this.#view.ended(error.status);
    console.warn("toolway-chat:", error.message);
    this.#view.say(error.isWorded ? error.message : explain(error, this.#session.isOperators));
  }
}
