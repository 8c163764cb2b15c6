// A command that waits for a yes or a no.

import { h } from "./dom.js";
import { chatLink, moment, shortKey } from "./format.js";
import { icon } from "./icons.js";
import { button } from "./widgets.js";

/** Characters that draw nothing, or that reorder others, could hide what is being approved. */
function revealed(command) {
  return command.replace(/(?![\n\t])[\p{Cc}\p{Cf}]/gu, (hidden) => `\\u{${hidden.codePointAt(0).toString(16)}}`);
}

export function approvalCard(connection, { id, request, expiresAtMs }, { withSession = false } = {}) {
  const answer = (decision) => () => connection.call("exec.approval.resolve", { id, decision });
  const session = withSession && h("a", { href: chatLink(request.sessionKey) }, shortKey(request.sessionKey));
  return h(
    "section.approval",
    { "data-key": id, "aria-label": "Approval" },
    h("header", { role: "alert" }, icon("alert"), h("strong", "The agent asks for approval"), session),
    h("pre", revealed(request.command)),
    h(
      "footer",
      h("small", `Denied if unanswered by ${moment(expiresAtMs)}`),
      button("Deny", answer("deny")),
      button("Allow once", answer("allow-once"), ".primary"),
    ),
  );
}
