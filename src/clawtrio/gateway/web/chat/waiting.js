// Messages that are not in the transcript: those in the session's queue, and those still in the outbox.

import { h } from "../dom.js";
import { plural } from "../format.js";
import { icon } from "../icons.js";
import { badge, button, iconButton } from "../widgets.js";
import { picture, userBubble } from "./messages.js";

const WHY = {
  overflow: "Dropped, because the session’s queue was full.",
  interrupt: "Dropped, because a newer message interrupted it.",
  reset: "Not answered, because the session was reset.",
  user: "Stopped before it ran.",
};

export const whyUnanswered = ({ reason, status }) => WHY[reason] ?? reason ?? `The message was ${status}.`;

export function queue(turns, steered, cancel) {
  const row = ({ runId, position, preview, behind }) =>
    h(
      "li",
      { "data-key": runId },
      h("span.position", position),
      h("span.clipped", { dir: "auto" }, preview || "An image"),
      steered.has(runId) && badge("Joins this turn"),
      behind?.startsWith("lane:") && badge("Waits for a free lane"),
      iconButton("close", `Cancel message ${position}`, () => cancel(runId)),
    );
  const caption = h(".caption", `${plural(turns.length, "message")} waiting`);
  return turns.length > 0 && h("section.queue", { "data-key": "queue" }, caption, h("ol", turns.map(row)));
}

export function attachmentView({ mimeType, content, fileName }) {
  if (mimeType.startsWith("image/")) return picture({ mimeType, data: content });
  return h("span.file", icon("file"), fileName);
}

export function outgoing(message, isConnected, { retry, edit, discard }) {
  const footer = {
    unsent: !isConnected && h("footer", h("small", "Will be sent when the gateway is back")),
    failed: h(
      "footer",
      h("span.problem", { role: "alert" }, icon("alert"), message.problem),
      button("Send again", () => retry(message), ".small"),
      button("Edit", () => edit(message), ".small"),
      button("Discard", () => discard(message), ".small"),
    ),
  }[message.state];
  const bubble = userBubble(message.text, message.attachments.map(attachmentView));
  return h("article.user", { "data-key": message.id, "data-state": message.state }, bubble, footer);
}
