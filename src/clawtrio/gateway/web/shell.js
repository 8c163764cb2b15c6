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
import { ask, button, iconButton } from "./widgets.js";

const OPERATIONS = "#/operations";
const REQUESTS = "exec.approval.requested exec.approval.resolved device.pair.requested device.pair.resolved";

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
    this.#app = { ...app, draftFiles: new Map(), menuButton: () => this.#menuButton() };
    this.#sessions = new SessionList(connection, signal);
    const scrim = h(".scrim", { onclick: () => this.#showSidebar(false) });
    this.#element = h(".shell", this.#sidebar(), scrim, h("main", this.#banner, this.#stage));
    parent.replaceChildren(this.#element);

    connection.on("state", () => this.#showState(), signal);
    connection.on(
      `ready ${REQUESTS}`,
      coalesced(() => this.#countRequests()),
      signal,
    );
    addEventListener("hashchange", () => this.#route(), { signal });
    addEventListener("keydown", (event) => this.#onKey(event), { signal });
    morph(this.#operations, icon("pulse"), "Operations");
    this.#route();
  }

  close() {
    this.#life.abort();
    this.#viewLife.abort();
    document.title = "clawtrio";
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
      { onclick: ({ target }) => target.closest("a") && this.#showSidebar(false) },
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
  #newChat() {
    const { defaultAgentId } = this.#app.connection.hello.snapshot.sessionDefaults;
    location.hash = chatLink(`agent:${defaultAgentId}:dashboard:${randomId(4)}`);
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
    const calls = ["exec.approval.list", "device.pair.list"].map((method) => this.#app.connection.call(method));
    const [commands, devices] = (await Promise.allSettled(calls)).map((result) => result.value);
    const waiting = (commands?.length ?? 0) + (devices?.pending.length ?? 0);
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
