// Where a message is written: its text, its files, and the list of commands.

import { h } from "../dom.js";
import { iconButton, reporting } from "../widgets.js";
import { attachmentView } from "./waiting.js";

const MAX_FILE_BYTES = 15 * 2 ** 20;
const IMAGE_TYPES = ["image/png", "image/jpeg", "image/gif", "image/webp"];

export class Composer {
  #key;
  #draftFiles;
  #actions;
  #commands = [];
  #matches = [];
  #chosen = 0;
  #field = h("textarea", { rows: 1, dir: "auto", "aria-label": "Message", "aria-controls": "commands" });
  #picker = h("input", { type: "file", multiple: true, hidden: true });
  #tray = h(".attachments");
  #menu = h("ul.commands", { id: "commands", role: "listbox", "aria-label": "Commands", hidden: true });
  #stop = iconButton("stop", "Stop", () => this.#actions.stop(), ".stop");
  #send = iconButton("send", "Send", () => this.#submit(), ".send");

  /** `actions` are `send(text, files)` and `stop()`. A draft outlives the composer, and its text a reload too. */
  constructor({ connection, draftFiles }, key, actions, signal) {
    this.#key = key;
    this.#draftFiles = draftFiles;
    this.#actions = actions;
    const attach = iconButton("attach", "Attach images or text files", () => this.#picker.click());
    const row = h(".composer-row", attach, this.#field, this.#stop, this.#send);
    this.element = h(".composer", this.#menu, this.#tray, row, this.#picker);

    this.#field.value = sessionStorage.getItem(`draft ${key}`) ?? "";
    this.#field.oninput = () => this.#changed();
    this.#field.onkeydown = reporting((event) => this.#onKey(event));
    this.#field.onpaste = reporting((event) => {
      // A spreadsheet puts a picture of its cells on the clipboard beside their text.
      if (!event.clipboardData.getData("text/plain")) return this.attach(event.clipboardData.files);
    });
    this.#picker.onchange = reporting(() => this.attach(this.#picker.files).finally(() => (this.#picker.value = "")));
    this.#learnCommands(connection);
    connection.on("ready", () => this.#learnCommands(connection), signal);
    this.#drawFiles();
    this.setRunning(false);
    queueMicrotask(() => this.#changed()); // By then the field is in the document, and can be measured.
  }

  get #files() {
    return this.#draftFiles.get(this.#key) ?? [];
  }

  focus() {
    this.#field.focus();
  }

  setRunning(isRunning) {
    this.#stop.hidden = !isRunning;
    this.#field.placeholder = isRunning ? "Add a message" : "Message, or / for commands";
  }

  /** Put a message back, ahead of whatever has been typed since. */
  restore(text, files) {
    this.#write([text, this.#field.value].filter(Boolean).join("\n\n"), [...files, ...this.#files]);
  }

  async attach(files) {
    for (const file of [...files]) {
      const attachment = await read(file);
      this.#write(this.#field.value, [...this.#files, attachment]);
    }
  }

  async #learnCommands(connection) {
    const { commands } = await connection.call("commands.list").catch(() => ({}));
    if (!commands || this.#commands.length) return;
    this.#commands = commands;
    if (this.element.isConnected) this.#changed();
  }

  /** Not at every key: an image's address takes megabytes. */
  #drawFiles() {
    this.#tray.replaceChildren(...this.#files.map((file) => this.#chip(file)));
  }

  #write(text, files = this.#files) {
    this.#field.value = text;
    this.#draftFiles.set(this.#key, files);
    this.#drawFiles();
    this.#changed();
    this.focus();
  }

  async #submit() {
    const [text, files] = [this.#field.value, this.#files];
    if (!text.trim() && !files.length) return;
    this.#write("", []);
    try {
      await this.#actions.send(text.trimEnd(), files);
    } catch (error) {
      this.restore(text, files);
      throw error;
    }
  }

  #changed() {
    const text = this.#field.value;
    this.#field.style.height = "auto";
    this.#field.style.height = `${this.#field.scrollHeight}px`;
    this.#send.disabled = !text.trim() && !this.#files.length;
    const typed = /^\/\S*$/.test(text) && text.toLowerCase();
    this.#offer(
      this.#commands.filter(({ textAliases }) => typed && textAliases.some((name) => name.startsWith(typed))),
    );
    try {
      sessionStorage.setItem(`draft ${this.#key}`, text);
    } catch {
      // Too long to keep across a reload. It can still be sent.
    }
  }

  #chip(file) {
    const remove = () =>
      this.#write(
        this.#field.value,
        this.#files.filter((other) => other !== file),
      );
    return h(".attachment", attachmentView(file), iconButton("close", `Remove ${file.fileName}`, remove));
  }

  #offer(matches, chosen = 0) {
    [this.#matches, this.#chosen] = [matches, chosen];
    const option = (command, index) =>
      h(
        "li",
        { id: `command-${index}`, role: "option", "aria-selected": String(index === chosen) },
        h("code", `/${command.name} `, h("span", command.arguments)),
        h("small", command.description),
      );
    this.#menu.replaceChildren(...matches.map(option));
    [...this.#menu.children].forEach((item, index) => (item.onclick = () => this.#complete(matches[index])));
    this.#menu.hidden = !matches.length;
    this.#menu.children[chosen]?.scrollIntoView({ block: "nearest" });
    this.#field.setAttribute("aria-activedescendant", this.#menu.children[chosen]?.id ?? "");
  }

  #complete(command) {
    this.#write(`/${command.name} `);
  }

  #onKey(event) {
    const action = event.isComposing || event.shiftKey ? null : (this.#menuAction(event.key) ?? this.#action(event));
    if (action) event.preventDefault();
    return action?.();
  }

  #menuAction(key) {
    const [matches, command] = [this.#matches, this.#matches[this.#chosen]];
    if (!command) return null;
    const move = (step) => () => this.#offer(matches, (this.#chosen + step + matches.length) % matches.length);
    const complete = () => this.#complete(command);
    const isComplete = command.textAliases.includes(this.#field.value.toLowerCase());
    const Escape = () => this.#offer([]);
    return { ArrowDown: move(1), ArrowUp: move(-1), Tab: complete, Enter: isComplete ? null : complete, Escape }[key];
  }

  #action({ key }) {
    // A touch keyboard has no Shift+Enter, so there Enter is the new line and the button sends.
    if (key === "Enter" && !matchMedia("(pointer: coarse)").matches) return () => this.#submit();
    return key === "Escape" && !this.#stop.hidden ? this.#actions.stop : null;
  }
}

/** A file as `chat.send` takes it. What is no image is offered as text, and the gateway refuses it if it is none. */
async function read(file) {
  if (file.size > MAX_FILE_BYTES) throw new Error(`${file.name} is larger than ${MAX_FILE_BYTES >> 20} MB.`);
  if (!file.size) throw new Error(`${file.name} is empty.`);
  const reader = new FileReader();
  await new Promise((resolve, reject) => {
    reader.onload = resolve;
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
  const mimeType = IMAGE_TYPES.includes(file.type) ? file.type : "text/plain";
  return { fileName: file.name, mimeType, content: reader.result.slice(reader.result.indexOf(",") + 1) };
}
