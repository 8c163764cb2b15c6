"""The settings of sessions, their queues and their watchdog."""

from datetime import timedelta
from typing import Annotated, Final, Literal

from msgspec import Meta

from clawtrio.config.channels import DmScope, GroupChat
from clawtrio.config.schema import Days
from clawtrio.config.section import Count, Names, Positive, Section
from clawtrio.envelope import DropPolicy, QueueMode

DEFAULT_CAP: Final = 20


class Reset(Section, frozen=True):
    """What is None comes from the next more general rule, and in the end is a daily reset at 04:00."""

    mode: Literal["daily", "idle"] | None = None
    at_hour: Annotated[int, Meta(ge=0, le=23)] | None = None
    idle_minutes: Annotated[float, Meta(ge=0)] | None = None


class Maintenance(Section, frozen=True):
    mode: Literal["enforce", "warn"] = "enforce"
    prune_after: Days = timedelta(days=30)
    max_entries: Positive = 500


class SendMatch(Section, frozen=True):
    channel: str | None = None
    chat_type: str | None = None
    key_prefix: str | None = None
    raw_key_prefix: str | None = None


class SendRule(Section, frozen=True):
    action: Literal["allow", "deny"]
    match: SendMatch = SendMatch()


class SendPolicy(Section, frozen=True):
    default: Literal["allow", "deny"] = "allow"
    rules: tuple[SendRule, ...] = ()


class SessionSettings(Section, frozen=True):
    scope: Literal["per-sender", "global"] = "per-sender"
    dm_scope: DmScope | None = None
    identity_links: dict[str, Names] = {}
    store: str | None = None
    idle_minutes: Annotated[float, Meta(ge=0)] | None = None
    reset: Reset | None = None
    reset_by_type: dict[str, Reset] = {}
    reset_by_channel: dict[str, Reset] = {}
    reset_triggers: Names = ("/new", "/reset")
    maintenance: Maintenance | None = None
    send_policy: SendPolicy = SendPolicy()


class QueueSettings(Section, frozen=True):
    mode: QueueMode = "steer"
    debounce_ms: Count = 500
    cap: int = DEFAULT_CAP
    """A value below 1 is ignored."""
    drop: DropPolicy = "summarize"
    by_channel: dict[str, QueueMode] = {}
    debounce_ms_by_channel: dict[str, Count] = {}


class Messages(Section, frozen=True):
    queue: QueueSettings = QueueSettings()
    group_chat: GroupChat = GroupChat()


class Commands(Section, frozen=True):
    owner_allow_from: Names = ()
    allow_from: dict[str, Names] | None = None


class Diagnostics(Section, frozen=True):
    enabled: bool = True
    stuck_session_warn_ms: int = 120_000
    stuck_session_abort_ms: int | None = None
