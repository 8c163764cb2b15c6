"""What those who run a gateway watch: the probes, `/metrics`, and a line in the log for each turn."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterator
from importlib import import_module
from typing import TYPE_CHECKING

import trio

from clawtrio import events
from clawtrio.gateway.front import Exchange, Response, json_response
from clawtrio.gateway.hub import Gateway, HttpRoute

if TYPE_CHECKING:
    from prometheus_client import Metric

log = logging.getLogger("clawtrio.turns")


class Monitor:
    """Counts in plain dictionaries, so that Prometheus's library is imported only if someone scrapes."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._turns = Counter(dict.fromkeys(("answered", "silent", "dropped", "aborted", "failed"), 0))
        self._tokens = Counter(input=0, output=0)
        self._tool_calls = Counter(ok=0, error=0)
        self._compactions = Counter(completed=0, abandoned=0)
        self._diagnostics: Counter[str] = Counter()
        self._cost_usd = self._waited_s = 0.0
        self._runs = 0
        self.routes = (
            *(HttpRoute("GET", path, _live, public=True) for path in ("/health", "/healthz")),
            *(HttpRoute("GET", path, _ready, public=True) for path in ("/ready", "/readyz")),
            HttpRoute("GET", "/metrics", self._scrape),
        )

    def count(self, event: events.Event) -> None:
        match event:
            case events.TextDelta():
                pass
            case events.Started():
                self._runs += 1
                self._waited_s += event.waited_ms / 1000
            case events.ToolEnded():
                self._tool_calls["error" if event.result.is_error else "ok"] += 1
            case events.CompactionEnded():
                self._compactions["completed" if event.completed else "abandoned"] += 1
            case events.Diagnostic():
                self._diagnostics[event.kind] += 1
            case events.Ended(outcome=outcome):
                self._turns[outcome.status] += 1
                self._tokens["input"] += outcome.input_tokens
                self._tokens["output"] += outcome.output_tokens
                self._cost_usd += outcome.cost_usd
                fields = {"sessionKey": outcome.session_key, "runId": outcome.run_id, "reason": outcome.reason}
                is_usual = outcome.status in ("answered", "silent") or outcome.command
                level = logging.DEBUG if is_usual else logging.WARNING if outcome.status == "failed" else logging.INFO
                log.log(level, "Turn %s", outcome.status, extra={"fields": fields})

    def collect(self) -> Iterator[Metric]:
        from prometheus_client import ProcessCollector
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, SummaryMetricFamily

        for name, about, label, counts in (
            ("turns", "Messages that have ended.", "status", self._turns),
            ("tokens", "Tokens of the turns that have ended.", "direction", self._tokens),
            ("tool_calls", "Tool calls that have returned.", "result", self._tool_calls),
            ("compactions", "Summaries that were begun.", "result", self._compactions),
            ("diagnostics", "Warnings about long or stuck sessions.", "kind", self._diagnostics),
        ):
            counter = CounterMetricFamily(f"clawtrio_{name}", about, labels=[label])
            for value, count in counts.items():
                counter.add_metric([value], count)
            yield counter
        engine = self._gateway.engine
        for name, about in (("width", "Places in"), ("running", "Runs in"), ("waiting", "Runs that wait for")):
            gauge = GaugeMetricFamily(f"clawtrio_lane_{name}", f"{about} a lane.", labels=["lane"])
            for lane in engine.lanes():
                gauge.add_metric([lane.name], getattr(lane, name))
            yield gauge
        yield CounterMetricFamily("clawtrio_cost_usd", "Cost of the turns that have ended.", self._cost_usd)
        yield SummaryMetricFamily("clawtrio_queue_wait_seconds", "From arrival to start.", self._runs, self._waited_s)
        yield GaugeMetricFamily("clawtrio_pending_turns", "Messages without an outcome.", len(engine.turns))
        yield GaugeMetricFamily("clawtrio_approvals_waiting", "Commands that wait.", len(engine.approvals.pending()))
        yield GaugeMetricFamily("clawtrio_operators", "Connected clients.", len(self._gateway.operators))
        yield from ProcessCollector(registry=None).collect()

    async def _scrape(self, gateway: Gateway, exchange: Exchange) -> Response:
        prometheus = await trio.to_thread.run_sync(import_module, "prometheus_client")
        text_format = "text/plain; version=0.0.4; charset=utf-8"
        return Response(200, prometheus.generate_latest(self), {"content-type": text_format})


async def _live(gateway: Gateway, exchange: Exchange) -> Response:
    return json_response({"ok": True, "status": "live"})


async def _ready(gateway: Gateway, exchange: Exchange) -> Response:
    failing = [] if gateway.engine.turns.are_stored else ["storage"]
    body = {"ready": not failing, "failing": failing, "uptimeMs": round(gateway.engine.uptime_s * 1000)}
    return json_response(body, 503 if failing else 200)
