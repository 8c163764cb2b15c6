"""Shared lanes: named limits on how much runs at once, first come first served."""

from __future__ import annotations

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

import trio
from msgspec import Struct


class LaneState(Struct, frozen=True):
    name: str
    width: int
    running: int
    waiting: int


class Lanes:
    """A lane without a configured width has a width of one, and exists only while it is in use."""

    def __init__(self, widths: Mapping[str, int]) -> None:
        self._configured = {name: trio.CapacityLimiter(width) for name, width in widths.items()}
        self._passing: dict[str, trio.CapacityLimiter] = {}

    def slot(self, name: str) -> Slot:
        return Slot(self, name)

    def has_room(self, name: str) -> bool:
        lane = self._configured.get(name) or self._passing.get(name)
        return lane is None or lane.available_tokens > 0

    def states(self) -> list[LaneState]:
        return [
            LaneState(name, int(lane.total_tokens), lane.borrowed_tokens, lane.statistics().tasks_waiting)
            for name, lane in (self._configured | self._passing).items()
        ]

    async def _take(self, slot: Slot) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        lane = self._configured.get(slot.lane) or self._passing.setdefault(slot.lane, trio.CapacityLimiter(1))
        try:
            lane.acquire_on_behalf_of_nowait(slot)
        except trio.WouldBlock:
            try:
                await lane.acquire_on_behalf_of(slot)
            finally:
                self._forget_if_unused(slot.lane)

    def _give_back(self, slot: Slot) -> None:
        (self._configured.get(slot.lane) or self._passing[slot.lane]).release_on_behalf_of(slot)
        self._forget_if_unused(slot.lane)

    def _forget_if_unused(self, name: str) -> None:
        if (lane := self._passing.get(name)) and not lane.borrowed_tokens:
            del self._passing[name]


class Slot:
    """One place in a lane, held for the length of an `async with` block."""

    def __init__(self, lanes: Lanes, lane: str) -> None:
        self.lane = lane
        self._lanes = lanes
        self._held = self._over = False
        self._lenders = 0
        self._retaking = trio.Lock()

    @property
    def is_lent(self) -> bool:
        return self._lenders > 0

    @property
    def is_near(self) -> bool:
        """Whether the place is held, or can be had without waiting."""
        return self._held or self._lanes.has_room(self.lane)

    async def __aenter__(self) -> None:
        await self._lanes._take(self)
        self._held = True
        if self._over:  # A wait that outlived the block, in an abandoned tool.
            self._release()

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._over = True
        self._release()

    @asynccontextmanager
    async def lent(self) -> AsyncIterator[None]:
        """Let others have the place during a wait. With several waits at once, the last to end takes it back."""
        self._lenders += 1
        self._release()
        try:
            yield
        finally:
            self._lenders -= 1
            async with self._retaking:
                if not self._lenders and not self._held:
                    await self.__aenter__()

    def _release(self) -> None:
        if self._held:
            self._held = False
            self._lanes._give_back(self)
