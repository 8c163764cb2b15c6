// The messages that match a search, listed under the sessions that do.

import { Stretch } from "./chat/messages.js";
import { Disconnected } from "./connection.js";
import { h, morph } from "./dom.js";
import { ago, chatLink, sessionTitle } from "./format.js";
import { coalesced, sleep } from "./pacing.js";
import { failure, openDialog, reporting } from "./widgets.js";

const TYPING_PAUSE_MS = 250;
const LEAD_CHARS = 24;

export class MessageSearch {
  element = h(".hits");
  #connection;
  #query = "";
  #ask = coalesced(() => this.#fetch());

  constructor(connection, signal) {
    this.#connection = connection;
    connection.on("ready", this.#ask, signal);
  }

  /** Resolves once the hits are shown. */
  find(query) {
    this.#query = query;
    morph(this.element, query && waiting("Searching the messages"));
    return this.#ask();
  }

  async #fetch() {
    const query = this.#query;
    if (query) await sleep(TYPING_PAUSE_MS);
    if (!query || query !== this.#query) return;
    try {
      const found = await this.#connection.call("sessions.search", { query });
      if (query !== this.#query) return;
      this.#draw(found);
      if (found.indexing) this.#ask();
    } catch (error) {
      if (query !== this.#query) return;
      if (error instanceof Disconnected) morph(this.element);
      else morph(this.element, failure("The messages cannot be searched", error, this.#ask));
    }
  }

  #draw({ results, sessions, indexing }) {
    const titleOf = (hit) => sessionTitle(sessions.find((row) => row.key === hit.sessionKey));
    const row = (hit) =>
      h(
        "button.hit",
        {
          "data-key": `${hit.sessionId} ${hit.messageId}`,
          tabindex: -1,
          onclick: reporting(() => this.#open(hit, titleOf(hit))),
        },
        h("span.snippet", { dir: "auto" }, marked(hit.snippet, this.#query)),
        h("small.clipped", [hit.timestamp && ago(hit.timestamp), titleOf(hit)].filter(Boolean).join(" · ")),
      );
    const caption = h(".caption", { role: "status" }, results.length ? "In messages" : "No message matches");
    morph(this.element, indexing ? waiting("Indexing older messages") : caption, results.map(row));
  }

  /** In a dialog, since the message may be far back, on another branch or in an archive. */
  async #open({ sessionKey, sessionId, messageId, archived }, title) {
    const { messages } = await this.#connection.call("sessions.excerpt", { sessionId, messageId });
    const pieces = messages.map((message) => {
      const stretch = new Stretch();
      const isSaid = message.role === "user" || message.role === "assistant";
      stretch.add(isSaid ? message : { ...message, role: "custom" });
      stretch.element.classList.toggle("is-found", message.__openclaw.id === messageId);
      return stretch.element;
    });
    const onclick = () => dialog.close();
    const open = h("a.button.primary", { href: chatLink(sessionKey), onclick }, "Open the session");
    const footer = h("footer", h("small", archived && "From before the session last began anew."), open);
    const dialog = openDialog(title, [h(".excerpt", pieces), footer], ".wide");
    dialog.querySelector(".is-found")?.scrollIntoView({ block: "nearest" });
    open.focus();
  }
}

const waiting = (text) => h(".caption.status", { role: "status" }, h("span.spinner"), text);

/** The snippet from just before the first of the query's words, with those words marked. */
function marked(snippet, query) {
  const words = query.match(/[\p{L}\p{N}]+/gu);
  const text = snippet.replace(/\s+/g, " ");
  if (!words) return text;
  const pattern = new RegExp(`(${words.join("|")})`, "iu");
  const from = text.lastIndexOf(" ", text.search(pattern) - LEAD_CHARS) + 1;
  const pieces = `${from ? "…" : ""}${text.slice(from)}`.split(pattern);
  return pieces.map((piece, index) => (index % 2 ? h("mark", piece) : piece));
}
