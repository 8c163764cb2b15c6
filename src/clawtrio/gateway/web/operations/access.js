// What waits for an operator's yes or no, and the devices that have been let in.

import { approvalCard } from "../approval.js";
import { h } from "../dom.js";
import { ago } from "../format.js";
import { ask, badge, button, empty } from "../widgets.js";
import { row } from "./rows.js";

export const approvals = ({ connection }) => ({
  title: "Approvals",
  method: "exec.approval.list",
  everyMs: 30_000,
  events: "exec.approval.requested exec.approval.resolved",
  draw: (asked) => asked.length > 0 && asked.map((each) => approvalCard(connection, each, { withSession: true })),
});

export function devices({ identity, act }) {
  const nameOf = (device) => device.displayName || device.clientId || "A device";
  const facts = (device) => [device.deviceId.slice(0, 12), device.remoteIp, device.scopes?.join(", ")];

  const asking = ({ requestId, ts, ...device }) =>
    row(requestId, {
      name: nameOf(device),
      details: [...facts(device), `asked ${ago(ts)}`, `request ${requestId}`],
      end: [
        button("Reject", act("device.pair.reject", { requestId }), ".small"),
        button("Approve", act("device.pair.approve", { requestId }), ".small.primary"),
      ],
    });

  function known(device) {
    const { deviceId } = device;
    const remove = async () => {
      const effect = h("p", "It is disconnected, and its own token stops working.");
      if (await ask("Remove this device?", effect, "Remove", ".danger"))
        await act("device.pair.remove", { deviceId })();
    };
    const end = deviceId === identity.deviceId ? badge("This browser") : button("Remove", remove, ".small");
    return row(deviceId, {
      name: nameOf(device),
      details: [...facts(device), `paired ${ago(device.approvedAtMs)}`],
      end,
    });
  }

  return {
    title: "Devices",
    method: "device.pair.list",
    everyMs: 10_000,
    events: "device.pair.requested device.pair.resolved",
    draw: ({ pending, paired }) =>
      pending.length + paired.length
        ? h("ul.card", pending.map(asking), paired.map(known))
        : empty("No device is paired"),
  };
}
