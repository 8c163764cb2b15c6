// The part of the running turn's reply that is not in the transcript yet.

import { h } from "../dom.js";
import { Markdown } from "../markdown.js";
import { textOf } from "./messages.js";

const MAX_THOUGHT_CHARS = 600;

export const isMessageOf = (runId) => (message) => message.idempotencyKey === `${runId}:user`;

/** A reply is all the answers of its run in a row. This is what follows those that are stored. */
function unstored(reply, storedAnswers) {
  let from = 0;
  for (const answer of storedAnswers) {
    const at = reply.indexOf(answer, from);
    if (at >= 0) from = at + answer.length;
    else if (answer.startsWith(reply.slice(from).trim())) return "";
  }
  return reply.slice(from).trimStart();
}

export class LiveReply {
  #runId = null;
  markdown = new Markdown();
  #text = "";
  #storedAnswers = [];
  #frame = 0;
  #thoughts = h("p.aside.plain");
  element = h("article.assistant.live", this.#thoughts, this.markdown.element);

  /** As far as the events have told of it. */
  get run() {
    return this.#runId && { runId: this.#runId, text: this.#text };
  }

  /** `text` is the whole reply so far. */
  write(runId, text) {
    this.#follow(runId);
    this.#text = text;
    this.#thoughts.textContent = "";
    this.#frame ||= requestAnimationFrame(() => this.#draw());
  }

  think(delta) {
    this.#thoughts.textContent = (this.#thoughts.textContent + delta).slice(-MAX_THOUGHT_CHARS);
  }

  /** Catch up with a response of `chat.history`, once the timeline holds its `messages`. */
  align(run, messages) {
    if (this.markdown.element.parentNode !== this.element) {
      this.markdown = new Markdown(); // A stored message has taken the last one over.
      this.element.append(this.markdown.element);
    }
    this.#follow(run?.runId ?? null);
    this.#text = run?.text ?? "";
    const ofRun = run ? messages.slice(messages.findLastIndex(isMessageOf(run.runId)) + 1) : [];
    const answers = ofRun.filter((message) => message.role === "assistant");
    this.#storedAnswers = answers.map((message) => textOf(message).trim()).filter(Boolean);
    this.#draw();
  }

  #follow(runId) {
    if (runId === this.#runId) return;
    this.#runId = runId;
    this.#storedAnswers = [];
    this.#thoughts.textContent = "";
  }

  #draw() {
    cancelAnimationFrame(this.#frame);
    this.#frame = 0;
    this.markdown.show(unstored(this.#text, this.#storedAnswers));
  }
}
