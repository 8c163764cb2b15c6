"""When a session starts over, and what its row keeps."""

from __future__ import annotations

from datetime import datetime, time, timedelta, tzinfo
from typing import Any, Final

from msgspec import Struct

from clawtrio.config.sessions import SessionSettings
from clawtrio.engine import supervision
from clawtrio.keys import chat_kind
from clawtrio.storage.rows import SessionRow, earlier_ids

MAX_EARLIER_SESSIONS: Final = 400
_OF_THE_TRANSCRIPT: Final = (
    *("sessionId", "sessionFile", "sessionStartedAt", "lastInteractionAt", "updatedAt", "systemSent"),
    *("status", "startedAt", "endedAt", "runtimeMs", "abortedLastRun", "modelProvider", "model"),
    *("inputTokens", "outputTokens", "cacheRead", "cacheWrite", "totalTokens", "contextTokens", "estimatedCostUsd"),
    *("claudeCliSessionId", "compactionCheckpoints", "goal", "skillsSnapshot", "systemPromptReport"),
    *("contextBudgetStatus", supervision.FIELD),
)
_FAMILIES: Final = (
    "memoryFlush",
    "cliSession",
    "lastHeartbeat",
    "pendingFinalDelivery",
    "restartRecovery",
    "abortCutoff",
)
_PASSING_CHOICES: Final = (
    *("queueMode", "queueDebounceMs", "queueCap", "queueDrop", "fastMode", "compactionCount"),
    *("elevatedLevel", "execHost", "execSecurity", "execAsk", "execNode"),
)


class ResetPolicy(Struct, frozen=True):
    at_hour: int | None
    idle_minutes: float | None


def reset_policy(settings: SessionSettings, key: str, channel: str, lasting: bool = False) -> ResetPolicy:
    """A `lasting` session has no default policy."""
    kind = chat_kind(key)
    by_type = settings.reset_by_type.get(kind) or (settings.reset_by_type.get("dm") if kind == "direct" else None)
    by_channel = settings.reset_by_channel.get(channel)
    layers = [layer for layer in ([by_channel] if by_channel else [by_type, settings.reset]) if layer]
    if lasting and not layers and not settings.idle_minutes:
        return ResetPolicy(None, None)
    only_old_idle = not layers and not settings.reset_by_type and settings.idle_minutes
    mode = next((layer.mode for layer in layers if layer.mode), "idle" if only_old_idle else "daily")
    at_hour = next((layer.at_hour for layer in layers if layer.at_hour is not None), 4)
    idle = next((layer.idle_minutes for layer in layers if layer.idle_minutes is not None), None)
    if idle is None and not by_channel:
        idle = settings.idle_minutes or (60 if mode == "idle" else None)
    return ResetPolicy(at_hour if mode == "daily" else None, idle)


def has_expired(row: SessionRow, policy: ResetPolicy, now_ms: int, zone: tzinfo | None = None) -> bool:
    """`zone` is the host's by default. A stored time that lies in the future counts as missing."""
    started = next((at for at in (row.session_started_at, row.updated_at) if at and at <= now_ms), now_ms)
    spoken = row.last_interaction_at if row.last_interaction_at and row.last_interaction_at <= now_ms else started
    if policy.idle_minutes and now_ms > spoken + policy.idle_minutes * 60_000:
        return True
    return policy.at_hour is not None and started < _last_boundary_ms(now_ms, policy.at_hour, zone)


def fields_after_reset(row: SessionRow, keep_choices: bool) -> dict[str, Any]:
    """`sessions.reset` keeps the queue and exec choices. `/new` and an expiry do not. Unknown fields always stay."""
    dropped = {*_OF_THE_TRANSCRIPT, *(() if keep_choices else _PASSING_CHOICES)}
    if row.model_override_source == "auto":
        dropped |= {"providerOverride", "modelOverride", "modelOverrideSource"}
    kept = {name: value for name, value in row.stored.items() if name not in dropped and not name.startswith(_FAMILIES)}
    family = [session_id for session_id in earlier_ids(row.stored) if session_id != row.session_id]
    return {
        "compactionCount": 0,
        **kept,
        "totalTokens": 0,
        "totalTokensFresh": True,
        "systemSent": False,
        "abortedLastRun": False,
        "usageFamilySessionIds": [*family, row.session_id][-MAX_EARLIER_SESSIONS:],
    }


def _last_boundary_ms(now_ms: int, at_hour: int, zone: tzinfo | None) -> float:
    """Found by the local date, since a day is not always 24 hours long."""
    today = datetime.fromtimestamp(now_ms / 1000, zone).date()
    boundaries = (datetime.combine(today - timedelta(days), time(at_hour), zone).timestamp() * 1000 for days in (0, 1))
    return next(boundary for boundary in boundaries if boundary <= now_ms)
