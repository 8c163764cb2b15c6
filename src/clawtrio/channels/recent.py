"""What a channel keeps about the chats and people that it last had to do with."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any, Final, TypeVar

K = TypeVar("K")
V = TypeVar("V")

MAX_LOOKUPS: Final = 2000


def keep(entries: dict[K, V], key: K, value: V, most: int) -> None:
    """Make an entry the newest, and drop the oldest if there are too many."""
    entries.pop(key, None)
    entries[key] = value
    if len(entries) > most:
        del entries[next(iter(entries))]


class Lookups:
    """What a service has said about its users or chats, so that it is not asked for each message."""

    def __init__(self, ask: Callable[[str], Awaitable[Any]]) -> None:
        self._ask = ask
        self._known: dict[str, Any] = {}

    async def get(self, key: str) -> Any:
        if key not in self._known:
            keep(self._known, key, await self._ask(key), MAX_LOOKUPS)
        return self._known[key]

    def forget(self, key: str) -> None:
        self._known.pop(key, None)
