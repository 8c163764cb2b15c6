// The searchable list of sessions. Only the rows near the viewport are fetched and drawn.

import { Disconnected } from "./connection.js";
import { h, morph } from "./dom.js";
import { ago, chatLink, plural, sessionTitle, shortKey } from "./format.js";
import { icon } from "./icons.js";
import { MessageSearch } from "./message-search.js";
import { coalesced } from "./pacing.js";
import { badge, empty, failure, reporting } from "./widgets.js";

const ROW_PX = 54;
const STEP_ROWS = 20;
const WINDOW_ROWS = 80;
const CHANGE_PAUSE_MS = 500;

export class SessionList {
  #connection;
  #search = h("input", { type: "search", placeholder: "Search", "aria-label": "Search sessions and messages" });
  #caption = h(".caption", { role: "status" });
  #rows = h(".session-rows");
  #scroller = h("nav.session-scroller", { "aria-label": "Sessions", tabindex: -1 }, this.#rows);
  #messages;
  #searching = null;
  #page = null;
  #selected = null;
  #asking = new Set();
  #load = coalesced(() => this.#fetch());
  element = h(".sessions", h("label.search", icon("search"), this.#search), this.#caption, this.#scroller);

  constructor(connection, signal) {
    this.#connection = connection;
    this.#messages = new MessageSearch(connection, signal);
    this.#scroller.append(this.#messages.element);
    connection.on("ready sessions.changed", coalesced(this.#load, CHANGE_PAUSE_MS), signal);
    this.#scroller.onscroll = () => this.#offset() !== this.#page?.offset && this.#load();
    this.#search.oninput = () => {
      this.#scroller.scrollTop = 0;
      this.#searching = { names: this.#load(), messages: this.#messages.find(this.#search.value.trim()) };
    };
    this.element.onkeydown = reporting((event) => this.#onKey(event));
    const ageing = setInterval(() => this.#draw(), 60_000);
    signal.addEventListener("abort", () => clearInterval(ageing));
  }

  focus() {
    this.#search.focus();
    this.#search.select();
  }

  select(key) {
    this.#selected = key;
    this.#draw();
  }

  markAsking(keys) {
    this.#asking = keys;
    this.#draw();
  }

  #offset() {
    return Math.max(Math.floor(this.#scroller.scrollTop / ROW_PX / STEP_ROWS) - 1, 0) * STEP_ROWS;
  }

  async #fetch() {
    const query = { search: this.#search.value.trim(), offset: this.#offset(), limit: WINDOW_ROWS };
    try {
      const page = await this.#connection.call("sessions.list", { ...query, includeDerivedTitles: true });
      this.#page = { ...page, ...query };
      this.#draw();
    } catch (error) {
      if (!(error instanceof Disconnected)) morph(this.#rows, failure("The sessions did not load", error, this.#load));
    }
  }

  #draw() {
    if (!this.#page) return;
    const { sessions, totalCount, offset, search } = this.#page;
    const nothing = !search && empty("No sessions yet", "Your conversations will be listed here.");
    morph(this.#caption, totalCount ? plural(totalCount, "session") : search && "No session’s name matches");
    this.#rows.style.height = totalCount ? `${totalCount * ROW_PX}px` : "";
    morph(this.#rows, totalCount ? sessions.map((row, index) => this.#row(row, offset + index)) : nothing);
    // Tab stops once in the list, and the arrows move within it.
    (this.#rows.querySelector("[aria-current]") ?? this.#rows.querySelector("a"))?.setAttribute("tabindex", 0);
  }

  #row(row, index) {
    const { key } = row;
    const style = { top: `${index * ROW_PX}px`, height: `${ROW_PX - 2}px` };
    const title = sessionTitle(row);
    const details = [row.updatedAt && ago(row.updatedAt), title !== shortKey(key) && shortKey(key)];
    return h(
      "a.session",
      { href: chatLink(key), tabindex: -1, "data-key": key, "aria-current": key === this.#selected && "page", style },
      h("span.session-title", { dir: "auto" }, title),
      this.#asking.has(key) ? badge("Asks", "warn") : row.hasActiveRun && h("span.spinner", { title: "Running" }),
      h("small", details.filter(Boolean).join(" · ")),
    );
  }

  async #onKey(event) {
    const stops = () => [this.#search, ...this.#scroller.querySelectorAll(".session, .hit")];
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    const inSearch = event.target === this.#search;
    if (event.isComposing || !(step || (inSearch && event.key === "Enter"))) return;
    event.preventDefault();
    if (inSearch) {
      // What is listed may still be the answer to an earlier search.
      const searching = this.#searching;
      await searching?.names;
      if (!stops()[1]) await searching?.messages;
      if (searching !== this.#searching || document.activeElement !== this.#search) return;
    }
    if (step) stops()[stops().indexOf(event.target) + step]?.focus();
    else stops()[1]?.click();
  }
}
