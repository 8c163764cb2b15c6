"""How far each chat has been read, so that what a service does not deliver after a downtime is taken from its history.

A bookmark never passes a message that has not been dealt with, so catching up can be cut off anywhere.
"""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from decimal import Decimal
from typing import Any, Final

import trio

from clawtrio.channels.api import Link
from clawtrio.errors import DeliveryError
from clawtrio.nursery import open_plain_nursery

log = logging.getLogger("clawtrio.channels")

MAX_HELD: Final = 1000
MAX_ATTEMPTS: Final = 4
ROUND_PAUSE_S: Final = 120
SAVE_EVERY_S: Final = 60

Step = Callable[[], Awaitable[Any]]
ReadMissed = Callable[[str, str], Awaitable[tuple[str, bool]]]
"""Takes a chat's messages after an id, oldest first. Returns the id that it got to, and whether there are more."""


class Bookmarks:
    """Of every chat and thread in which one account has answered. Ids are numbers that grow with time."""

    def __init__(self, link: Link, service: str, read_missed: ReadMissed, call_every_s: float) -> None:
        self._link, self._service, self._kind = link, service, f"channel-bookmarks:{service}:{link.id}"
        self._read_missed, self._call_every_s = read_missed, call_every_s
        self._marks: dict[str, str] = {}
        self._unsaved: set[str] = set()
        self._behind: set[str] = set()
        self._held: dict[str, deque[Step]] = {}
        """For each chat that is being read, the live messages that wait for it."""
        self._next_call = trio.StrictFIFOLock()
        self._next_call_s = 0.0

    def __contains__(self, chat: str) -> bool:
        return chat in self._marks

    def is_behind(self, chat: str) -> bool:
        return chat in self._behind

    @property
    def is_holding(self) -> bool:
        return any(self._held.values())

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[trio.Nursery]:
        """Around one connection. What it still holds at its end is dropped, for the service to deliver again."""
        self._marks = await self._link.records.all(self._kind)  # Another node may have moved them.
        self._unsaved, self._held, self._room = set(), {}, trio.Semaphore(MAX_HELD)
        async with open_plain_nursery() as self._nursery:
            self._nursery.start_soon(self._keep_saving)
            yield self._nursery

    async def note(self, chat: str, message_id: str, is_answered: bool) -> None:
        """A message has been dealt with. Only an answer adds a chat."""
        if chat not in self._behind and (is_answered or chat in self._marks):
            self._marks[chat] = max(message_id, self._marks.get(chat, "0"), key=Decimal)
            self._unsaved.add(chat)
            if is_answered:
                await self._save(chat)

    def fall_behind(self) -> None:
        """The connection does not follow on from the last, so any chat may have had messages in between."""
        self._behind = set(self._marks)

    async def catch_up(self) -> None:
        """Returns when no chat is behind. One that cannot be read now has its turn again after all the others."""
        while True:
            for chat in await trio.to_thread.run_sync(self._latest_first, list(self._behind)):
                if chat in self._behind and chat not in self._held:
                    self._held[chat] = deque()
                    await self._read(chat)
            if not self._behind:
                return
            await trio.sleep(ROUND_PAUSE_S)

    async def in_order(self, chat: str, take: Step) -> None:
        """Take a live message now, or else read its chat out of turn and take it after what was missed there."""
        if chat not in self._behind and chat not in self._held:
            await take()
            return
        await self._room.acquire()
        if chat not in self._held:
            self._held[chat] = deque()
            self._nursery.start_soon(self._read, chat)
        self._held[chat].append(take)

    async def paced(self, call: Step) -> Any:
        """Make a call for history, at a rate that all chats share."""
        attempts = 0
        while True:
            async with self._next_call:
                while trio.current_time() < self._next_call_s:  # noqa: ASYNC110 (a refusal may have put it off)
                    await trio.sleep_until(self._next_call_s)
                self._next_call_s = trio.current_time() + self._call_every_s
            try:
                return await call()
            except DeliveryError as error:
                if error.retry_after_s:
                    self._next_call_s = max(self._next_call_s, trio.current_time() + error.retry_after_s)
                if error.permanent or (attempts := attempts + 1) == MAX_ATTEMPTS:
                    raise
            await trio.sleep(2**attempts)

    async def _read(self, chat: str) -> None:
        """Live messages go on even if history fails. The chat is then still behind, so only their order suffers."""
        try:
            with self._link.skipping_malformed():
                has_more = chat in self._behind
                while has_more:
                    reached, has_more = await self._read_missed(chat, self._marks[chat])
                    if reached != self._marks[chat]:
                        self._marks[chat] = reached
                        await self._save(chat)
                self._behind.discard(chat)
        except DeliveryError as error:
            log.warning("The history of %s's %s cannot be read: %s", self._service, chat, error)
            if error.permanent:
                self._behind.discard(chat)
        held = self._held[chat]
        while held:
            await held[0]()
            held.popleft()
            self._room.release()
        del self._held[chat]

    def _latest_first(self, chats: list[str]) -> list[str]:
        return sorted(chats, key=lambda chat: -float(self._marks[chat]))

    async def _keep_saving(self) -> None:
        """What was not answered is worth no write of its own: at worst it is read again."""
        while True:
            await trio.sleep(SAVE_EVERY_S)
            for chat in list(self._unsaved):
                await self._save(chat)

    async def _save(self, chat: str) -> None:
        self._unsaved.discard(chat)
        await self._link.records.put(self._kind, chat, self._marks[chat])
