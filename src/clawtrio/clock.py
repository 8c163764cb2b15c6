"""Wall time. Durations come from Trio's clock, and dates from one `Clock` that the engine is given."""

from __future__ import annotations

import time
from collections.abc import Callable
from datetime import UTC, datetime

Clock = Callable[[], int]
"""Returns the milliseconds since the epoch."""


def system_clock() -> int:
    return time.time_ns() // 1_000_000


def iso_time(epoch_ms: int) -> str:
    """The form that JavaScript writes: `2026-07-01T04:00:00.000Z`."""
    return datetime.fromtimestamp(epoch_ms / 1000, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
