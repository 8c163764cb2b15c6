// The row that most panels are lists of.

import { h } from "../dom.js";
import { chatLink, shortKey } from "../format.js";

export const sessionLink = (key) => h("a", { href: chatLink(key) }, shortKey(key));

/** `details` are short facts, of which those that are empty are left out. `end` holds badges and buttons. */
export function row(key, { name, details = [], problem, end }) {
  const facts = details.filter(Boolean).flatMap((fact, index) => (index ? [" · ", fact] : [fact]));
  const text = h(".row-text", h("strong.clipped", name), h("small", facts), problem && h("small.problem", problem));
  return h("li.row", { "data-key": key }, text, h(".row-end", end));
}
