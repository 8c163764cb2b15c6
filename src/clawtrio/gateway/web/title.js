// The tab's title, which also says how much waits for the user, since the tab may be in the background.

const parts = { name: "", waiting: 0 };

export function setTitle(changes) {
  const { name, waiting } = Object.assign(parts, changes);
  document.title = `${waiting ? `(${waiting}) ` : ""}${name ? `${name} · ` : ""}clawtrio`;
}
