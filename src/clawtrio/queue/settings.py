"""The queue settings in force for a message."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Final, TypeVar

from msgspec import Struct

from clawtrio.config.sessions import DEFAULT_CAP, QueueSettings
from clawtrio.envelope import DropPolicy, QueueMode, QueueOptions
from clawtrio.storage.rows import RowChanges, SessionRow

T = TypeVar("T")

MODES: Final[Mapping[str, QueueMode]] = {
    **dict.fromkeys(("steer", "steering", "queue", "queued"), "steer"),
    **dict.fromkeys(("followup", "followups", "follow-ups"), "followup"),
    **dict.fromkeys(("steer-backlog", "steer+backlog", "steer_backlog"), "followup"),
    **dict.fromkeys(("collect", "coalesce"), "collect"),
    **dict.fromkeys(("interrupt", "interrupts", "abort"), "interrupt"),
}
DROPS: Final[Mapping[str, DropPolicy]] = {
    **dict.fromkeys(("summarize", "summary"), "summarize"),
    **dict.fromkeys(("old", "oldest"), "old"),
    **dict.fromkeys(("new", "newest"), "new"),
}


class QueueRules(Struct, frozen=True):
    mode: QueueMode
    debounce_ms: int
    cap: int
    drop: DropPolicy

    def __str__(self) -> str:
        return f"{self.mode}, debounce {self.debounce_ms}ms, cap {self.cap}, drop {self.drop}"


def queue_rules(
    inline: QueueOptions,
    row: SessionRow | None,
    config: QueueSettings,
    channel: str,
    channel_debounce_ms: int | None = None,
) -> QueueRules:
    """The message's own choice, then the session's, then the config for its channel, then for all."""
    stored = _stored_options(row)
    debounces = inline.debounce_ms, stored.debounce_ms, config.debounce_ms_by_channel.get(channel), channel_debounce_ms
    return QueueRules(
        mode=inline.mode or stored.mode or config.by_channel.get(channel, config.mode),
        debounce_ms=next((ms for ms in debounces if ms is not None and ms >= 0), config.debounce_ms),
        cap=next((cap for cap in (inline.cap, stored.cap, config.cap) if cap is not None and cap >= 1), DEFAULT_CAP),
        drop=inline.drop or stored.drop or config.drop,
    )


def as_row_fields(options: QueueOptions) -> RowChanges:
    return {
        "queueMode": options.mode,
        "queueDebounceMs": options.debounce_ms,
        "queueCap": options.cap,
        "queueDrop": options.drop,
    }


def _stored_options(row: SessionRow | None) -> QueueOptions:
    if row is None:
        return QueueOptions()
    return QueueOptions(
        mode=_named(MODES, row.queue_mode),
        debounce_ms=row.queue_debounce_ms,
        cap=row.queue_cap,
        drop=_named(DROPS, row.queue_drop),
    )


def _named(choices: Mapping[str, T], name: str | None) -> T | None:
    return choices.get(name.strip().lower()) if name else None
