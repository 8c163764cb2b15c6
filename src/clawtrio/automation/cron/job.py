"""A cron job in OpenClaw's shape, and the rules for making, changing and rescheduling one. No I/O."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Annotated, Any, Final, Literal

import msgspec
from msgspec import Meta, Struct, structs

from clawtrio.automation.cron.schedule import Schedule
from clawtrio.automation.routes import Target
from clawtrio.automation.task import TaskState, title_from
from clawtrio.clock import iso_time
from clawtrio.config.automation import CronRetry
from clawtrio.envelope import Record, Sender
from clawtrio.errors import InvalidRequest
from clawtrio.keys import canonical_key

RunStatus = Literal["ok", "error", "skipped"]
DeliveryStatus = Literal["delivered", "not-delivered", "unknown"]
Action = Literal["added", "updated", "removed", "started", "finished"]
Name = Annotated[str, Meta(max_length=512)]
Text = Annotated[str, Meta(max_length=100_000)]

OPERATOR: Final = Sender(id="cron", owner=True)
MAX_BACKOFF_MS: Final = 3_600_000
_WEB_ADDRESS: Final = r"(?i)https?://(?:[\w.-]+|\[[0-9a-f:.]+\])(?::([0-9]{1,5}))?(?:[/?][!-~]*)?"
_NOT_FOR_CALLERS: Final = ("id", "createdAtMs", "updatedAtMs", "state", "maker")


class Payload(Record, frozen=True, kw_only=True):
    kind: str
    text: Text | None = None
    message: Text | None = None
    model: Name | None = None
    thinking: Name | None = None
    timeout_seconds: Annotated[float, Meta(ge=0, le=10**9)] | None = None
    tools_allow: tuple[str, ...] | None = None
    argv: tuple[Text, ...] = ()
    cwd: Text | None = None
    env: dict[str, Text] | None = None
    input: Text = ""

    @property
    def words(self) -> str:
        return (self.message or self.text or "").strip()


class Recipient(Target, frozen=True, kw_only=True):
    """A chat or a webhook that is to hear of failures."""

    mode: Literal["announce", "webhook"] | None = None

    @property
    def is_webhook(self) -> bool:
        """The mode may come from the config, so a URL is enough."""
        return bool(self.to and (self.mode == "webhook" or re.match(r"(?i)\s*https?://", str(self.to))))


class FailureAlert(Recipient, frozen=True, kw_only=True):
    after: Annotated[int, Meta(ge=1)] | None = None
    cooldown_ms: Annotated[int, Meta(ge=0)] | None = None


class Delivery(Target, frozen=True, kw_only=True):
    mode: str
    best_effort: bool = False
    failure_destination: Recipient | None = None


class JobState(Record, frozen=True, kw_only=True):
    next_run_at_ms: int | None = None
    running_at_ms: int | None = None
    last_run_at_ms: int | None = None
    last_run_status: RunStatus | None = None
    last_error: str | None = None
    last_duration_ms: int | None = None
    last_delivery_status: DeliveryStatus | None = None
    last_delivery_error: str | None = None
    last_failure_alert_at_ms: int | None = None
    consecutive_errors: int = 0
    runs: int = 0


class Job(Record, frozen=True, kw_only=True):
    id: str
    name: Name
    description: Text | None = None
    enabled: bool
    delete_after_run: bool | None = None
    created_at_ms: int
    updated_at_ms: int
    agent_id: Name | None = None
    session_key: Name | None = None
    """The session on whose behalf it runs, if that is not the agent's main one."""
    schedule: Schedule
    session_target: Name
    wake_mode: Literal["now", "next-heartbeat"]
    missed: Literal["run", "skip"] = "run"
    payload: Payload
    delivery: Delivery | None = None
    failure_alert: FailureAlert | bool | None = None
    trigger: Any = None
    """Whether it has a condition script of OpenClaw's, so that it is refused, and not run without its condition."""
    maker: Sender = OPERATOR
    state: JobState

    @property
    def is_isolated(self) -> bool:
        return self.session_target == "isolated"

    @property
    def session_name(self) -> str:
        """Of the session that it runs in, unless its target is `main` or `current`."""
        return f"cron:{self.id}" if self.is_isolated else self.session_target.removeprefix("session:")

    @property
    def is_best_effort(self) -> bool:
        return bool(self.delivery and self.delivery.best_effort)

    @property
    def failure_recipients(self) -> list[Recipient]:
        """Those that the job itself names."""
        named = (self.failure_alert, self.delivery and self.delivery.failure_destination)
        return [each for each in named if isinstance(each, Recipient)]

    @property
    def webhooks(self) -> list[Target]:
        own = [self.delivery] if self.delivery and self.delivery.mode == "webhook" else []
        return [*own, *(each for each in self.failure_recipients if each.is_webhook)]

    @property
    def is_for_operators(self) -> bool:
        """Whether it reaches past every rule for tools, so that no model may make or change it."""
        return self.payload.kind == "command" or bool(self.webhooks)


class Run(Record, frozen=True, kw_only=True, tag_field="action", tag="finished"):
    """A line of a job's history."""

    ts: int
    job_id: str
    status: RunStatus
    run_id: str
    run_at_ms: int
    duration_ms: int
    completion_status: Literal["succeeded"] | None = None
    session_key: str | None = None
    summary: str | None = None
    error: str | None = None
    delivery_status: DeliveryStatus | None = None
    delivery_error: str | None = None


class Change(Struct, frozen=True, rename="camel"):
    job_id: str
    action: Action
    job: Job


def read_job(written: Mapping[str, Any]) -> Job:
    """Fills in what OpenClaw lets a caller leave out."""
    fields = _without_nulls(written)
    schedule, payload = fields.get("schedule"), fields.get("payload")
    if isinstance(schedule, dict):
        if type(schedule.get("atMs")) is int and 0 < schedule["atMs"] < 10**14:
            schedule.setdefault("at", iso_time(schedule["atMs"]))
        kind = "at" if "at" in schedule else "every" if "everyMs" in schedule else "cron"
        if schedule.setdefault("kind", kind) == "every":
            schedule.setdefault("anchorMs", fields.get("updatedAtMs"))
    if isinstance(payload, dict):
        kind = "agentTurn" if "message" in payload else "command" if "argv" in payload else "systemEvent"
        fields.setdefault("sessionTarget", "main" if payload.setdefault("kind", kind) == "systemEvent" else "isolated")
        fields["name"] = fields.get("name") or title_from(str(payload.get("message") or payload.get("text") or kind))
    if isinstance(delivery := fields.get("delivery"), dict):
        delivery.setdefault("mode", "announce")
    fields["trigger"] = bool(fields.get("trigger")) or None  # Any JSON at all may be too deep to read back.
    try:
        job = msgspec.convert({"enabled": True, "wakeMode": "now", "state": {}, **fields}, Job, strict=False)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"invalid cron job: {error}") from None
    for key in (job.session_key or "", job.session_name):
        canonical_key(key)  # Even of a job that is off, since lists go by these.
    return job


def new_job(spec: Mapping[str, Any], job_id: str, now_ms: int) -> Job:
    return read_job({**_settable(spec), "id": job_id, "createdAtMs": now_ms, "updatedAtMs": now_ms})


def patched(job: Job, patch: Mapping[str, Any], now_ms: int) -> Job:
    """Objects change key by key, and null removes a key. Only a `schedule` is replaced as a whole."""
    fields = msgspec.to_builtins(job)
    for name, value in _settable(patch).items():
        old = fields.get(name)
        merges = name in ("payload", "delivery", "failureAlert") and isinstance(value, dict) and isinstance(old, dict)
        if merges and name == "payload" and value.keys() & {"text", "message", "argv"}:
            value = {"text": None, "message": None, "argv": None, **value}
        elif merges and name == "delivery" and job.delivery and "mode" in value:
            # `to` is a URL in one mode and a chat in the others.
            merges = (value["mode"] == "webhook") == (job.delivery.mode == "webhook")
            value = {"failureDestination": old.get("failureDestination"), **value}
        fields[name] = {**old, **value} if merges else value
    return read_job({**fields, "updatedAtMs": now_ms})


def check_served(job: Job) -> None:
    payload = job.payload
    if not {"systemEvent": payload.words, "agentTurn": payload.words, "command": payload.argv}.get(payload.kind):
        raise InvalidRequest(
            "A payload is of the kind systemEvent (`text`), agentTurn (`message`) or command (`argv`)."
        )
    if payload.kind == "command" and not job.is_isolated:
        raise InvalidRequest("The sessionTarget of a command is isolated.")
    if job.session_target not in ("main", "isolated", "current") and not job.session_target.startswith("session:"):
        raise InvalidRequest("sessionTarget is main, isolated, current or session:<key>.")
    if job.delivery and job.delivery.mode not in ("announce", "webhook", "none"):
        raise InvalidRequest("delivery.mode is announce, webhook or none.")
    if not all(is_web_address(webhook.to) for webhook in job.webhooks):
        raise InvalidRequest("A webhook's `to` is an http:// or https:// URL in ASCII, without a password.")
    if job.trigger:
        raise InvalidRequest("Trigger scripts are not served.")


def run_of(state: TaskState) -> Run:
    began, ended = state.started_at or state.created_at, state.ended_at or state.created_at
    status: RunStatus = "ok" if state.status == "completed" else "skipped" if state.status == "cancelled" else "error"
    return Run(
        ts=ended,
        job_id=state.source_id or "",
        status=status,
        run_id=state.id,
        run_at_ms=began,
        duration_ms=max(ended - began, 0),
        completion_status="succeeded" if status == "ok" else None,
        session_key=state.child_session_key,
        summary=state.terminal_summary,
        error="cancelled" if status == "skipped" else state.error,
    )


def state_after(state: JobState, run: Run, has_alerted: bool) -> JobState:
    alert_ms = None if run.status == "ok" else state.last_failure_alert_at_ms
    return structs.replace(
        state,
        last_run_at_ms=run.run_at_ms,
        last_run_status=run.status,
        last_error=run.error,
        last_duration_ms=run.duration_ms,
        last_delivery_status=run.delivery_status,
        last_delivery_error=run.delivery_error,
        last_failure_alert_at_ms=run.ts if has_alerted else alert_ms,
        consecutive_errors={"ok": 0, "error": state.consecutive_errors + 1}.get(run.status, state.consecutive_errors),
        runs=state.runs + 1,
    )


def due_after_errors(natural: int | None, now_ms: int, errors: int, may_retry: bool, retry: CronRetry) -> int | None:
    """A failed run is tried again a few times. A job that goes on failing is slowed down to once an hour."""
    if errors > retry.max_attempts:
        pause_ms = min(60_000 * 2 ** min(errors - 1, 10), MAX_BACKOFF_MS)
        return None if natural is None else max(natural, now_ms + pause_ms)
    if not may_retry or not retry.backoff_ms:
        return natural
    again = now_ms + retry.backoff_ms[min(errors, len(retry.backoff_ms)) - 1]
    return min(natural or again, again)


def is_web_address(to: object) -> bool:
    found = re.fullmatch(_WEB_ADDRESS, str(to).strip(), re.ASCII)
    return found is not None and int(found[1] or 0) < 2**16


def _settable(spec: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in spec.items() if name not in _NOT_FOR_CALLERS}


def _without_nulls(value: Mapping[str, Any]) -> dict[str, Any]:
    """Two levels deep, which is as deep as a job goes."""
    return {
        name: {key: each for key, each in item.items() if each is not None} if isinstance(item, dict) else item
        for name, item in value.items()
        if item is not None
    }
