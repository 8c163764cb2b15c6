// Stored messages as elements. Other programs write transcripts too, so no field is taken for granted.

import { h } from "../dom.js";
import { count, moment } from "../format.js";
import { icon } from "../icons.js";
import { Markdown } from "../markdown.js";
import { copyButton, openDialog } from "../widgets.js";

const SUMMARY_CHARS = 200;
const MAX_PROGRESS_CHARS = 20_000;
/** Of messages that have the user's role, but that no person wrote. */
const ORIGINS = new Map([
  ["inter_session", "Message from another session"],
  ["internal_system", "Message from a background job"],
]);

export const entryId = (message) => message.__openclaw.id;

function blocksOf({ content }) {
  if (typeof content === "string") return [{ type: "text", text: content }];
  return Array.isArray(content) ? content.filter(Boolean) : [];
}

const ofType = (message, type) => blocksOf(message).filter((block) => block.type === type);
export const textOf = (message) =>
  ofType(message, "text")
    .map((block) => block.text)
    .join("");

export function picture({ mimeType, data }) {
  const image = () => h("img", { src: `data:${mimeType};base64,${data}`, alt: "Attached image" });
  const enlarge = () => openDialog("Image", image(), ".lightbox");
  return h("button.picture", { type: "button", title: "Enlarge", onclick: enlarge }, image());
}

const picturesOf = (message) =>
  ofType(message, "image")
    .filter((block) => block.data)
    .map(picture);

export function userBubble(text, pictures, title) {
  return [pictures.length > 0 && h(".pictures", pictures), text && h(".bubble", { dir: "auto", title }, text)];
}

function note(text) {
  return h(".note", { dir: "auto" }, text);
}

/** A fold whose content is built when it is first opened. */
function fold(selector, summary, content) {
  const details = h(`details${selector}`, h("summary", summary, icon("chevron")));
  details.addEventListener("toggle", () => details.append(content()), { once: true });
  return details;
}

class ToolCard {
  #status = h("span.tool-status");
  #output = h(".tool-output");
  #progress = null;
  isOpen = true;

  constructor(name, parameters) {
    const gist = Object.values(parameters ?? {}).find((value) => typeof value === "string") ?? "";
    const main = String(parameters?.command ?? parameters?.path ?? gist).slice(0, SUMMARY_CHARS);
    const summary = [this.#status, h("strong", String(name ?? "tool")), h("code", main)];
    const body = () => h(".tool-body", parameters && h("pre", JSON.stringify(parameters, null, 2)), this.#output);
    this.element = fold(".tool", summary, body);
  }

  /** A call without a result runs only while its session does. */
  setRunning(isRunning) {
    const state = isRunning ? "running" : "unanswered";
    if (this.isOpen && this.element.dataset.state !== state) this.#mark(state, isRunning ? h("span.spinner") : "–");
  }

  progress(text) {
    if (!this.isOpen) return;
    this.#progress ??= this.#output.appendChild(h("pre"));
    this.#progress.textContent = (this.#progress.textContent + text).slice(-MAX_PROGRESS_CHARS);
  }

  finish(result) {
    this.isOpen = false;
    this.#mark(result.isError ? "failed" : "done", icon(result.isError ? "close" : "check"));
    this.#output.replaceChildren(h("pre", textOf(result) || "No output"), ...picturesOf(result));
  }

  #mark(state, sign) {
    this.element.dataset.state = state;
    Object.assign(this.#status, { role: "img", ariaLabel: state }).replaceChildren(sign);
  }
}

/** A stretch of the conversation, in which a tool's result finds the card of its call. */
export class Stretch {
  element = h(".stretch");
  cards = new Map();
  #asides;

  constructor(asides = []) {
    this.#asides = asides;
  }

  /** `streamed` is the Markdown of the reply so far, which the message that completes it takes over. */
  add(message, streamed) {
    const node = this.#draw(message, streamed);
    if (node) this.element.append(node);
    this.addAsidesAfter(entryId(message));
  }

  addAsidesAfter(id) {
    for (const aside of this.#asides) if (aside.after === id) this.addAside(aside);
  }

  addAside({ command, text }) {
    this.element.append(h("div", command && h("article.user", userBubble(command, [])), text && note(text)));
  }

  #draw(message, streamed) {
    switch (message.role) {
      case "user":
        if (ORIGINS.has(message.provenance?.kind)) {
          return fold(".mark", ORIGINS.get(message.provenance.kind), () => note(textOf(message)));
        }
        return h("article.user", userBubble(textOf(message), picturesOf(message), moment(message.timestamp)));
      case "assistant":
        return this.#answer(message, streamed);
      case "toolResult": {
        const called = this.cards.get(message.toolCallId);
        const card = called?.isOpen ? called : new ToolCard(message.toolName);
        card.finish(message);
        return card === called ? null : card.element;
      }
      case "bashExecution": {
        const card = new ToolCard("shell", { command: message.command });
        card.finish({ content: message.output, isError: Boolean(message.exitCode) });
        return card.element;
      }
      case "compactionSummary": {
        const size = message.tokensBefore ? ` from ${count(message.tokensBefore)} tokens` : "";
        return mark("compact", `Compacted${size}`, message.summary);
      }
      case "branchSummary":
        return mark("branch", "Continued from an earlier point", message.summary);
      default:
        return textOf(message) && note(textOf(message));
    }
  }

  #answer(message, streamed) {
    const text = textOf(message);
    const thoughts = ofType(message, "thinking")
      .map((block) => block.thinking)
      .join("\n\n")
      .trim();
    const markdown = streamed?.text && text.startsWith(streamed.text) ? streamed : new Markdown();
    markdown.show(text);
    const cards = ofType(message, "toolCall").map((call) => {
      this.cards.set(call.id, new ToolCard(call.name, call.arguments));
      return this.cards.get(call.id).element;
    });
    const about = [message.model, moment(message.timestamp)].filter(Boolean).join(" · ");
    return h(
      "article.assistant",
      thoughts && fold(".thoughts", "Reasoning", () => new Markdown(thoughts).element),
      text && markdown.element,
      cards,
      ending(message),
      text &&
        !cards.length &&
        h(
          "footer",
          copyButton(() => text),
          h("small", about),
        ),
    );
  }
}

function ending({ stopReason, errorMessage }) {
  if (stopReason === "error") return h("p.problem", icon("alert"), String(errorMessage || "The model failed."));
  if (stopReason === "length") return h("p.aside", "Cut off at the model’s output limit.");
  if (stopReason !== "aborted") return null;
  return h("p.aside", errorMessage && errorMessage !== "user" ? `Stopped: ${errorMessage}` : "Stopped");
}

function mark(sign, label, summary) {
  return fold(".mark", [icon(sign), label], () => new Markdown(String(summary || "There is no summary.")).element);
}
