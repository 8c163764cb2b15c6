"""The settings of heartbeats, subagents, cron and webhooks."""

from datetime import timedelta
from typing import Annotated, Any, Literal

from msgspec import Meta

from clawtrio.config.models import ModelChoice
from clawtrio.config.schema import Minutes, Secret, Size, TimeOfDay
from clawtrio.config.section import Count, Names, OnSwitch, Positive, Seconds, Section, Switch


class ActiveHours(Section, frozen=True):
    start: TimeOfDay = 0
    end: TimeOfDay = 24 * 60
    timezone: str = "user"


class Heartbeat(Section, frozen=True):
    every: Minutes = timedelta(minutes=30)
    prompt: str | None = None
    model: str | None = None
    session: str = "main"
    isolated_session: bool = False
    target: str = "none"
    to: str | None = None
    account_id: str | None = None
    direct_policy: Literal["allow", "block"] = "allow"
    ack_max_chars: Count = 300
    timeout_seconds: Seconds = 600
    active_hours: ActiveHours | None = None


class Subagents(Section, frozen=True):
    max_concurrent: Positive = 8
    max_spawn_depth: Annotated[int, Meta(ge=1, le=5)] = 1
    max_children_per_agent: Positive = 5
    run_timeout_seconds: Annotated[float, Meta(ge=0)] = 0
    allow_agents: Names = ()
    model: str | ModelChoice | None = None
    thinking: str | None = None

    @property
    def primary(self) -> str | None:
        return self.model.primary if isinstance(self.model, ModelChoice) else self.model


class CronRetry(Section, frozen=True):
    max_attempts: Count = 3
    backoff_ms: tuple[Positive, ...] = (30_000, 60_000, 300_000)


class CronRunLog(Section, frozen=True):
    keep_lines: Positive = 200


class FailureDestination(Section, frozen=True):
    mode: Literal["announce", "webhook"] | None = None
    channel: str | None = None
    to: str | None = None
    account_id: str | None = None


class FailureAlertSettings(FailureDestination, frozen=True):
    enabled: bool = False
    after: Positive = 2
    cooldown_ms: Count = 3_600_000


class CronSettings(OnSwitch, frozen=True):
    max_concurrent_runs: Positive = 8
    store: str | None = None
    webhook_token: Secret | None = None
    retry: CronRetry = CronRetry()
    run_log: CronRunLog = CronRunLog()
    failure_alert: FailureAlertSettings = FailureAlertSettings()
    failure_destination: FailureDestination = FailureDestination()


class HookMatch(Section, frozen=True):
    path: str = ""
    source: str = ""


class HookMapping(Section, frozen=True):
    id: str = ""
    match: HookMatch = HookMatch()
    action: Literal["agent", "wake"] = "agent"
    wake_mode: Literal["now", "next-heartbeat"] = "now"
    text_template: str = ""
    message_template: str = ""
    name: str = ""
    agent_id: str | None = None
    session_key: str = ""
    deliver: bool = True
    channel: str | None = None
    to: str = ""
    model: str = ""
    thinking: str = ""
    timeout_seconds: Seconds | None = None
    transform: Any = None
    """JavaScript of OpenClaw's. It is read so that the mapping is refused, and not run without its filter."""


class Hooks(Switch, frozen=True):
    token: Secret | None = None
    path: str = "/hooks"
    max_body_bytes: Size = 262_144
    default_session_key: str | None = None
    allow_request_session_key: bool = False
    allowed_session_key_prefixes: Names = ()
    allowed_agent_ids: Names | None = None
    mappings: tuple[HookMapping, ...] = ()
    presets: Names = ()
