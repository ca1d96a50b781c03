// Keeps a session's stream open, through restarts and bad networks. A tab that is hidden lets go of it.

import { backOff, hasEnded, pause } from "./session.js";

export class Follower {
  #session;
  #listener;
  #connection = new AbortController();

  /** `listener` has `take(event, isFirst)`, `lost(error)` and `ended(status)`. */
  constructor(session, listener) {
    this.#session = session;
    this.#listener = listener;
  }

  /** Connects afresh, so the next event has all that has happened by now. */
  start() {
    this.stop();
    this.#connection = new AbortController();
    this.#follow(this.#connection.signal);
  }

  stop() {
    this.#connection.abort();
  }

  async #follow(signal) {
    for (let tries = 0; !signal.aborted; tries++) {
      try {
        let isFirst = true;
        for await (const event of this.#session.events(signal)) {
          if (signal.aborted) return;
          this.#listener.take(event, isFirst);
          isFirst = false;
          tries = 0;
        }
      } catch (error) {
        if (signal.aborted) return;
        if (hasEnded(error)) return this.#listener.ended(error.status);
        this.#listener.lost(error);
        if (error.retryAfter) await pause(Math.min(error.retryAfter, 60) * 1000);
      }
      await backOff(tries);
    }
  }
}
