// What is said in a chat and is no part of its transcript: commands with their answers, and notices.
//
// The browser keeps the latest ones. Each is `{id, sessionKey, sessionId, after, command, text}`, where `after` is the
// id of the entry that it follows, if there was one.

const MAX_KEPT = 100;
const MAX_KEPT_CHARS = 20_000;

const stored = () => JSON.parse(localStorage.getItem("asides") ?? "[]");

function store(asides) {
  try {
    localStorage.setItem("asides", JSON.stringify(asides.slice(-MAX_KEPT)));
  } catch {
    // The browser's storage is full. They stay on the screen.
  }
}

export const forgetAsides = () => localStorage.removeItem("asides");

export function keepAside(aside) {
  const [command, text] = [aside.command, aside.text].map((each) => each?.slice(0, MAX_KEPT_CHARS));
  store([...stored().filter(({ id }) => id !== aside.id), { ...aside, command, text }]);
}

/** Those from before the session existed belong to its first transcript. */
export function asidesOf({ sessionKey, sessionId }) {
  const all = stored();
  const own = all.filter((aside) => aside.sessionKey === sessionKey && (aside.sessionId ??= sessionId) === sessionId);
  if (own.length) store(all);
  return own;
}
