// Small pieces that every view uses: buttons, empty states, toasts and dialogs.

import { h } from "./dom.js";
import { icon } from "./icons.js";

const TOAST_MS = 7000;

/** `action` as an event handler whose failure the user is told of. */
export function reporting(action) {
  return async (event) => {
    try {
      await action(event);
    } catch (error) {
      toast(error.message);
    }
  };
}

/** `look` is a run of classes, such as ".primary.small". */
export function button(label, action, look = "") {
  return h(`button.button${look}`, { type: "button", onclick: reporting(action) }, label);
}

export function iconButton(name, label, action, look = "") {
  const attributes = { type: "button", title: label, "aria-label": label, onclick: reporting(action) };
  return h(`button.icon-button${look}`, attributes, icon(name));
}

export function copyButton(getText) {
  return iconButton("copy", "Copy", async ({ currentTarget: pressed }) => {
    if (!navigator.clipboard) throw new Error("The browser lets a page copy only over HTTPS or on localhost.");
    await navigator.clipboard.writeText(getText());
    pressed.replaceChildren(icon("check"));
    setTimeout(() => pressed.replaceChildren(icon("copy")), 1500);
  });
}

/** `tone` is "good", "warn", "bad" or nothing. */
export function badge(text, tone) {
  return h("span.badge", { "data-tone": tone }, text);
}

export function empty(title, ...details) {
  return h(".empty", h("strong", title), details);
}

export function failure(title, error, retry) {
  return h(".empty", { role: "alert" }, icon("alert"), h("strong", title), error.message, button("Try again", retry));
}

export function toast(text) {
  document.querySelector(".toast")?.remove();
  const element = h(".toast", { role: "alert", popover: "manual" }, icon("alert"), text);
  document.body.append(element);
  element.showPopover(); // The top layer is above an open dialog.
  setTimeout(() => element.remove(), TOAST_MS);
}

export function openDialog(title, content, look = "") {
  const header = h(
    "header",
    h("h2", title),
    iconButton("close", "Close", () => dialog.close()),
  );
  const dialog = h(`dialog${look}`, { "aria-label": title }, header, content);
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

/** Resolves to whether the user agreed. `content` is a sentence, or a field to fill in. */
export function ask(title, content, verb, look = ".primary") {
  const cancel = button("Cancel", () => dialog.close());
  const form = h("form", content, h("footer", cancel, h(`button.button${look}`, verb)));
  const dialog = openDialog(title, form);
  form.onkeydown = (event) => {
    if (event.key !== "Enter" || event.target.tagName !== "SELECT") return;
    event.preventDefault();
    form.requestSubmit();
  };
  (form.querySelector("input, select") ?? cancel).focus();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(false));
    form.onsubmit = (event) => {
      event.preventDefault();
      resolve(true);
      dialog.close();
    };
  });
}
