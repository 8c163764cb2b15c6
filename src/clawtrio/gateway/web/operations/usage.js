// Tokens and cost by day and model, as stacked bars and a table.

import { h } from "../dom.js";
import { count, dollars } from "../format.js";
import { empty } from "../widgets.js";

const DAY_MS = 86_400_000;
const RANGES = [7, 30, 90];
const COLOURS = 6;
const FIELDS = ["input", "output", "cacheRead", "cacheWrite", "cost", "calls"];
const DAY_NAME = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric", timeZone: "UTC" });

const tokens = (totals) => totals.input + totals.output + totals.cacheRead + totals.cacheWrite;
const cost = (totals) => totals.cost;
const sum = (all) => Object.fromEntries(FIELDS.map((name) => [name, all.reduce((n, each) => n + each[name], 0)]));
const colour = (rank) => ({ "--series": `var(--series-${Math.min(rank + 1, COLOURS)})` });

export function usage({ redraw }) {
  let length = 30;

  function choice(days) {
    const choose = () => {
      length = days;
      redraw();
    };
    return h("button", { type: "button", "aria-pressed": String(days === length), onclick: choose }, `${days} days`);
  }

  function draw(summary) {
    if (!summary.calls) return h(".card", empty("No usage yet", "Tokens and cost appear after the first reply."));
    const days = lastDays(summary, length);
    const cells = Map.groupBy(
      days.flatMap((day) => Object.entries(day.models)),
      ([model]) => model,
    );
    const models = [...cells].map(([name, pairs]) => ({ name, ...sum(pairs.map(([, totals]) => totals)) }));
    models.sort((a, b) => tokens(b) - tokens(a));
    const ever = `${count(tokens(summary))} tokens and ${dollars(summary.cost)} in all time`;
    return [
      h(".toolbar", h("small", ever), h(".segments", { role: "group", "aria-label": "Period" }, RANGES.map(choice))),
      models.length
        ? [
            h(".plots", plot("Tokens", days, models, tokens, count), plot("Cost", days, models, cost, dollars)),
            table(models),
          ]
        : h(".card", empty(`Nothing in the last ${length} days`)),
    ];
  }

  return { title: "Usage", method: "usage.summary", everyMs: 30_000, draw };
}

/** The days are the gateway's, whose date may be ahead of the one here. */
function lastDays({ ts, byDay }, length) {
  const now = new Date(ts);
  const nameOf = (time) => new Date(time).toISOString().slice(0, 10);
  let last = Date.UTC(now.getFullYear(), now.getMonth(), now.getDate());
  if (byDay[nameOf(last + DAY_MS)]) last += DAY_MS;
  return Array.from({ length }, (_, index) => {
    const time = last - (length - 1 - index) * DAY_MS;
    return { label: DAY_NAME.format(time), models: byDay[nameOf(time)] ?? {} };
  });
}

/** The smallest round number that is no less than `value`, and whose half is round too. */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 3, 4, 6, 8, 10].find((step) => step * power >= value * (1 - 1e-9));
}

function plot(title, days, models, measure, format) {
  const totalOf = (day) => measure(sum(Object.values(day.models)));
  const highest = Math.max(...days.map(totalOf));
  const caption = h("figcaption", h("small", title), h("strong", format(measure(sum(models)))));
  if (!(highest > 0)) return h("figure.card", caption, empty(`No ${title.toLowerCase()} recorded`));
  const top = roundUp(highest);

  function bar(day) {
    const parts = models.flatMap(({ name }, rank) =>
      day.models[name] ? { name, rank, value: measure(day.models[name]) } : [],
    );
    const lines = [
      `${day.label}: ${format(totalOf(day))}`,
      ...parts.map(({ name, value }) => `${name}: ${format(value)}`),
    ];
    const piece = ({ rank, value }) => h("i", { style: { ...colour(rank), height: `${(100 * value) / top}%` } });
    return h(".day", { role: "img", title: lines.join("\n") }, parts.map(piece));
  }

  const scale = h(
    ".scale",
    [top, top / 2, 0].map((value) => h("small", format(value))),
  );
  const dates = h(
    ".dates",
    [0, days.length >> 1, -1].map((index) => h("small", days.at(index).label)),
  );
  return h("figure.card", caption, h(".plot", scale, h(".days", days.map(bar)), dates));
}

function table(models) {
  const line = (model, rank) => {
    const counts = [model.calls, model.input, model.output, model.cacheRead + model.cacheWrite].map(count);
    const name = h("th", { scope: "row" }, h("i.swatch", { style: colour(rank) }), model.name);
    return h(
      "tr",
      name,
      [...counts, dollars(model.cost)].map((text) => h("td", text)),
    );
  };
  const head = h(
    "tr",
    ["Model", "Calls", "Input", "Output", "Cached", "Cost"].map((text) => h("th", text)),
  );
  return h(".card.scrolls", h("table.figures", h("thead", head), h("tbody", models.map(line))));
}
