"""A line whose order is fixed at the moment of joining, not when a task happens to be scheduled."""

from __future__ import annotations

from collections import deque

import trio


class Line:
    def __init__(self) -> None:
        self._places: deque[Place] = deque()

    def join(self) -> Place:
        """Take the last place. It must then be entered with `async with`, which waits until it is the first."""
        place = Place(self)
        self._places.append(place)
        return place


class Place:
    def __init__(self, line: Line) -> None:
        self._places = line._places
        self._reached = trio.Event()

    async def __aenter__(self) -> None:
        if self._places[0] is not self:
            try:
                await self._reached.wait()
            except BaseException:
                self._leave()
                raise

    async def __aexit__(self, *_: object) -> None:
        self._leave()

    def _leave(self) -> None:
        self._places.remove(self)
        if self._places:
            self._places[0]._reached.set()
