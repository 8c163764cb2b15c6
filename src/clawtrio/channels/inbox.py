"""Messages that wait on disk for their files, so that a download holds up only its own chat."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Final

import msgspec
import trio

from clawtrio.channels.api import Incoming
from clawtrio.errors import StorageError, Unavailable
from clawtrio.storage.api import Records

log = logging.getLogger("clawtrio.channels")

MAX_WAITING: Final = 1000
MAX_DOWNLOADS: Final = 8
MAX_ATTEMPTS: Final = 300
MAX_PAUSE_S: Final = 300  # Together, about a day.


class Inbox:
    """Of one account, on the node that has its connection. `submit` hands a message to the engine."""

    def __init__(
        self, records: Records, account: str, submit: Callable[[Incoming], Awaitable[object]], nursery: trio.Nursery
    ) -> None:
        self._records, self._kind = records, f"channel-inbox:{account}"
        self._submit, self._nursery = submit, nursery
        self._chats: dict[str, dict[int, Incoming]] = {}
        self._last_number = 0
        self._downloads = trio.CapacityLimiter(MAX_DOWNLOADS)

    async def load(self) -> None:
        stored = await self._records.all(self._kind)
        for self._last_number in sorted(map(int, stored)):
            self._queue(self._last_number, msgspec.convert(stored[str(self._last_number)], Incoming))

    def has_to_wait(self, message: Incoming) -> bool:
        return bool(message.files) or message.chat in self._chats

    async def hold(self, message: Incoming) -> None:
        """Returns once the message is on disk."""
        if sum(map(len, self._chats.values())) >= MAX_WAITING:
            raise Unavailable(f"{MAX_WAITING:,} messages are waiting for files already.")
        number = self._last_number = self._last_number + 1
        await self._records.put(self._kind, str(number), message)
        self._queue(number, message)

    def _queue(self, number: int, message: Incoming) -> None:
        if message.chat not in self._chats:
            self._nursery.start_soon(self._drain, message.chat)
        self._chats.setdefault(message.chat, {})[number] = message

    async def _drain(self, chat: str) -> None:
        waiting = self._chats[chat]
        while waiting:
            number, message = next(iter(waiting.items()))
            # One that stays on disk is offered again after a restart, and runs nothing if it has run before.
            with suppress(StorageError):
                if await self._offer(message):
                    await self._records.put(self._kind, str(number), None)
            del waiting[number]
        del self._chats[chat]

    async def _offer(self, message: Incoming) -> bool:
        """False if the engine never had room for it."""
        for attempt in range(MAX_ATTEMPTS):
            try:
                async with self._downloads:
                    await self._submit(message)
            except Unavailable:
                await trio.sleep(min(2**attempt, MAX_PAUSE_S))
                continue
            except Exception:
                log.exception("A message from %s was lost", message.sender)
            return True
        return False
