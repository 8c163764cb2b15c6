// The top of a chat: its name and model, the gauge of its context, and what can be done to the session.

import { h, morph } from "../dom.js";
import { chatLink, count, sessionTitle, shortKey } from "../format.js";
import { setTitle } from "../title.js";
import { ask, button, iconButton, toast } from "../widgets.js";
import { openTree } from "./tree.js";

const FULL_SHARE = 0.8;

export class Header {
  #connection;
  #key;
  #info = {};
  #firstWords = {};
  #title = h(".title");
  #gauge = h("div");

  constructor({ connection, menuButton }, key) {
    this.#connection = connection;
    this.#key = key;
    const items = [
      button("Rename", () => this.#rename()),
      button("Choose the model", () => this.#chooseModel()),
      button("Compact now", () => this.#compact()),
      button("Start over", () => this.#reset()),
      button("Delete", () => this.#delete(), ".danger"),
    ];
    const menu = h(".menu", { popover: "auto", onclick: () => menu.hidePopover() }, items);
    const more = iconButton("more", "Session actions", () => {});
    more.popoverTargetElement = menu;
    const tree = iconButton("branch", "Show the branches", () => openTree(connection, key, this.#info.sessionId));
    this.element = h("header.bar", menuButton(), this.#title, this.#gauge, tree, more, menu);
    this.show({ key });
  }

  show(info) {
    this.#info = info;
    const { sessionId, derivedTitle } = this.#firstWords;
    if (info.sessionId !== sessionId) this.#learnFirstWords(info.sessionId);
    const title = isUnnamed(info) ? "New chat" : sessionTitle({ ...info, derivedTitle });
    const details = [title !== shortKey(info.key) && shortKey(info.key), info.model && modelOf(info)];
    setTitle({ name: title });
    morph(this.#title, h("h1", { dir: "auto" }, title), h("small", details.filter(Boolean).join(" · ")));
    morph(this.#gauge, info.contextTokens > 0 && gauge(info));
  }

  /** The list calls a session without a name by its first words. */
  async #learnFirstWords(sessionId) {
    this.#firstWords = { sessionId };
    const { session } = await this.#call("sessions.describe", { includeDerivedTitles: true }).catch(() => ({}));
    this.#firstWords.derivedTitle = session?.derivedTitle;
    if (this.element.isConnected) this.show(this.#info);
  }

  #call(method, params) {
    return this.#connection.call(method, { key: this.#key, ...params });
  }

  async #rename() {
    const field = h("input", { value: this.#info.label ?? this.#info.displayName, maxlength: 64 });
    if (await ask("Rename this session", h("label", "Name", field), "Rename")) {
      await this.#call("sessions.patch", { label: field.value.trim() || null });
    }
  }

  async #chooseModel() {
    const { models } = await this.#connection.call("models.list", { agentId: this.#key.split(":")[1] });
    const current = this.#info.modelOverride && modelOf(this.#info);
    const names = models.map(({ provider, id }) => `${provider}/${id}`);
    const options = names.map((name) => h("option", { selected: name === current }, name));
    const field = h("select", h("option", { value: "" }, "The agent’s default"), options);
    if (await ask("Choose the model", h("label", "Model of this session", field), "Choose")) {
      await this.#call("sessions.patch", { model: field.value || null });
    }
  }

  async #compact() {
    const { compacted, reason } = await this.#call("sessions.compact");
    if (!compacted) toast(reason);
  }

  async #reset() {
    const effect = h("p", "Its turns stop and the model forgets the conversation. The transcript is archived.");
    if (await ask("Start this session over?", effect, "Start over")) await this.#call("sessions.reset");
  }

  async #delete() {
    const effect = h("p", "Its turns stop and it leaves the list. The transcript is archived.");
    if (!(await ask("Delete this session?", effect, "Delete", ".danger"))) return;
    await this.#call("sessions.delete");
    location.hash = chatLink(this.#connection.hello.snapshot.sessionDefaults.mainSessionKey);
  }
}

/** Whether it is a chat that was begun on this page and has no name yet. */
export const isUnnamed = (info) => info.key.includes(":dashboard:") && !info.label && !info.displayName;

const modelOf = (info) => `${info.modelProvider}/${info.model}`;

function gauge({ totalTokens = 0, totalTokensFresh, contextTokens }) {
  const share = Math.min(totalTokens / contextTokens, 1);
  const used = totalTokens ? `${totalTokensFresh === false ? "~" : ""}${count(totalTokens)}` : "–";
  const text = `${used} of ${count(contextTokens)}`;
  const attributes = {
    role: "meter",
    title: `Context: ${text} tokens`,
    "aria-label": "Context",
    "aria-valuenow": Math.round(100 * share),
    "aria-valuetext": `${text} tokens`,
    "data-tone": share >= FULL_SHARE && "warn",
  };
  return h(".gauge", attributes, h("span.level", { style: { "--share": share } }), h("span", text));
}
