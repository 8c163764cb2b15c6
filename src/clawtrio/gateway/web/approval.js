// A command that waits for a yes or a no.

import { h } from "./dom.js";
import { chatLink, shortKey, timeOfDay } from "./format.js";
import { icon } from "./icons.js";
import { button } from "./widgets.js";

export function approvalCard(connection, { id, request, expiresAtMs }, { withSession = false } = {}) {
  const answer = (decision) => () => connection.call("exec.approval.resolve", { id, decision });
  const session = withSession && h("a", { href: chatLink(request.sessionKey) }, shortKey(request.sessionKey));
  return h(
    "section.approval",
    { "data-key": id, "aria-label": "Approval" },
    h("header", { role: "alert" }, icon("alert"), h("strong", "The agent asks for approval"), session),
    h("pre", request.command),
    h(
      "footer",
      h("small", `Expires at ${timeOfDay(expiresAtMs)}`),
      button("Deny", answer("deny")),
      button("Allow once", answer("allow-once"), ".primary"),
    ),
  );
}
