"""What a check reports."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

from msgspec import Struct


class Finding(Struct, frozen=True):
    level: Literal["error", "warning", "note"]
    kind: str
    message: str
    fix: Callable[[], str] | None = None
    """Returns what it did. It runs while the state directory is locked."""
