// Numbers, times and names as people read them.

const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const CENTS = new Intl.NumberFormat("en", { style: "currency", currency: "USD" });
const FRACTIONS = new Intl.NumberFormat("en", { style: "currency", currency: "USD", maximumSignificantDigits: 2 });
const MOMENT = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });
const UNITS = [
  ["d", 86_400_000],
  ["h", 3_600_000],
  ["min", 60_000],
  ["s", 1000],
];

export const count = (number) => COMPACT.format(number);
export const dollars = (amount) => (amount > 0 && amount < 0.01 ? FRACTIONS : CENTS).format(amount);
export const plural = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
export const moment = (time) => (time && !Number.isNaN(+new Date(time)) ? MOMENT.format(new Date(time)) : "");
export const timeOfDay = (time) => new Date(time).toLocaleTimeString(undefined, { timeStyle: "short" });

export function duration(ms) {
  const [unit, size] = UNITS.find(([, size]) => ms >= size) ?? UNITS.at(-1);
  return `${Math.max(Math.floor(ms / size), 0)} ${unit}`;
}

export function ago(time) {
  const ms = Date.now() - time;
  return ms < 60_000 ? "just now" : `${duration(ms)} ago`;
}

/** A session key without the default prefix, and with a UUID cut to its first group. */
export function shortKey(key) {
  return key.replace(/^agent:main:/, "").replace(/(-[0-9a-f]{4}){3}-[0-9a-f]{12}$/, "");
}

export function sessionTitle(row) {
  const isMain = /^agent:[^:]+:main$/.test(row.key); // It begins anew again and again, and must stay easy to find.
  return row.label || row.displayName || row.subject || (!isMain && row.derivedTitle) || shortKey(row.key);
}

export const chatLink = (key) => `#/chat/${encodeURIComponent(key)}`;
