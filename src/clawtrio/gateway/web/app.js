// Starts the page: takes the token from the address, connects, and shows the gate or the shell.

import { forgetAsides } from "./chat/asides.js";
import { Outbox } from "./chat/outbox.js";
import { Connection } from "./connection.js";
import { h } from "./dom.js";
import { gate, gateCard } from "./gate.js";
import { Identity } from "./identity.js";
import { Shell } from "./shell.js";
import { applyTheme } from "./theme.js";
import { openVault } from "./vault.js";

function takeToken() {
  if (!location.hash.startsWith("#token=")) return false;
  // A "+" in a token that someone pasted into the address is no space.
  const token = new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B")).get("token");
  history.replaceState(null, "", location.pathname);
  Identity.offerSecret(token);
  return true;
}

async function start() {
  takeToken();
  applyTheme();
  const vault = await openVault();
  const identity = new Identity(vault.identity);
  const connection = new Connection(identity);
  const outbox = new Outbox(connection, vault.outbox, await vault.outbox.all());
  let shell = null;
  let shownGate = null;

  async function signOut() {
    if (identity.deviceId) await connection.call("device.pair.remove", { deviceId: identity.deviceId });
    await Promise.all([vault.identity.clear(), vault.outbox.clear()]);
    sessionStorage.clear();
    forgetAsides();
    location.replace(location.pathname);
  }

  connection.on("state", () => {
    const { state } = connection;
    if (state === "ready" && !shell) {
      shell = new Shell({ connection, outbox, identity, signOut }, document.body);
      shownGate = null;
    } else if (state !== "ready" && !(shell && state === "offline") && (state !== shownGate || state === "refused")) {
      shell?.close();
      [shell, shownGate] = [null, state];
      document.body.replaceChildren(gate(connection, identity));
      document.querySelector("label input")?.focus();
    }
  });
  addEventListener("hashchange", () => takeToken() && connection.open());
  connection.open();
}

start().catch((error) => {
  const advice = h("p", "It needs a current browser that lets it store data.");
  document.body.replaceChildren(gateCard("This page cannot start", advice, h("pre", error.message)));
});
