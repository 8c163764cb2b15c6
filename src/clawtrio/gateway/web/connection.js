// The WebSocket to the gateway: requests, events, and coming back after a break.

const FIRST_RETRY_MS = 250;
const LAST_RETRY_MS = 5000;
const PAIRING_RETRY_MS = 2000;
const HANDSHAKE_MS = 15_000;

/** The request may or may not have reached the gateway. */
export class Disconnected extends Error {
  constructor() {
    super("The gateway is not connected.");
  }
}

/**
 * `state` is "connecting", "ready", "offline", "pairing" or "refused"; in the last two, `refusal` says why.
 * Besides the gateway's events there are "state", and "ready" for each new connection.
 */
export class Connection {
  state = "connecting";
  refusal = null;
  hello = null;
  #identity;
  #socket = null;
  #events = new EventTarget();
  #calls = new Map();
  #lastId = 0;
  #retryMs = FIRST_RETRY_MS;
  #timer = 0;

  constructor(identity) {
    this.#identity = identity;
    addEventListener("online", () => this.state === "offline" && this.open());
  }

  get isReady() {
    return this.state === "ready";
  }

  offers(method) {
    return this.hello.features.methods.includes(method);
  }

  /** `names` are separated by spaces. */
  on(names, listener, signal) {
    for (const name of names.split(" ")) {
      this.#events.addEventListener(name, (event) => listener(event.detail), { signal });
    }
  }

  async call(method, params = {}) {
    if (!this.isReady) throw new Disconnected();
    return this.#request(method, params);
  }

  open() {
    this.#hangUp();
    const url = new URL(".", location.href);
    url.protocol = url.protocol.replace("http", "ws");
    this.#socket = new WebSocket(url);
    this.#socket.onmessage = ({ data }) => this.#receive(JSON.parse(data));
    this.#socket.onclose = () => this.#lost();
    this.#after(HANDSHAKE_MS, () => this.#lost());
  }

  #request(method, params) {
    const id = String(++this.#lastId);
    this.#socket.send(JSON.stringify({ type: "req", id, method, params }));
    return new Promise((resolve, reject) => this.#calls.set(id, { resolve, reject }));
  }

  #receive(frame) {
    if (this.isReady) this.#expectTick();
    if (frame.type === "res") {
      const call = this.#calls.get(frame.id);
      this.#calls.delete(frame.id);
      if (frame.ok) call?.resolve(frame.payload);
      else if (frame.error.details?.code === "CLOSING") call?.reject(new Disconnected());
      else call?.reject(Object.assign(new Error(), frame.error));
    } else if (frame.event === "connect.challenge") {
      this.#greet(this.#socket, frame.payload);
    } else {
      this.#emit(frame.event, frame.payload);
    }
  }

  async #greet(socket, challenge) {
    try {
      const params = await this.#identity.answer(challenge);
      if (socket !== this.#socket) return;
      this.hello = await this.#request("connect", params);
      await this.#identity.admitted(this.hello.auth);
      if (socket !== this.#socket) return;
      await this.#request("sessions.subscribe", {});
    } catch (error) {
      if (error.retryable) this.#lost();
      else if (!(error instanceof Disconnected)) this.#refused(error);
      return;
    }
    this.#retryMs = FIRST_RETRY_MS;
    this.#expectTick();
    this.#enter("ready");
    this.#emit("ready");
  }

  #refused(error) {
    this.#hangUp();
    // Each attempt after a rejection would put a new request before the operator, so a changed id ends the wait.
    const [earlier, requestId] = [this.refusal, error].map((each) => each?.details?.requestId);
    const isPending = requestId && (this.state !== "pairing" || earlier === requestId);
    if (isPending) this.#after(PAIRING_RETRY_MS, () => this.open());
    this.#enter(isPending ? "pairing" : "refused", error);
  }

  #lost() {
    this.#hangUp();
    this.#after(this.#retryMs * (0.5 + Math.random() / 2), () => this.open());
    this.#retryMs = Math.min(2 * this.#retryMs, LAST_RETRY_MS);
    this.#enter("offline");
  }

  /** A connection that died while the machine slept never closes by itself. */
  #expectTick() {
    this.#after(2.5 * this.hello.policy.tickIntervalMs, () => this.#lost());
  }

  #hangUp() {
    clearTimeout(this.#timer);
    if (this.#socket) {
      this.#socket.onmessage = this.#socket.onclose = null;
      this.#socket.close();
      this.#socket = null;
    }
    if (this.isReady) this.state = "connecting";
    this.#calls.forEach((call) => call.reject(new Disconnected()));
    this.#calls.clear();
  }

  #after(ms, action) {
    clearTimeout(this.#timer);
    this.#timer = setTimeout(action, ms);
  }

  #enter(state, refusal = null) {
    Object.assign(this, { state, refusal });
    this.#emit("state");
  }

  #emit(name, detail) {
    this.#events.dispatchEvent(new CustomEvent(name, { detail }));
  }
}
