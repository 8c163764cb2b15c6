// The branches of a transcript, and going back to one of its entries.

import { h, morph } from "../dom.js";
import { chatLink, moment } from "../format.js";
import { badge, button, empty, openDialog } from "../widgets.js";

const FIRST_ENTRIES = 300;
const MOST_ENTRIES = 4800;
const MAX_INDENT = 8;
const KINDS = {
  user: "User",
  assistant: "Agent",
  toolResult: "Tool",
  compactionSummary: "Summary",
  branchSummary: "Branch",
};

/** The entries in reading order, with their depth. A side branch is indented under the entry that it leaves. */
function laidOut(entries) {
  const ids = new Set(entries.map((entry) => entry.id));
  const children = Map.groupBy(entries, (entry) => (ids.has(entry.parentId) ? entry.parentId : null));
  const [rows, stack] = [[], []];
  const descend = (id, depth) => {
    const all = children.get(id) ?? [];
    children.delete(id); // In a damaged file, two entries can have one id.
    const trunk = all.find((entry) => entry.active) ?? (depth ? all.at(-1) : null);
    if (trunk) stack.push({ ...trunk, depth });
    for (const entry of all.toReversed()) if (entry !== trunk) stack.push({ ...entry, depth: depth + 1 });
  };
  descend(null, 0);
  while (stack.length) {
    rows.push(stack.pop());
    descend(rows.at(-1).id, rows.at(-1).depth);
  }
  return rows;
}

export async function openTree(connection, key, exists) {
  let limit = FIRST_ENTRIES;
  const fetchTree = () => connection.call("sessions.tree", { key, limit });
  let tree = exists ? await fetchTree() : { entries: [] };
  let chosen = null;
  const [list, footer] = [h(".tree"), h("footer")];

  // Tab stops once in the list, and the arrows move within it.
  const tabStop = () => list.querySelector("[aria-pressed=true]") ?? list.querySelector(".entry:last-child");
  list.onkeydown = (event) => {
    const { key: pressed, target } = event;
    const next = { ArrowDown: target.nextElementSibling, ArrowUp: target.previousElementSibling }[pressed];
    if (next) event.preventDefault();
    next?.focus();
  };

  const act = (method, then) => async () => {
    const entryId = chosen;
    morph(footer, h("p.status", h("span.spinner"), "Working. A running turn ends first."));
    try {
      const result = await connection.call(method, { key, entryId });
      dialog.close();
      then?.(result);
    } finally {
      draw();
    }
  };

  async function showEarlier() {
    limit *= 4;
    tree = await fetchTree();
    draw();
  }

  function row({ id, depth, active, role, type, preview, timestamp }, index, rows) {
    const onclick = ({ currentTarget }) => {
      chosen = id;
      draw();
      currentTarget.scrollIntoView({ block: "nearest" }); // The footer may have grown over it.
    };
    const wordless = rows[index + 1]?.role === "toolResult" ? "Calls a tool" : "No text";
    const style = { "--depth": Math.min(depth, MAX_INDENT) };
    return h(
      "button.entry",
      { "data-key": id, "data-active": active, "aria-pressed": String(id === chosen), tabindex: -1, style, onclick },
      h("strong", { title: moment(timestamp) }, KINDS[role] ?? role ?? type),
      h("span.clipped", { dir: "auto" }, preview || (role === "assistant" && wordless)),
      id === tree.leafId && badge("Now", "good"),
    );
  }

  function draw() {
    const rows = laidOut(tree.entries).filter((entry) => entry.role);
    const earlier = tree.hasMore && limit < MOST_ENTRIES && button("Show earlier entries", showEarlier, ".small");
    morph(list, earlier, rows.length ? rows.map(row) : empty("Nothing here yet", "Send a message first."));
    tabStop()?.setAttribute("tabindex", 0);
    const actions = [
      button(
        "Fork into a new session",
        act("sessions.fork", (fork) => (location.hash = chatLink(fork.key))),
      ),
      button("Continue from here", act("sessions.branch"), ".primary"),
    ];
    morph(footer, chosen ? actions : h("small", "Choose an entry to go back to it. Nothing after it is lost."));
  }

  draw();
  const dialog = openDialog("Branches", [list, footer], ".wide");
  list.scrollTop = list.scrollHeight;
  tabStop()?.focus();
}
