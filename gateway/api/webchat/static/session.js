// The gateway's routes for one session.

/** This file is at chat/VERSION/ under it. */
export const GATEWAY = new URL("../..", import.meta.url).href.replace(/\/$/, "");

const SILENCE_MS = 45000;

export const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
/** Uneven, so that the open chats do not all come back at once after a restart. */
export const backOff = (tries) => pause(Math.min(400 * 2 ** tries, 5000) * (0.75 + Math.random() / 2));
export const hasEnded = (error) => error.status === 401 || error.status === 410;
/** An error with no status is the network's. */
export const mayPass = (error) => !error.status || error.status === 408 || error.status >= 500;

export class Session {
  /** `api` and `responses` are the routes' addresses, and `query` goes on those that name a session or a response. */
  constructor({ id, headers, api = `${GATEWAY}/api`, responses = `${GATEWAY}/v1/responses`, query = {}, isOperators = false }) {
    Object.assign(this, { id, headers, api, responses, query, isOperators });
  }

  /** A token begins with the name of its key and the id of its session. Null for one that is cut or garbled. */
  static ofToken(token) {
    try {
      const address = atob(token.slice("tws_".length).split(".")[0].replaceAll("-", "+").replaceAll("_", "/"));
      const [, id] = JSON.parse(new TextDecoder().decode(Uint8Array.from(address, (each) => each.charCodeAt(0))));
      return new Session({ id, headers: Object.fromEntries(new Headers({ authorization: `Bearer ${token}` })) });
    } catch {
      return null;
    }
  }

  async earlier(before) {
    return (await this.#call("GET", this.#chatUrl({ before }))).json();
  }

  /** The files that came with the latest message, each with its `data`. */
  async lastFiles() {
    const { turns } = await (await this.#call("GET", this.#chatUrl({ with_files: true }))).json();
    return turns.at(-1)?.attached.filter((file) => file.data) ?? [];
  }

  /** The latest turns, and then each change, until the connection ends or falls silent. */
  async *events(signal) {
    const silence = new AbortController();
    let timer = setTimeout(() => silence.abort(), SILENCE_MS);
    try {
      const response = await this.#call("GET", this.#chatUrl({ stream: true }), { signal: AbortSignal.any([signal, silence.signal]) });
      const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
      let rest = "";
      for (let read; !(read = await reader.read()).done; ) {
        clearTimeout(timer);
        timer = setTimeout(() => silence.abort(), SILENCE_MS);
        const lines = (rest + read.value).split("\n");
        rest = lines.pop();
        for (const line of lines) if (line.startsWith("data: ")) yield JSON.parse(line.slice("data: ".length));
      }
    } finally {
      clearTimeout(timer);
      silence.abort();
    }
  }

  /** A background response, so the turn goes on while the page is away. */
  async send({ content, model, key }, signal) {
    const body = { model, input: [{ role: "user", content }], background: true, gateway: { mode: "auto", session_id: this.id } };
    await this.#call("POST", this.#url(this.responses), { body, signal, headers: { "idempotency-key": key } });
  }

  async cancel(responseId) {
    await this.#call("POST", this.#url(`${this.responses}/${responseId}/cancel`));
  }

  async decide(waitId, decision) {
    await this.#call("POST", `${this.api}/approvals/${waitId}`, { body: decision });
  }

  #chatUrl(parameters) {
    return this.#url(`${this.api}/sessions/${encodeURIComponent(this.id)}/chat`, parameters);
  }

  #url(path, parameters) {
    return `${path}?${new URLSearchParams({ ...this.query, ...parameters })}`.replace(/\?$/, "");
  }

  async #call(method, url, { body, signal, headers } = {}) {
    headers = { ...this.headers, ...headers };
    if (body) headers["content-type"] = "application/json";
    // With `no-store` a browser sends `Cache-Control: no-cache`, which would keep every turn from the tools' cache.
    const cache = method === "GET" ? "no-store" : "default";
    const response = await fetch(url, { method, headers, signal, body: JSON.stringify(body), cache });
    if (response.ok) return response;
    const failure = (await response.json().catch(() => null))?.error;
    const error = new Error(failure?.message ?? `The gateway answered ${response.status}.`);
    error.status = response.status;
    error.retryAfter = Number(response.headers.get("retry-after"));
    error.isFinal = failure?.code === "insufficient_quota" || response.headers.get("x-should-retry") === "false";
    throw error;
  }
}
