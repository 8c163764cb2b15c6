"""How far each chat has been read, so that what a service does not deliver after a downtime is taken from its history.

A bookmark never passes a message that has not been dealt with, so catching up can be cut off anywhere.
"""

from __future__ import annotations

import logging
import re
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from decimal import Decimal
from typing import Any, Final

import trio

from clawtrio.channels.api import Link
from clawtrio.errors import DeliveryError
from clawtrio.nursery import open_plain_nursery

log = logging.getLogger("clawtrio.channels")

MAX_BOOKMARKS: Final = 1000  # Each costs a call whenever the account falls behind.
MAX_AHEAD: Final = 200
MAX_HELD: Final = 1000
MAX_WAIT_S: Final = 60
MAX_ATTEMPTS: Final = 4
ROUND_PAUSE_S: Final = 120
SAVE_EVERY_S: Final = 60

Step = Callable[[], Awaitable[Any]]
ReadMissed = Callable[[str, str], Awaitable[tuple[str, bool]]]
"""Takes a chat's messages after an id, oldest first. Returns the id that it got to, and whether there are more."""


class Bookmarks:
    """Of the latest chats and threads in which one account has answered. Ids are numbers that grow with time."""

    def __init__(self, link: Link, service: str, read_missed: ReadMissed, call_every_s: float) -> None:
        self._link, self._service, self._kind = link, service, f"channel-bookmarks:{service}:{link.id}"
        self._read_missed, self._call_every_s = read_missed, call_every_s
        self._marks: dict[str, list[str]] = {}
        """The id up to which each chat has been read, and the later ones that were answered while it was behind."""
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

    def has_passed(self, chat: str, message_id: str) -> bool:
        """The engine forgets a message after some days, so it cannot be left to tell that one in history is old."""
        mark, *ahead = self._marks.get(chat, ["0"])
        return Decimal(message_id) <= Decimal(mark) or message_id in ahead

    @property
    def is_holding(self) -> bool:
        return any(self._held.values())

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[trio.Nursery]:
        """Around one connection. What it still holds at its end is dropped, for the service to deliver again."""
        stored = await self._link.records.all(self._kind)  # Another node may have moved them.
        self._marks = {chat: ids.split() for chat, ids in stored.items()}
        self._unsaved, self._held, self._room = set(), {}, trio.Semaphore(MAX_HELD)
        self._behind.intersection_update(stored)
        for chat in self._latest_first(stored)[MAX_BOOKMARKS:]:
            await self._forget(chat)
        async with open_plain_nursery() as self._nursery:
            self._nursery.start_soon(self._keep_saving)
            yield self._nursery

    async def note(self, chat: str, message_id: str, is_answered: bool) -> None:
        """A message has been dealt with. Only an answer adds a chat."""
        if not is_id(message_id) or self.has_passed(chat, message_id):
            return
        if chat not in self._behind and (is_answered or chat in self._marks):
            self._move(chat, message_id)
        elif is_answered:
            mark, *ahead = self._marks[chat]
            self._marks[chat] = [mark, *ahead[1 - MAX_AHEAD :], message_id]
        if is_answered:
            await self._save(chat)

    def fall_behind(self) -> None:
        """The connection does not follow on from the last, so any chat may have had messages in between."""
        self._behind = set(self._marks)

    async def catch_up(self) -> None:
        """Returns when no chat is behind. One that cannot be read now has its turn again after all the others."""
        while True:
            for chat in self._latest_first(self._behind):
                await trio.sleep_until(self._next_call_s)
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
                while (wait_s := self._next_call_s - trio.current_time()) > 0:  # A refusal may put it off further.
                    if wait_s > MAX_WAIT_S:  # Live messages may be waiting for this call.
                        raise DeliveryError(f"The next call is allowed only in {wait_s:.0f} s")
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
        with self._link.skipping_malformed():
            try:
                while chat in self._behind:
                    await self._read_batch(chat)
            except DeliveryError as error:
                log.warning("The history of %s's %s cannot be read: %s", self._service, chat, error)
                if error.permanent:
                    await self._forget(chat)
        held = self._held[chat]
        while held:
            await held[0]()
            held.popleft()
            self._room.release()
        del self._held[chat]

    async def _read_batch(self, chat: str) -> None:
        mark = self._marks[chat][0]
        reached, has_more = await self._read_missed(chat, mark)
        if has_moved := Decimal(reached) > Decimal(mark):
            self._move(chat, reached)
            await self._save(chat)
        if not (has_more and has_moved):
            self._behind.discard(chat)

    def _move(self, chat: str, mark: str) -> None:
        self._marks[chat] = [mark, *(each for each in self._marks.get(chat, ()) if Decimal(each) > Decimal(mark))]
        self._unsaved.add(chat)

    def _latest_first(self, chats: Iterable[str]) -> list[str]:
        return sorted(chats, key=lambda chat: Decimal(self._marks[chat][-1]), reverse=True)

    async def _keep_saving(self) -> None:
        """What was not answered is worth no write of its own: at worst it is read again."""
        while True:
            await trio.sleep(SAVE_EVERY_S)
            while self._unsaved:
                await self._save(self._unsaved.pop())

    async def _save(self, chat: str) -> None:
        self._unsaved.discard(chat)
        await self._link.records.put(self._kind, chat, " ".join(self._marks[chat]))

    async def _forget(self, chat: str) -> None:
        del self._marks[chat]
        self._behind.discard(chat)
        self._unsaved.discard(chat)
        await self._link.records.put(self._kind, chat, None)


def is_id(value: object) -> bool:
    return isinstance(value, str) and re.fullmatch(r"[0-9]+(\.[0-9]+)?", value) is not None


def oldest_first(messages: list[Any], id_field: str) -> list[dict[str, Any]]:
    """Without those that have no place in the order."""
    usable = (each for each in messages if isinstance(each, dict) and is_id(each.get(id_field)))
    return sorted(usable, key=lambda each: Decimal(each[id_field]))
