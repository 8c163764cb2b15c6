// Strangers who have written to a chat service and wait to be let in, and those who have been.

import { h } from "../dom.js";
import { duration } from "../format.js";
import { ask, button } from "../widgets.js";
import { row } from "./rows.js";

export function chatPairing({ act }) {
  const asking = ({ channel, accountId, code, sender, name, expiresAt }) =>
    row(code, {
      name: h("bdi", name || sender),
      details: [channel, accountId, sender, h("code", code), `expires in ${duration(expiresAt - Date.now())}`],
      end: button("Let in", act("channels.pairing.approve", { channel, code, notify: true }), ".small.primary"),
    });

  function known({ channel, accountId, sender }) {
    const revoke = async () => {
      const effect = h("p", `The agent stops answering the direct messages of ${sender} on ${channel}.`);
      if (await ask("Revoke this pairing?", effect, "Revoke", ".danger"))
        await act("channels.pairing.revoke", { channel, sender })();
    };
    const end = button("Revoke", revoke, ".small");
    return row(`${channel} ${accountId} ${sender}`, { name: sender, details: [channel, accountId], end });
  }

  const advice = "Anyone can choose any name: ask the person for the code that they were sent.";
  return {
    title: "Chat pairing",
    method: "channels.pairing.list",
    isOptional: true,
    everyMs: 3000,
    draw: ({ requests, approved }) =>
      requests.length + approved.length > 0 && [
        h("ul.card", requests.map(asking), approved.map(known)),
        requests.length > 0 && h("small", advice),
      ],
  };
}
