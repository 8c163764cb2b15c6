"""Keeps what is wrong with one job, task, record or watcher from stopping the others."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from typing import TypeVar

import msgspec
import trio

from clawtrio.engine.engine import Engine
from clawtrio.errors import ClawtrioError
from clawtrio.logs import contained

log = logging.getLogger("clawtrio.automation")

T = TypeVar("T")


def reason_for(error: Exception, what: str) -> str:
    """Why `what` failed, in words for a user. An error that nobody raised on purpose goes to the log."""
    if isinstance(error, ClawtrioError):
        return str(error)
    log.error("%s failed", what, exc_info=error)
    return "An internal error. The gateway's log has the details."


def tell_each(watchers: Iterable[Callable[[T], None]], news: T) -> None:
    for watcher in watchers:
        with contained("A watcher of background work"):
            watcher(news)


async def readable(engine: Engine, kind: str, shape: type[T]) -> list[T]:
    """The records of a kind. One that has another shape, as a later version's may, stays in the store."""
    found = []
    for count, (record_id, stored) in enumerate((await engine.records.all(kind)).items(), 1):
        try:
            found.append(msgspec.convert(stored, shape))
        except msgspec.ValidationError as error:
            log.error("The %s record %r cannot be read, and is left aside: %s", kind, record_id, error)
        if count % 1000 == 0:
            await trio.lowlevel.checkpoint()
    return found
