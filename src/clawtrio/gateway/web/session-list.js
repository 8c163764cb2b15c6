// The searchable list of sessions. Only the rows near the viewport are fetched and drawn.

import { Disconnected } from "./connection.js";
import { h, morph } from "./dom.js";
import { ago, chatLink, plural, sessionTitle, shortKey } from "./format.js";
import { icon } from "./icons.js";
import { coalesced } from "./pacing.js";
import { badge, empty, failure } from "./widgets.js";

const ROW_PX = 54;
const STEP_ROWS = 20;
const WINDOW_ROWS = 80;
const CHANGE_PAUSE_MS = 500;

export class SessionList {
  #connection;
  #search = h("input", { type: "search", placeholder: "Search sessions", "aria-label": "Search sessions" });
  #caption = h(".caption", { role: "status" });
  #rows = h(".session-rows");
  #scroller = h("nav.session-scroller", { "aria-label": "Sessions", tabindex: -1 }, this.#rows);
  #page = null;
  #selected = null;
  #asking = new Set();
  #load = coalesced(() => this.#fetch());
  element = h(".sessions", h("label.search", icon("search"), this.#search), this.#caption, this.#scroller);

  constructor(connection, signal) {
    this.#connection = connection;
    connection.on("ready sessions.changed", coalesced(this.#load, CHANGE_PAUSE_MS), signal);
    this.#scroller.onscroll = () => this.#offset() !== this.#page?.offset && this.#load();
    this.#search.oninput = () => {
      this.#scroller.scrollTop = 0;
      this.#load();
    };
    this.element.onkeydown = (event) => this.#onKey(event);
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
    const nothing = search
      ? empty("No session matches", "The search covers names and keys.")
      : empty("No sessions yet", "Your conversations will be listed here.");
    morph(this.#caption, totalCount > 0 && plural(totalCount, "session"));
    this.#rows.style.height = totalCount ? `${totalCount * ROW_PX}px` : "";
    morph(this.#rows, totalCount ? sessions.map((row, index) => this.#row(row, offset + index)) : nothing);
  }

  #row(row, index) {
    const { key } = row;
    const style = { top: `${index * ROW_PX}px`, height: `${ROW_PX - 2}px` };
    const title = sessionTitle(row);
    const details = [row.updatedAt && ago(row.updatedAt), title !== shortKey(key) && shortKey(key)];
    return h(
      "a.session",
      { href: chatLink(key), "data-key": key, "aria-current": key === this.#selected && "page", style },
      h("span.session-title", { dir: "auto" }, title),
      this.#asking.has(key) ? badge("Asks", "warn") : row.hasActiveRun && h("span.spinner", { title: "Running" }),
      h("small", details.filter(Boolean).join(" · ")),
    );
  }

  #onKey(event) {
    const [inSearch, first] = [event.target === this.#search, this.#rows.querySelector("a")];
    if (event.key === "ArrowDown") (inSearch ? first : event.target.nextElementSibling)?.focus();
    else if (event.key === "ArrowUp") (event.target.previousElementSibling ?? this.#search).focus();
    else if (event.key === "Enter" && inSearch) first?.click();
    else return;
    event.preventDefault();
  }
}
