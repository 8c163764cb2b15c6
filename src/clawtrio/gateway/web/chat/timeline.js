// The scrolling conversation: older pages, the latest messages, and below them whatever is still in progress.
//
// An older page that is far from the viewport keeps only some room and its cursor, and is fetched again when it
// comes near. So the cost of the page does not depend on how far back the user has gone.

import { h } from "../dom.js";
import { failure, iconButton } from "../widgets.js";
import { asidesOf, keepAside } from "./asides.js";
import { entryId, Stretch } from "./messages.js";

const NEAR_PX = 2000;
const AT_END_PX = 40;

export class Timeline {
  /** The latest messages, the oldest first. */
  messages = [];
  #fetchPage;
  #latest = new Stretch();
  #before = null;
  /** The tool results at the top of what is loaded. They are drawn with the page that has their calls. */
  #strays = [];
  #sources = new WeakMap();
  #nearPages = new Set();
  #isAtEnd = true;
  #lastTop = 0;
  #top = h(".timeline-top");
  #pages = h("div");
  #column = h(".column", this.#top, this.#pages, this.#latest.element);
  #scroller = h(".scroller", { tabindex: 0, role: "region", "aria-label": "Conversation" }, this.#column);
  #jump = iconButton("down", "Go to the latest message", () => this.goToEnd(), ".jump");
  #watcher = new IntersectionObserver((changes) => changes.forEach((change) => this.#onNear(change)), {
    root: this.#scroller,
    rootMargin: `${NEAR_PX}px 0px`,
  });
  element = h(".timeline", this.#scroller, this.#jump);

  /** `fetchPage(before)` gives a response of `chat.history`. `below` are the elements after the last message. */
  constructor(fetchPage, below, signal) {
    this.#fetchPage = fetchPage;
    this.#column.append(...below);
    this.#jump.hidden = true;
    this.#scroller.onscroll = () => this.#onScroll();
    const resizes = new ResizeObserver(() => this.#isAtEnd && this.goToEnd());
    [this.#column, this.#scroller].forEach((element) => resizes.observe(element));
    signal.addEventListener("abort", () => [resizes, this.#watcher].forEach((observer) => observer.disconnect()));
  }

  get isAtEnd() {
    return this.#isAtEnd;
  }

  get isEmpty() {
    return !this.#latest.element.firstChild && !this.#before;
  }

  get cards() {
    return this.#latest.cards;
  }

  goToEnd() {
    this.#scroller.scrollTop = this.#scroller.scrollHeight;
    this.#lastTop = this.#scroller.scrollTop;
    this.#isAtEnd = this.#jump.hidden = true;
  }

  /** Begin again from the latest page. */
  reset(page, streamed) {
    const stale = this.#latest.element;
    this.#watcher.disconnect();
    this.#nearPages.clear();
    this.#pages.replaceChildren();
    this.#latest = stretchFor(page);
    const { strays, own } = apart(page);
    this.#strays = strays;
    this.messages = [...strays];
    this.#append(own, streamed);
    stale.replaceWith(this.#latest.element);
    this.goToEnd();
    this.#awaitOlder(page.before);
  }

  /** Add what is new in the latest page. False if the page does not join on to what is shown. */
  extend({ messages, before }, streamed) {
    const last = this.messages.at(-1);
    const known = messages.findLastIndex((message) => last && entryId(message) === entryId(last));
    if (last ? known < 0 : before) return false;
    this.#append(messages.slice(known + 1), streamed);
    return true;
  }

  addAside(aside, { sessionKey, sessionId }) {
    const last = this.messages.at(-1);
    keepAside({ ...aside, sessionKey, sessionId, after: last && entryId(last) });
    this.#latest.addAside(aside);
  }

  #append(messages, streamed) {
    const answer = messages.findLast((message) => message.role === "assistant");
    for (const message of messages) this.#latest.add(message, message === answer ? streamed : null);
    this.messages.push(...messages);
  }

  /** Only a move upwards lets go of the end: content that grows between two frames does not. */
  #onScroll() {
    const { scrollTop, scrollHeight, clientHeight } = this.#scroller;
    if (scrollHeight - scrollTop - clientHeight < AT_END_PX) this.#isAtEnd = true;
    else if (scrollTop < this.#lastTop) this.#isAtEnd = false;
    this.#lastTop = scrollTop;
    this.#jump.hidden = this.#isAtEnd;
  }

  #awaitOlder(before) {
    this.#before = before;
    this.#top.replaceChildren(before ? h("span.spinner", { title: "Loading earlier messages" }) : "");
    if (before) this.#watcher.observe(this.#top);
  }

  #onNear({ target, isIntersecting }) {
    if (target === this.#top) {
      if (isIntersecting) this.#loadOlder();
    } else if (isIntersecting) {
      this.#nearPages.add(target);
      if (!target.firstChild) this.#refill(target);
    } else {
      this.#nearPages.delete(target);
      this.#resize(target, () => {
        // Not its own height, since browsers cannot scroll further than some millions of pixels.
        target.style.height = `${Math.min(target.offsetHeight, NEAR_PX / 2)}px`;
        target.replaceChildren();
      });
    }
  }

  async #loadOlder() {
    const [cursor, strays, latest] = [this.#before, this.#strays, this.#latest];
    this.#watcher.unobserve(this.#top);
    try {
      const older = await this.#fetchPage(cursor);
      if (latest !== this.#latest) return;
      const page = h(".page", drawn(older, strays));
      this.#sources.set(page, { cursor, strays });
      this.#strays = apart(older, strays).strays;
      this.#keepingPlace(() => {
        this.#pages.prepend(page);
        this.#awaitOlder(older.before);
      });
      this.#watcher.observe(page);
    } catch (error) {
      const retry = () => this.#awaitOlder(cursor);
      if (latest === this.#latest) this.#top.replaceChildren(failure("Earlier messages did not load", error, retry));
    }
  }

  async #refill(page) {
    try {
      const { cursor, strays } = this.#sources.get(page);
      const older = await this.#fetchPage(cursor);
      if (!this.#nearPages.has(page)) return;
      this.#resize(page, () => {
        page.replaceChildren(drawn(older, strays));
        page.style.height = "";
      });
    } catch (error) {
      page.replaceChildren(failure("These messages did not load", error, () => this.#refill(page)));
    }
  }

  #resize(page, change) {
    if (page.getBoundingClientRect().top < this.#scroller.getBoundingClientRect().top) this.#keepingPlace(change);
    else change();
  }

  /** For a change above the viewport. Not every browser anchors the scroll position by itself. */
  #keepingPlace(change) {
    const fromEnd = this.#scroller.scrollHeight - this.#scroller.scrollTop;
    change();
    this.#scroller.scrollTop = this.#scroller.scrollHeight - fromEnd;
    this.#lastTop = this.#scroller.scrollTop;
  }
}

function stretchFor(page) {
  const stretch = new Stretch(asidesOf(page));
  if (!page.before) stretch.addAsidesAfter(undefined);
  return stretch;
}

/** A page's messages, and the `later` strays, split where the results of an earlier page's calls end. */
function apart({ messages, before }, later = []) {
  const own = [...messages, ...later];
  const strays = [];
  while (before && own[0]?.role === "toolResult") strays.push(own.shift());
  return { strays, own };
}

function drawn(page, later) {
  const stretch = stretchFor(page);
  for (const message of apart(page, later).own) stretch.add(message);
  return stretch.element;
}
