// The frame around the views: the sidebar, the address, the keyboard and the line that says "reconnecting".

import { ChatView } from "./chat/view.js";
import { h, morph } from "./dom.js";
import { chatLink } from "./format.js";
import { icon } from "./icons.js";
import { randomId } from "./identity.js";
import { OperationsView } from "./operations/view.js";
import { coalesced } from "./pacing.js";
import { SessionList } from "./session-list.js";
import { switchTheme } from "./theme.js";
import { setTitle } from "./title.js";
import { ask, button, iconButton, reporting } from "./widgets.js";

const OPERATIONS = "#/operations";
const REQUESTS = "exec.approval.requested exec.approval.resolved device.pair.requested device.pair.resolved";
const REQUEST_LISTS = ["exec.approval.list", "device.pair.list", "channels.pairing.list"];
const RECOUNT_MS = 30_000; // No event tells of a request from a chat, or of one that has expired.

export class Shell {
  #app;
  #life = new AbortController();
  #viewLife = new AbortController();
  #view = null;
  #sessions;
  #element;
  #stage = h(".stage");
  #banner = h(".banner", { role: "status" });
  #operations = h("a.nav-link", { href: OPERATIONS });

  constructor(app, parent) {
    const { connection } = app;
    const { signal } = this.#life;
    const countRequests = coalesced(() => this.#countRequests());
    this.#app = { ...app, countRequests, draftFiles: new Map(), menuButton: () => this.#menuButton() };
    this.#sessions = new SessionList(connection, signal);
    const scrim = h(".scrim", { onclick: () => this.#showSidebar(false) });
    this.#element = h(".shell", this.#sidebar(), scrim, h("main", this.#banner, this.#stage));
    parent.replaceChildren(this.#element);

    connection.on("state", () => this.#showState(), signal);
    connection.on(`ready ${REQUESTS}`, countRequests, signal);
    const recounting = setInterval(countRequests, RECOUNT_MS);
    signal.addEventListener("abort", () => clearInterval(recounting));
    addEventListener("hashchange", () => this.#route(), { signal });
    addEventListener("keydown", reporting((event) => this.#onKey(event)), { signal });
    morph(this.#operations, icon("pulse"), "Operations");
    this.#route();
  }

  close() {
    this.#life.abort();
    this.#viewLife.abort();
    setTitle({ name: "", waiting: 0 });
    document.querySelector("dialog")?.close();
  }

  #sidebar() {
    const leave = async () => {
      const warning = "This browser will need the token again. Messages that it has not sent are discarded.";
      if (await ask("Sign out?", h("p", warning), "Sign out")) await this.#app.signOut();
    };
    const hasSignIn = this.#app.connection.hello.snapshot.authMode !== "none";
    return h(
      "aside.sidebar",
      { onclick: ({ target }) => target.closest("a") && this.#showView() },
      h(".brand", h("img", { src: "web/icon.svg", alt: "" }), "clawtrio"),
      button([icon("plus"), "New chat"], () => this.#newChat()),
      this.#sessions.element,
      h(
        "footer",
        this.#operations,
        iconButton("theme", "Switch between light and dark", switchTheme),
        hasSignIn && iconButton("leave", "Sign out", leave),
      ),
    );
  }

  #menuButton() {
    const open = () => {
      this.#showSidebar(true);
      this.#element.querySelector(".sidebar button").focus();
    };
    return iconButton("menu", "Show the sessions", open, ".menu-button");
  }

  #showSidebar(isOpen) {
    this.#element.classList.toggle("has-sidebar", isOpen);
  }

  /** The session comes to exist with its first message. */
  async #newChat() {
    const { defaultAgentId, agentIds } = this.#app.connection.hello.snapshot.sessionDefaults;
    const options = agentIds.map((id) => h("option", { selected: id === defaultAgentId }, id));
    const field = h("select", options);
    if (agentIds.length > 1 && !(await ask("New chat", h("label", "Agent", field), "Begin"))) return;
    location.hash = chatLink(`agent:${field.value}:dashboard:${randomId(4)}`);
  }

  #route() {
    this.#viewLife.abort();
    this.#viewLife = new AbortController();
    const { signal } = this.#viewLife;
    const { mainSessionKey } = this.#app.connection.hello.snapshot.sessionDefaults;
    const key = location.hash === OPERATIONS ? null : keyInAddress() || mainSessionKey;
    this.#view = key ? new ChatView(this.#app, key, signal) : new OperationsView(this.#app, signal);
    this.#stage.replaceChildren(this.#view.element);
    this.#sessions.select(key);
    this.#operations.ariaCurrent = key ? null : "page";
    this.#showView();
  }

  #showView() {
    this.#showSidebar(false);
    // On a phone, focus would bring up a keyboard over what the user came to read.
    if (matchMedia("(hover: hover)").matches) this.#view.focus();
  }

  #showState() {
    const { connection } = this.#app;
    const text = h("span", "Reconnecting. Messages that you send now wait here until the gateway is back.");
    const retry = button("Try now", () => connection.open(), ".small");
    morph(this.#banner, connection.state === "offline" && [h("span.spinner"), text, retry]);
  }

  async #countRequests() {
    const calls = REQUEST_LISTS.map((method) => this.#app.connection.call(method));
    const [commands, devices, chats] = (await Promise.allSettled(calls)).map((result) => result.value);
    const waiting = (commands?.length ?? 0) + (devices?.pending.length ?? 0) + (chats?.requests.length ?? 0);
    setTitle({ waiting });
    const counter = waiting > 0 && h("span.counter", { title: "Waiting for your approval" }, waiting);
    morph(this.#operations, icon("pulse"), "Operations", counter);
    this.#sessions.markAsking(new Set(commands?.map((each) => each.request.sessionKey)));
  }

  #onKey(event) {
    if (event.defaultPrevented || document.querySelector("dialog")) return;
    const chord = (event.ctrlKey || event.metaKey) && `${event.shiftKey ? "shift+" : ""}${event.key.toLowerCase()}`;
    if (chord === "k") {
      this.#showSidebar(true);
      this.#sessions.focus();
    } else if (chord === "shift+o") {
      this.#newChat();
    } else if (event.key === "Escape" && event.target.closest(".sidebar")) {
      this.#showSidebar(false);
      this.#view.focus();
    } else {
      return;
    }
    event.preventDefault();
  }
}

function keyInAddress() {
  try {
    return decodeURIComponent(location.hash.match(/^#\/chat\/(.+)/)?.[1] ?? "");
  } catch {
    return ""; // A link that was cut short leads to the main session.
  }
}
