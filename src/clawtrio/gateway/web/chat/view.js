// One session's chat.
//
// `chat.history` is the only source of what is stored, queued or waiting for approval. An event merely says that it is
// time to look again, so a missed event, a reload and a reconnection all end in the same picture. Only text that is
// being streamed is taken from the events themselves.

import { approvalCard } from "../approval.js";
import { Disconnected } from "../connection.js";
import { h, morph } from "../dom.js";
import { chatLink } from "../format.js";
import { coalesced } from "../pacing.js";
import { empty, failure, reporting } from "../widgets.js";
import { Composer } from "./composer.js";
import { Header, isUnnamed } from "./header.js";
import { isMessageOf, LiveReply } from "./live-reply.js";
import { textOf } from "./messages.js";
import { Timeline } from "./timeline.js";
import { outgoing, queue, whyUnanswered } from "./waiting.js";

const PAGE_MESSAGES = 20;
const CATCH_UP_MESSAGES = 12;
const MAX_LATEST_MESSAGES = 600;
const MAX_MESSAGE_CHARS = 1_000_000;
const TITLE_CHARS = 60;
const ACTIVITIES = { model: "Working", tool: "Running a tool", waiting: "Waiting", stopping: "Stopping" };
const ENDINGS = { final: "A reply has arrived.", error: "The turn failed.", aborted: "The turn was ended." };

export class ChatView {
  #connection;
  #outbox;
  #key;
  #signal;
  #header;
  #timeline;
  #composer;
  #reply = new LiveReply();
  #status = h("div");
  #unsent = h(".stretch");
  #requests = h(".requests");
  #announcer = h(".unseen", { role: "status" });
  /** The latest response of `chat.history`. */
  #state = null;
  #error = null;
  #isCompacting = false;
  #steered = new Set();
  #notices = [];
  #changes = 0;
  #look = coalesced(() => this.#catchUp());

  constructor(app, key, signal) {
    this.#connection = app.connection;
    this.#outbox = app.outbox;
    this.#key = key;
    this.#signal = signal;
    this.#header = new Header(app, key);
    const below = [this.#reply.element, this.#unsent, this.#status];
    this.#timeline = new Timeline((before) => this.#olderPage(before), below, signal);
    const stop = () => this.#abort();
    this.#composer = new Composer(app, key, { send: (text, files) => this.#send(text, files), stop }, signal);
    const dock = h(".dock", h(".column", this.#requests, this.#composer.element));
    this.element = h(".view", this.#header.element, this.#timeline.element, dock, this.#announcer);
    this.#takeDroppedFiles();
    this.#listen();
    this.#refresh();
  }

  focus() {
    this.#composer.focus();
  }

  get #pending() {
    return this.#state?.pendingTurns ?? [];
  }

  get #running() {
    return this.#pending.find((turn) => turn.activity);
  }

  #listen() {
    const on = (names, listener) => this.#connection.on(names, listener, this.#signal);
    const onOwn = (names, listener) => on(names, (event) => event.sessionKey === this.#key && listener(event));
    on("state", () => this.#draw());
    on("ready", () => (this.#isCompacting = false));
    on("ready exec.approval.requested exec.approval.resolved", () => this.#refresh());
    onOwn("session.operation", ({ phase }) => (this.#isCompacting = phase === "start"));
    onOwn("session.message session.operation sessions.changed", () => this.#refresh());
    onOwn("chat", (event) => this.#onChat(event));
    onOwn("agent", (event) => this.#onAgent(event));
    this.#outbox.addEventListener("change", () => this.#refresh(), { signal: this.#signal });
  }

  #onChat({ runId, state, message = {}, noticeFor }) {
    if (state === "delta") return this.#reply.write(runId, textOf(message));
    if (noticeFor !== undefined) this.#notices.push({ id: runId, text: textOf(message) });
    else this.#announcer.replaceChildren(ENDINGS[state]);
    this.#steered.delete(runId);
    this.#refresh();
  }

  #onAgent({ runId, stream, data }) {
    if (stream === "thinking") return this.#reply.think(data.delta);
    if (data.partialResult) return this.#timeline.cards.get(data.toolCallId)?.progress(textOf(data.partialResult));
    if (data.phase === "steered") this.#steered.add(runId);
    this.#refresh();
  }

  #takeDroppedFiles() {
    this.element.addEventListener("dragover", (event) => {
      if (event.dataTransfer.types.includes("Files")) event.preventDefault();
    });
    this.element.addEventListener("drop", (event) => {
      if (event.dataTransfer.files.length) event.preventDefault();
      reporting(() => this.#composer.attach(event.dataTransfer.files))();
    });
  }

  async #send(text, files) {
    await this.#outbox.add(this.#key, text, files);
    this.#timeline.goToEnd();
  }

  #abort(runId) {
    return this.#connection.call("chat.abort", { sessionKey: this.#key, runId });
  }

  #history(limit, before) {
    const shape = { maxChars: MAX_MESSAGE_CHARS, includeImages: true };
    return this.#connection.call("chat.history", { sessionKey: this.#key, limit, before, ...shape });
  }

  async #olderPage(before) {
    try {
      return await this.#history(PAGE_MESSAGES, before);
    } catch (error) {
      if (!(error instanceof Disconnected)) throw error;
      await new Promise((resolve) => this.#connection.on("ready", resolve, this.#signal));
      return this.#olderPage(before);
    }
  }

  #refresh() {
    this.#changes++;
    this.#draw();
    this.#look();
  }

  async #catchUp() {
    try {
      await this.#update();
      await this.#settleOutbox();
      await this.#nameSession();
    } catch (error) {
      if (error instanceof Disconnected || this.#signal.aborted) return;
      this.#error = error;
      this.#draw();
    }
  }

  async #update() {
    const [timeline, reply, changes] = [this.#timeline, this.#reply, this.#changes];
    const isLong = timeline.messages.length > MAX_LATEST_MESSAGES && timeline.isAtEnd;
    let state = this.#state && !isLong ? await this.#history(CATCH_UP_MESSAGES) : null;
    if (!state || state.sessionId !== this.#state.sessionId || !timeline.extend(state, reply.markdown)) {
      state = await this.#history(PAGE_MESSAGES);
      timeline.reset(state, reply.markdown);
    }
    this.#signal.throwIfAborted();
    if (state.sessionKey !== this.#key) location.replace(chatLink(state.sessionKey));
    [this.#state, this.#error] = [state, null];
    // A run that ended while its history was being read may be missing from it. Its text stays until the next look.
    reply.align(state.inFlightRun ?? (changes === this.#changes ? null : reply.run), timeline.messages);
    // The notice that tells other clients how to answer an approval would only repeat its card.
    for (const notice of this.#notices.splice(0)) {
      if (!state.approvals.some(({ id }) => notice.text.includes(id))) timeline.addAside(notice, state);
    }
    this.#header.show(state.sessionInfo);
    this.#draw();
  }

  /** Ask what became of each accepted message that no longer waits or runs, and keep those that went unanswered. */
  async #settleOutbox() {
    for (const message of this.#outbox.of(this.#key)) {
      if (message.state !== "accepted" || this.#pending.some((turn) => turn.runId === message.id)) continue;
      const changes = this.#changes;
      const { turn } = await this.#connection.call("turns.get", { runId: message.id });
      this.#signal.throwIfAborted();
      if (changes !== this.#changes) return;
      if (turn && !turn.outcome) continue;
      const outcome = turn?.outcome ?? { status: "silent" }; // So old that its outcome has expired.
      const wentWell = outcome.status === "answered" || outcome.status === "silent";
      if (wentWell && outcome.command) {
        this.#timeline.addAside({ id: message.id, command: message.text, text: outcome.text }, this.#state);
      }
      if (wentWell || this.#isStored(message)) this.#outbox.remove(message.id);
      else this.#outbox.fail(message, whyUnanswered(outcome));
    }
  }

  /** A name, unlike the first words of a transcript, can be searched for. */
  async #nameSession() {
    const first = this.#timeline.messages.find((message) => message.role === "user" && textOf(message).trim());
    if (!first || !isUnnamed(this.#state.sessionInfo)) return;
    const displayName = textOf(first).trim().replace(/\s+/g, " ").slice(0, TITLE_CHARS).toWellFormed();
    await this.#connection.call("sessions.patch", { key: this.#key, displayName }).catch(() => {});
  }

  #isStored(message) {
    return this.#timeline.messages.some(isMessageOf(message.id));
  }

  #draw() {
    const [outbox, running, { isReady }] = [this.#outbox, this.#running, this.#connection];
    const isPending = (message) => this.#pending.some((turn) => turn.runId === message.id && !turn.activity);
    const unsent = outbox.of(this.#key).filter((message) => !this.#isStored(message) && !isPending(message));
    const discard = (message) => outbox.remove(message.id);
    const actions = {
      discard,
      retry: (message) => this.#send(message.text, message.attachments).then(() => discard(message)),
      edit: (message) => {
        this.#composer.restore(message.text, message.attachments);
        discard(message);
      },
    };
    const cancel = async (runId) => (await this.#abort(runId)).aborted && outbox.remove(runId);
    const approvals = (this.#state?.approvals ?? []).map((approval) => approvalCard(this.#connection, approval));
    const queued = this.#pending.filter((turn) => turn.phase === "queued");

    const focused = document.activeElement;
    const hadFocus = this.element?.contains(focused);
    morph(
      this.#unsent,
      unsent.map((message) => outgoing(message, isReady, actions)),
    );
    morph(this.#requests, approvals, queue(queued, this.#steered, cancel));
    morph(this.#status, this.#statusLine(unsent.length + queued.length));
    this.#composer.setRunning(Boolean(running));
    for (const card of this.#timeline.cards.values()) card.setRunning(Boolean(running));
    // A button that has done its work is gone, and would leave a keyboard's user nowhere.
    if (hadFocus && !focused.checkVisibility() && matchMedia("(hover: hover)").matches) this.focus();
  }

  #statusLine(waiting) {
    if (this.#error) return failure("This conversation did not load", this.#error, () => this.#refresh());
    if (!this.#state) return null;
    const activity = this.#state.approvals.length ? "Waiting for your approval" : ACTIVITIES[this.#running?.activity];
    const doing = this.#isCompacting ? "Summarising the older messages" : activity;
    if (doing) return this.#connection.isReady && h("p.status", h("span.spinner"), doing);
    if (waiting || !this.#timeline.isEmpty) return null;
    const advice = this.#state.sessionInfo.model
      ? h("span", "Write a message, drop in an image, or type ", h("kbd", "/"), " for commands.")
      : h("span", "No model is set up yet. Run ", h("code", "clawtrio setup"), " and restart the gateway.");
    return h(".welcome", h("img", { src: "web/icon.svg", alt: "" }), empty("Start a conversation", advice));
  }
}
