// The lanes: what runs in each, what waits behind what, and what has stalled.

import { h } from "../dom.js";
import { ago, count, duration } from "../format.js";
import { badge, iconButton } from "../widgets.js";
import { row, sessionLink } from "./rows.js";

const LISTED_TURNS = 200;
const LISTED_ENDED = 5;
const DRAWN_SLOTS = 32;
const QUIET_MS = 30_000;
const ACTIVITIES = { model: "Model", tool: "Tool", waiting: "Waiting", stopping: "Stopping" };
const TONES = { answered: "good", failed: "bad", dropped: "warn" };

export function lanes({ act }) {
  function state({ activity, quietMs, stalled, joined, position, behind }) {
    if (joined) return badge("Joined");
    if (!activity) return badge(behind.startsWith("lane:") ? "Waits for a slot" : `Queued #${position}`);
    if (activity === "waiting") return badge(ACTIVITIES.waiting);
    if (stalled) return badge(`Stalled ${duration(quietMs)}`, "bad");
    return quietMs >= QUIET_MS ? badge(`Quiet ${duration(quietMs)}`, "warn") : badge(ACTIVITIES[activity], "good");
  }

  function chain([sessionKey, turns], now) {
    const step = (turn) =>
      h(
        "li",
        { "data-key": turn.runId, "data-phase": turn.phase },
        h("span.clipped", { dir: "auto" }, turn.preview || "An image"),
        state(turn),
        h("small", duration(now - turn.acceptedAt)),
        iconButton("close", "Stop this turn", act("chat.abort", { sessionKey, runId: turn.runId })),
      );
    return h(".chain", { "data-key": sessionKey }, sessionLink(sessionKey), h("ol", turns.map(step)));
  }

  function draw({ ts, lanes, pending, hasMore, ended }) {
    const sessions = [...Map.groupBy(pending, (turn) => turn.sessionKey)];
    const byLane = Map.groupBy(sessions, ([, turns]) => turns[0].lane);
    const busy = ([name, inLane]) => {
      const runningFirst = inLane.toSorted(
        ([, [a]], [, [b]]) => !a.activity - !b.activity || a.acceptedAt - b.acceptedAt,
      );
      return h(
        ".card.chains",
        { "data-key": name },
        h(".caption", `In ${name}`),
        runningFirst.map((each) => chain(each, ts)),
      );
    };
    return [
      h(".tiles", lanes.map(tile)),
      [...byLane].map(busy),
      hasMore && h("small", `Only the first ${LISTED_TURNS} turns are listed.`),
      ended.length > 0 &&
        h(
          "ul.card",
          { "data-key": "ended" },
          h("li.caption", "Ended last"),
          ended.slice(0, LISTED_ENDED).map(outcomeRow),
        ),
    ];
  }

  return { title: "Lanes", method: "turns.list", params: { limit: LISTED_TURNS }, everyMs: 1000, draw };
}

function tile({ name, width, running, waiting }) {
  const drawn = Math.min(width, DRAWN_SLOTS);
  const slots = Array.from({ length: drawn }, (_, index) => h("i", { "data-busy": index < (running * drawn) / width }));
  const load = running || waiting ? `${running} of ${width} running${waiting ? `, ${waiting} waiting` : ""}` : "Idle";
  return h(".tile", { "data-key": name }, h("strong.clipped", name), h(".slots", slots), h("small", load));
}

function outcomeRow({ outcome: { runId, sessionKey, status, reason, endedAt, inputTokens, outputTokens } }) {
  const tokens = (inputTokens ?? 0) + (outputTokens ?? 0);
  return row(runId, {
    name: sessionLink(sessionKey),
    problem: status === "failed" && reason,
    details: [status !== "failed" && reason, ago(endedAt), tokens && `${count(tokens)} tokens`],
    end: badge(status, TONES[status]),
  });
}
