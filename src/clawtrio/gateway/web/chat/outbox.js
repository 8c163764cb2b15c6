// The user's messages, from the press of Enter until their outcome has been shown.
//
// Each is stored before it is sent, and its id is its idempotency key. So it is safe to send one again whenever its
// acknowledgement is missing, from any tab. Its `state` is "unsent", "accepted" or "failed".

import { Disconnected } from "../connection.js";
import { randomId } from "../identity.js";
import { coalesced } from "../pacing.js";

const ENVELOPE_BYTES = 1024;

export class Outbox extends EventTarget {
  #connection;
  #shelf;
  #messages;
  #flush = coalesced(() => this.#sendAll());

  constructor(connection, shelf, stored) {
    super();
    this.#connection = connection;
    this.#shelf = shelf;
    this.#messages = new Map(stored.sort((a, b) => a.order - b.order).map((message) => [message.id, message]));
    connection.on("ready", this.#flush);
    // The view of a session settles its own messages. This is for those whose session is no longer on the screen.
    connection.on("chat", ({ runId, state, message }) => {
      const own = this.#messages.get(runId);
      if (own && state === "final" && !message?.command && !own.text.startsWith("/")) this.#shelf.delete(runId);
    });
  }

  of(sessionKey) {
    return [...this.#messages.values()].filter((message) => message.sessionKey === sessionKey);
  }

  async add(sessionKey, text, attachments) {
    const limit = this.#connection.hello.policy.maxPayload;
    if (new Blob([JSON.stringify([sessionKey, text, attachments])]).size + ENVELOPE_BYTES > limit) {
      throw new Error(`A message and its files may take ${limit >> 20} MB at most, as they are sent.`);
    }
    const order = performance.timeOrigin + performance.now();
    const message = { id: randomId(), sessionKey, text, attachments, order, state: "unsent" };
    await this.#shelf.put(message.id, message);
    this.#messages.set(message.id, message);
    this.#changed();
    this.#flush();
  }

  fail(message, problem) {
    this.#update(message, { state: "failed", problem });
  }

  remove(id) {
    this.#shelf.delete(id);
    if (this.#messages.delete(id)) this.#changed();
  }

  async #sendAll() {
    for (const message of this.#messages.values()) {
      if (message.state !== "unsent") continue;
      const { id, sessionKey, text, attachments } = message;
      try {
        await this.#connection.call("chat.send", { sessionKey, message: text, attachments, idempotencyKey: id });
        this.#update(message, { state: "accepted" });
      } catch (error) {
        if (error instanceof Disconnected) return;
        this.fail(message, error.message);
      }
    }
  }

  #update(message, changes) {
    if (!this.#messages.has(message.id)) return;
    this.#shelf.put(message.id, Object.assign(message, changes));
    this.#changed();
  }

  #changed() {
    this.dispatchEvent(new Event("change"));
  }
}
