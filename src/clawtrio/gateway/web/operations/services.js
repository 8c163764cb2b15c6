// What works in the background: tasks, cron jobs and chat services. A panel with nothing to list is hidden.

import { h } from "../dom.js";
import { ago, duration, moment } from "../format.js";
import { badge, button } from "../widgets.js";
import { row, sessionLink } from "./rows.js";

const LISTED_TASKS = 30;
const LISTED_JOBS = 100;
const TASK_TONES = { running: "good", completed: "good", failed: "bad", timed_out: "bad" };

const list = (rows, more) => rows.length > 0 && [h("ul.card", rows), more && h("small", more)];

export function tasks({ act }) {
  const taskRow = ({ id, title, kind, status, childSessionKey, createdAt, endedAt, error }) =>
    row(id, {
      name: title,
      details: [kind, sessionLink(childSessionKey), endedAt ? `ended ${ago(endedAt)}` : `begun ${ago(createdAt)}`],
      problem: status !== "cancelled" && error,
      end: [
        badge(status.replace("_", " "), TASK_TONES[status]),
        !endedAt && button("Cancel", act("tasks.cancel", { taskId: id }), ".small"),
      ],
    });

  function draw({ tasks }) {
    const [open, ended] = [tasks.filter((task) => !task.endedAt), tasks.filter((task) => task.endedAt)];
    const shown = [...open, ...ended].slice(0, Math.max(open.length, LISTED_TASKS));
    return list(shown.map(taskRow), shown.length < tasks.length && "Older tasks are not listed.");
  }

  return {
    title: "Background tasks",
    method: "tasks.list",
    params: { limit: 500 },
    everyMs: 10_000,
    events: "task",
    draw,
  };
}

function when({ kind, expr, tz, at, everyMs }) {
  if (kind === "every") return `every ${duration(everyMs)}`;
  return kind === "at" ? `once, ${moment(at)}` : [h("code", expr), tz && ` ${tz}`];
}

function jobRow({ id, name, enabled, schedule, state }) {
  const next = enabled && state.nextRunAtMs;
  const last = state.lastRunAtMs && `last run ${ago(state.lastRunAtMs)}`;
  const idle = next ? `Next in ${duration(next - Date.now())}` : enabled ? "No next run" : "Off";
  return row(id, {
    name,
    details: [when(schedule), next && `next run ${moment(next)}`, last],
    problem: state.lastError,
    end: state.runningAtMs ? badge("Running", "good") : badge(idle),
  });
}

export const cronJobs = () => ({
  title: "Cron jobs",
  method: "cron.list",
  params: { includeDisabled: true, limit: LISTED_JOBS },
  everyMs: 10_000,
  events: "cron",
  draw: ({ jobs, total }) => list(jobs.map(jobRow), total > jobs.length && `The first ${jobs.length} of ${total}.`),
});

function accountRow(label, { accountId, connected, running, lastError, lastInboundAt, lastOutboundAt }) {
  const [state, tone] = connected
    ? ["Connected", "good"]
    : running
      ? ["Connecting", "warn"]
      : ["Stopped", lastError && "bad"];
  return row(`${label} ${accountId}`, {
    name: label,
    details: [
      accountId,
      lastInboundAt && `heard ${ago(lastInboundAt)}`,
      lastOutboundAt && `sent ${ago(lastOutboundAt)}`,
    ],
    problem: lastError && `Last error: ${lastError}`,
    end: badge(state, tone),
  });
}

export const channels = () => ({
  title: "Channels",
  method: "channels.status",
  everyMs: 3000,
  draw: ({ channelOrder, channelLabels, channelAccounts }) =>
    list(channelOrder.flatMap((name) => channelAccounts[name].map((each) => accountRow(channelLabels[name], each)))),
});
