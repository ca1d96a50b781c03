// The message that is on its way. Every try has the same Idempotency-Key, so a lost reply never makes a second turn.

import { backOff, mayPass } from "./session.js";

const newKey = () => Array.from(crypto.getRandomValues(new Uint8Array(16)), (byte) => byte.toString(16).padStart(2, "0")).join("");

export class Outbox {
  /** One that may or may not have arrived. If the user sends it again, it has its old key. */
  #unsure = null;
  #sending = new AbortController();

  /** Returns once the gateway has the message. `onTrouble` is called whenever a try has failed and another follows. */
  async deliver(session, content, model, onTrouble) {
    const text = JSON.stringify([session.id, content, model]);
    if (this.#unsure?.text !== text) this.#unsure = { text, key: newKey() };
    const { key } = this.#unsure;
    this.#sending = new AbortController();
    const { signal } = this.#sending;
    const stopped = new Promise((resolve) => signal.addEventListener("abort", resolve));
    for (let tries = 0; ; tries++) {
      try {
        await session.send({ content, model, key }, signal);
        this.#unsure = null;
        return;
      } catch (error) {
        const isTaken = error.status === 409; // by a turn that another tab has just begun
        if (signal.aborted || !(isTaken || mayPass(error))) throw error;
        onTrouble(error);
      }
      await Promise.race([backOff(tries), stopped]);
    }
  }

  giveUp() {
    this.#sending.abort();
  }
}
