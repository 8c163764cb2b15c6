"""Transcripts as their exact bytes, in chunks. They are read through `Source`, as files are."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Final, NamedTuple, TypeVar

import trio

from clawtrio.storage.postgres.database import Rows
from clawtrio.transcript.source import Source

T = TypeVar("T")
Ask = Callable[..., Awaitable[Rows]]

READ_BYTES: Final = 2**20


class Stored(NamedTuple):
    """A transcript only grows and keeps its id, so these two say exactly what it holds."""

    id: int | None = None
    size: int = 0


async def find(ask: Ask, place: tuple[str, str]) -> Stored:
    found = await ask("SELECT id, size FROM transcripts WHERE store = $1 AND file = $2", *place)
    return Stored(*found[0]) if found else Stored()


async def read(ask: Ask, stored: Stored, reader: Callable[[Source], T]) -> T:
    """Run `reader` in a thread."""
    return await trio.to_thread.run_sync(reader, _ChunkSource(ask, stored))


class _ChunkSource:
    def __init__(self, ask: Ask, stored: Stored) -> None:
        self._ask, self._id, self.size = ask, stored.id, stored.size

    def read(self, offset: int, length: int) -> bytes:
        end = offset + length
        return b"".join(self._piece(at, min(READ_BYTES, end - at)) for at in range(offset, end, READ_BYTES))

    def _piece(self, offset: int, length: int) -> bytes:
        [(data,)] = trio.from_thread.run(self._ask, "SELECT read($1, $2, $3)", self._id, offset, length)
        return bytes(data)
