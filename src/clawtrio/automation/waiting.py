"""Waiting for a time of the wall clock, and for a disk that refuses writes."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable
from typing import Final, TypeVar

import trio

from clawtrio.clock import Clock
from clawtrio.errors import Unavailable

log = logging.getLogger("clawtrio.automation")

T = TypeVar("T")

LOOK_AT_CLOCK_S: Final = 30
RETRY_S: Final = 10
MAX_TRIES: Final = 8640  # A day.


async def sleep_until(clock: Clock, due_ms: float) -> None:
    """Trio's clock stands still in a suspend and ignores a step of the wall clock, so a long sleep is cut up."""
    while (left_ms := due_ms - clock()) > 0:  # noqa: ASYNC110
        await trio.sleep(min(left_ms, LOOK_AT_CLOCK_S * 1000) / 1000)


async def patiently(step: Callable[[], Awaitable[T]]) -> T:
    """Try a step until the engine and its disk take it. It must be safe to repeat."""
    for attempt in range(MAX_TRIES):
        try:
            return await step()
        except Unavailable as error:
            if not attempt:
                log.warning("Background work is held up, and will be tried again: %s", error)
            await trio.sleep(RETRY_S)
    return await step()
