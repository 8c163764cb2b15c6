"""When a job is next due. Time zones are read from disk, so callers use a thread."""

from __future__ import annotations

import re
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from typing import Annotated, Final

from msgspec import Meta

from clawtrio.envelope import Record
from clawtrio.errors import InvalidRequest

Milliseconds = Annotated[int, Meta(ge=0, le=10**14)]

MIN_EVERY_MS: Final = 1000


class Schedule(Record, frozen=True, kw_only=True):
    kind: str
    at: str | None = None
    every_ms: Milliseconds | None = None
    anchor_ms: Milliseconds | None = None
    expr: str | None = None
    tz: str | None = None
    stagger_ms: Milliseconds = 0


def next_after(schedule: Schedule, after_ms: int, seed: int = 0) -> int | None:
    """The first time later than `after_ms`. `seed` picks the job's own delay within `staggerMs`."""
    if schedule.kind == "at" and schedule.at:
        at_ms = time_of(schedule)
        return at_ms if at_ms > after_ms else None
    if schedule.kind == "every" and (every_ms := schedule.every_ms or 0) >= MIN_EVERY_MS:
        anchor_ms = schedule.anchor_ms or 0
        return anchor_ms + max((after_ms - anchor_ms) // every_ms + 1, 0) * every_ms
    if schedule.kind == "cron" and schedule.expr:
        delay_ms = seed % schedule.stagger_ms if schedule.stagger_ms else 0
        due = _next_match(schedule.expr, time_zone(schedule.tz), after_ms - delay_ms)
        return None if due is None else due + delay_ms
    raise InvalidRequest(f"A schedule's kind is at (with `at`), every (`everyMs`, {MIN_EVERY_MS} up) or cron (`expr`).")


def time_of(schedule: Schedule) -> int:
    """Of an `at` schedule. A time without an offset is in its `tz`, else in UTC."""
    written = (schedule.at or "").strip().upper()
    if re.fullmatch("[0-9]{12,14}", written):
        return int(written)
    try:
        moment = datetime.fromisoformat(written)
        if moment.tzinfo is None:
            moment = moment.replace(tzinfo=time_zone(schedule.tz) if schedule.tz else UTC)
        return round(moment.timestamp() * 1000)
    except (ValueError, OverflowError):
        raise InvalidRequest("`at` is a time such as 2027-02-01T16:00:00+03:00.") from None


def time_zone(name: str | None) -> tzinfo:
    """The host's, without a name."""
    import zoneinfo

    name = (name or "").strip()
    if offset := re.fullmatch("([+-])([01][0-9]|2[0-3])(?::?([0-5][0-9]))?", name):
        return timezone(timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0)) * int(f"{offset[1]}1"))
    try:
        if name:
            return zoneinfo.ZoneInfo(name)
        from tzlocal import get_localzone

        return get_localzone()
    except (LookupError, ValueError, OSError):
        for known in zoneinfo.available_timezones():
            if known.lower() == name.lower():
                return zoneinfo.ZoneInfo(known)
    shown = repr(name[:60]) if name else "This machine's setting"
    raise InvalidRequest(f"{shown} is not a time zone. Give one such as Europe/Istanbul.")


def _next_match(expr: str, zone: tzinfo, after_ms: int) -> int | None:
    from clawtrio.automation.cron.expression import Expression

    try:
        due_s = Expression(expr).next_after(after_ms / 1000, zone)
    except ValueError as error:
        raise InvalidRequest(f"{expr[:80]!r} is not a cron expression: {error}.") from None
    return None if due_s is None else due_s * 1000
