"""A cache with a bound on its size."""

from __future__ import annotations

from collections import OrderedDict
from typing import Generic, TypeVar

T = TypeVar("T")


class SizedCache(Generic[T]):
    """Forgets the least recently used values once their sizes add up to more than the budget."""

    def __init__(self, budget_bytes: int) -> None:
        self._budget = budget_bytes
        self._used = 0
        self._items: OrderedDict[str, tuple[T, int]] = OrderedDict()

    def __contains__(self, name: str) -> bool:
        return name in self._items

    def get(self, name: str) -> T | None:
        if name not in self._items:
            return None
        self._items.move_to_end(name)
        return self._items[name][0]

    def put(self, name: str, value: T, size_bytes: int) -> None:
        self.take(name)
        if size_bytes > self._budget:
            return
        self._items[name] = (value, size_bytes)
        self._used += size_bytes
        while self._used > self._budget:
            self.take(next(iter(self._items)))

    def take(self, name: str) -> T | None:
        value, size_bytes = self._items.pop(name, (None, 0))
        self._used -= size_bytes
        return value

    def clear(self) -> None:
        self._items.clear()
        self._used = 0
