"""Turns the engine's events into the protocol's."""

from __future__ import annotations

import re
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Final

import trio

from clawtrio import events
from clawtrio.envelope import Outcome
from clawtrio.gateway.hub import Gateway, Operator
from clawtrio.gateway.protocol import APPROVALS, Json, present
from clawtrio.gateway.subscriptions import Subscriptions
from clawtrio.gateway.views import approval_view, assistant_message, explanation, is_fault
from clawtrio.logs import contained
from clawtrio.messages import text_of

_SIDE_QUESTION: Final = re.compile(r"\s*/(?:btw|side)[:\s]\s*(\S.*)", re.IGNORECASE | re.DOTALL)


def delta_gap_s(length: int) -> float:
    """Each delta repeats the whole text, so the gap grows with it and the bytes a second stay level."""
    return max(length / 100_000, 0.05)


@dataclass(slots=True)
class _Run:
    key: str
    id: str
    seq: int = 0
    started_at: int | None = None
    side_question: str | None = None
    text: str = ""
    """As far as it has been sent."""
    held: list[str] = field(default_factory=list)
    next_delta_s: float = float("-inf")
    has_timer: bool = False


class Relay:
    def __init__(self, gateway: Gateway, subscriptions: Subscriptions) -> None:
        self._gateway, self._engine, self._subscriptions = gateway, gateway.engine, subscriptions
        self._runs: dict[str, _Run] = {}
        gateway.add_events("chat", "agent", "chat.side_result", "session.tool", "session.operation")
        gateway.add_events("exec.approval.requested", "exec.approval.resolved", scope=APPROVALS)

    def forward(self, event: events.Event) -> None:
        run = self._runs.get(event.run_id)
        if run is None:
            run = _Run(event.session_key, event.run_id)
            if self._engine.turns.handle(event.run_id):
                self._runs[event.run_id] = run
        if isinstance(event, events.TextDelta):
            self._take_text(run, event.text)
        elif isinstance(event, events.Ended):
            self._end(run, event.outcome)
        else:
            self._send_held(run)
            self._forward_progress(run, event)
            self._forward_activity(run, event)
            self._forward_news(run, event)

    def _forward_progress(self, run: _Run, event: events.Event) -> None:
        match event:
            case events.Accepted(message=inbound):
                if turn := self._engine.turns.handle(run.id):
                    for respond in self._gateway.on_accepted.pop(turn, ()):
                        respond()
                if inbound.command and (found := _SIDE_QUESTION.match(inbound.text)):
                    run.side_question = found[1]
            case events.Queued():
                self._agent(run, "lifecycle", phase="queued", position=event.position)
            case events.Steered():
                self._agent(run, "lifecycle", phase="steered", into=event.into)
            case events.Started():
                run.started_at = self._engine.clock()
                self._agent(run, "lifecycle", phase="start", startedAt=run.started_at, waitedMs=event.waited_ms)
                self._subscriptions.row_changed(run.key, phase="start", runId=run.id)
            case events.TextReset():
                run.text = event.text
                self._assistant(run, delta="", replace=True)
                message = assistant_message(run.text, self._engine.clock())
                self._chat(run, "delta", deltaText=run.text, replace=True, message=message)
            case events.ThinkingDelta():
                self._agent(run, "thinking", delta=event.text)
            case events.Diagnostic():
                self._agent(run, "diagnostic", kind=event.kind, ageMs=event.age_ms)

    def _forward_activity(self, run: _Run, event: events.Event) -> None:
        match event:
            case events.ToolStarted():
                self._tool(run, phase="start", name=event.name, toolCallId=event.call_id, args=event.arguments)
            case events.ToolProgress():
                partial = {"content": [{"type": "text", "text": event.text}]}
                self._tool(run, phase="update", name=event.name, toolCallId=event.call_id, partialResult=partial)
            case events.ToolEnded(result=result):
                shown = {"content": [{"type": "text", "text": text_of(result.content)}]}
                about = {"name": result.tool_name, "toolCallId": result.tool_call_id}
                self._tool(run, phase="result", **about, result=shown, isError=result.is_error)
            case events.CompactionStarted():
                self._compaction(run, phase="start", trigger=event.trigger)
            case events.CompactionEnded():
                self._compaction(run, phase="end", completed=event.completed, willRetry=event.will_retry)

    def _forward_news(self, run: _Run, event: events.Event) -> None:
        gateway = self._gateway
        match event:
            case events.MessageAdded():
                gateway.previews.pop(run.key, None)  # An injected message leaves the row as it is.
                self._subscriptions.message_added(event)
            case events.ToolStarted() | events.ToolEnded() if run.started_at is not None:
                self._subscriptions.history_grew(run.key, run.started_at, is_running=True)
            case events.SessionChanged():
                self._subscriptions.row_changed(run.key, reason=event.reason)
            case events.Notice():
                # The one event that OpenClaw's TUIs draw as a system line is a `final`, so it gets an id of its own.
                message = assistant_message(event.text, self._engine.clock(), command=True)
                self._chat(_Run(run.key, f"notice:{uuid.uuid4().hex}"), "final", message=message, noticeFor=run.id)
            case events.ApprovalAsked():
                gateway.broadcast("exec.approval.requested", approval_view(event, self._engine))
            case events.ApprovalSettled():
                settled = {"id": event.approval_id, "decision": "allow-once" if event.allowed else "deny"}
                gateway.broadcast("exec.approval.resolved", {**settled, "ts": self._engine.clock()})

    def _take_text(self, run: _Run, text: str) -> None:
        run.held.append(text)
        if run.has_timer:
            return
        if trio.current_time() >= run.next_delta_s:
            self._send_held(run)
        else:
            run.has_timer = True
            self._gateway.nursery.start_soon(self._send_when_due, run)

    async def _send_when_due(self, run: _Run) -> None:
        await trio.sleep_until(run.next_delta_s)
        run.has_timer = False
        with contained(f"A delta of {run.id}"):
            self._send_held(run)

    def _send_held(self, run: _Run, *, before_final: bool = False) -> None:
        if run.held:
            fresh = "".join(run.held)
            run.held.clear()
            run.text += fresh
            run.next_delta_s = trio.current_time() + delta_gap_s(len(run.text))
            self._assistant(run, delta=fresh)
            if not before_final:  # The `final` has all of it.
                self._chat(run, "delta", deltaText=fresh, message=assistant_message(run.text, self._engine.clock()))

    def _end(self, run: _Run, outcome: Outcome) -> None:
        self._runs.pop(run.id, None)
        self._send_held(run, before_final=outcome.status == "answered")
        if run.side_question:
            text, failed = outcome.text or explanation(outcome), outcome.status != "answered"
            result = {"kind": "btw", "question": run.side_question, "text": text, "isError": failed}
            self._gateway.broadcast("chat.side_result", {"runId": run.id, "sessionKey": run.key, **result})
            self._chat(run, "final", outcome=outcome.status)
            return
        state, fields = ending(outcome)
        if run.started_at is not None:
            how = {"error": fields["errorMessage"]} if state == "error" else {"aborted": state == "aborted"}
            phase = "error" if state == "error" else "end"
            self._agent(run, "lifecycle", phase=phase, endedAt=outcome.ended_at, stopReason=fields["stopReason"], **how)
            self._subscriptions.row_changed(run.key, phase=phase, runId=run.id)
            self._subscriptions.history_grew(run.key, run.started_at, is_running=False)
        self._chat(run, state, **fields)

    def _chat(self, run: _Run, state: str, **fields: Any) -> None:
        run.seq += 1
        payload = {"runId": run.id, "sessionKey": run.key, "seq": run.seq, "state": state, **fields}
        self._gateway.broadcast("chat", payload)

    def _agent(self, run: _Run, stream: str, to: Iterable[Operator] | None = None, /, **data: Any) -> Json:
        run.seq += 1
        payload = {"runId": run.id, "sessionKey": run.key, "seq": run.seq, "stream": stream, "data": data}
        payload["ts"] = self._engine.clock()
        self._gateway.broadcast("agent", payload, to)
        return payload

    def _assistant(self, run: _Run, **data: Any) -> None:
        readers = (each for each in self._gateway.operators if not each.is_lean)
        self._agent(run, "assistant", readers, text=run.text, **data)

    def _tool(self, run: _Run, **data: Any) -> None:
        gateway = self._gateway
        payload = self._agent(run, "tool", (each for each in gateway.operators if each.wants_tool_events), **data)
        gateway.broadcast("session.tool", payload, (each for each in gateway.subscribers if not each.wants_tool_events))

    def _compaction(self, run: _Run, **data: Any) -> None:
        if run.id:
            self._agent(run, "compaction", **data)
        payload = {"operation": "compact", "sessionKey": run.key, "ts": self._engine.clock(), **data}
        self._gateway.broadcast("session.operation", payload, self._gateway.subscribers)


def ending(outcome: Outcome) -> tuple[str, Json]:
    """The state and the fields of a message's one terminal `chat` event."""
    fields = present(outcome=outcome.status, answeredBy=outcome.answered_by)
    if outcome.status in ("answered", "silent"):
        state, text = "final", outcome.text
        fields["stopReason"] = "stop"
    elif is_fault(outcome):
        state, text = "error", "\n\n".join(filter(None, (outcome.text, explanation(outcome))))
        fields["stopReason"] = "error" if outcome.status == "failed" else outcome.reason
        fields["errorMessage"] = explanation(outcome)
    else:
        state, text = "aborted", explanation(outcome) if outcome.status == "dropped" else outcome.text
        fields["stopReason"] = "rpc" if outcome.reason == "user" else outcome.reason or "aborted"
        if outcome.reason != "user":
            fields["errorMessage"] = explanation(outcome)
    if text:
        fields["message"] = assistant_message(text, outcome.ended_at, **present(command=outcome.command or None))
    return state, fields
