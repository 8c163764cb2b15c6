// What is shown until the gateway lets this browser in.

import { h } from "./dom.js";
import { Identity } from "./identity.js";
import { button } from "./widgets.js";

export function gateCard(title, ...content) {
  return h("main.gate", h(".gate-card", h("img", { src: "web/icon.svg", alt: "" }), h("h1", title), content));
}

export function gate(connection, identity) {
  const { state, refusal } = connection;
  const again = button("Try again", () => connection.open(), ".primary");
  if (state === "offline") {
    const advice = h("p", "This page keeps trying. If the gateway has stopped, start it:");
    return gateCard("The gateway does not answer", advice, h("pre", "clawtrio gateway run"), again);
  }
  if (state === "pairing") return pairing(refusal.details.requestId);
  const code = refusal.details?.code ?? "";
  if (code === "PAIRING_REQUIRED") {
    return gateCard("This browser was not approved", h("p", "The request was rejected, or it expired."), again);
  }
  if (code === "DEVICE_IDENTITY_REQUIRED" && identity.hasSecret) {
    const advice = "From another machine, open this page over HTTPS or through an SSH tunnel, in a current browser.";
    return gateCard("This connection is not secure enough", h("p", advice), again);
  }
  if (code.startsWith("AUTH_") || code === "DEVICE_IDENTITY_REQUIRED") return signIn(connection, identity, code);
  return gateCard("The gateway refused this page", h("p", { role: "alert" }, refusal.message), again);
}

function pairing(requestId) {
  return gateCard(
    "Waiting for approval",
    h("p", "This browser is new to the gateway. Approve it under Operations in one that is signed in, or run:"),
    h("pre", `clawtrio devices approve ${requestId}`),
    h("p.status", { role: "status" }, h("span.spinner"), "This page opens as soon as that is done."),
  );
}

function signIn(connection, identity, code) {
  const noun = code.includes("PASSWORD") ? "password" : "token";
  const problem = code.endsWith("_MISMATCH") ? `That is not the gateway’s ${noun}.` : connection.refusal.message;
  const field = h("input", { type: "password", required: true, autocomplete: "current-password" });
  const onsubmit = (event) => {
    event.preventDefault();
    Identity.offerSecret(noun === "token" ? field.value.trim() : field.value);
    connection.open();
  };
  const form = h(
    "form",
    { onsubmit },
    h("input", { hidden: true, autocomplete: "username", value: "clawtrio" }), // For password managers.
    h("label", `Gateway ${noun}`, field),
    identity.hasSecret && h("p.problem", { role: "alert" }, problem),
    h("button.button.primary", "Sign in"),
  );
  identity.forgetSecret();
  const advice = "Open the link that the gateway printed when it started, or paste its token. One that it made is in ";
  const hint = noun === "token" && h("p", advice, h("code", "clawtrio/token"), ", under its state directory.");
  return gateCard("Sign in to clawtrio", hint, form);
}
