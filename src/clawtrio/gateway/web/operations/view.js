// The operations view: panels that each ask the gateway one question, again and again.

import { Disconnected } from "../connection.js";
import { h, morph } from "../dom.js";
import { coalesced } from "../pacing.js";
import { setTitle } from "../title.js";
import { failure } from "../widgets.js";
import { approvals, devices } from "./access.js";
import { lanes } from "./lanes.js";
import { chatPairing } from "./pairing.js";
import { channels, cronJobs, tasks } from "./services.js";
import { usage } from "./usage.js";

// A panel is `{title, method, params, everyMs, events, draw(response)}`. One that draws nothing is hidden, and so is
// one that `isOptional` while the gateway refuses its question.
const PANELS = [approvals, chatPairing, lanes, usage, tasks, cronJobs, channels, devices];
const EVENT_PAUSE_MS = 200;

export class OperationsView {
  #scroller = h(".scroller", { tabindex: 0, role: "region", "aria-label": "Operations" });

  constructor(app, signal) {
    const { server, snapshot } = app.connection.hello;
    const about = [`clawtrio ${server.version}`, snapshot.stateDir].join(" · ");
    const header = h("header.bar", app.menuButton(), h(".title", h("h1", "Operations"), h("small", about)));
    this.#scroller.append(
      h(
        ".panels",
        PANELS.map((describe) => mount(describe, app, signal)),
      ),
    );
    this.element = h(".view", header, this.#scroller);
    setTitle({ name: "Operations" });
  }

  focus() {
    this.#scroller.focus();
  }
}

function mount(describe, { connection, identity, countRequests }, signal) {
  let response;
  const body = h(".panel-body", h(".empty", h("span.spinner", { title: "Loading" })));

  function redraw() {
    const content = panel.draw(response);
    section.hidden = !content;
    morph(body, content);
  }

  const load = coalesced(async () => {
    if (document.hidden || signal.aborted) return;
    if (!connection.offers(panel.method)) {
      section.hidden = true;
      return;
    }
    try {
      response = await connection.call(panel.method, panel.params);
      redraw();
    } catch (error) {
      if (error instanceof Disconnected) return;
      section.hidden = Boolean(panel.isOptional) && error.code === "INVALID_REQUEST";
      morph(body, failure("This did not load", error, load));
    }
  }, EVENT_PAUSE_MS);

  /** An event handler that calls a method, and then shows its effect. */
  const act = (method, params) => () => connection.call(method, params).finally(() => [load(), countRequests()]);
  const panel = describe({ connection, identity, signal, redraw, act });
  const section = h("section.panel", { "aria-label": panel.title }, h("h2", panel.title), body);
  section.hidden = Boolean(panel.isOptional);
  const timer = setInterval(load, panel.everyMs);
  signal.addEventListener("abort", () => clearInterval(timer));
  document.addEventListener("visibilitychange", load, { signal });
  connection.on(`ready ${panel.events ?? ""}`.trim(), load, signal);
  load();
  return section;
}
