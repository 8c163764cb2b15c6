"""One reply, and the messages that show it in its chat.

Drafts, blocks, a second try and a restart all do the same thing: they bring those messages in line with a text.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise
from typing import Final

import msgspec
import trio
from msgspec import Struct

from clawtrio.channels.account import Account
from clawtrio.channels.api import Part
from clawtrio.channels.splitting import Limit, into_parts
from clawtrio.envelope import Route
from clawtrio.errors import DeliveryError, StorageError
from clawtrio.storage.api import Records

RECORD_KIND: Final = "channel-reply"


class Progress(Struct):
    route: Route
    sent: list[tuple[str, str]] = []
    """The id of each message, and a digest of what it shows."""
    breaks: list[tuple[int, str]] = []
    """Where a new message begins, and a digest of the text before it: the model may start over."""


class Reply:
    def __init__(self, reply_id: str, progress: Progress, account: Account, records: Records) -> None:
        self.id, self.progress, self.account = reply_id, progress, account
        self.is_stored = bool(progress.sent)
        self.is_complete = False
        """From then on a draft that still waits is dropped."""
        self._records = records
        self._lock = trio.Lock()
        self._not_before_s = 0.0
        self._formatted: dict[str, Part] = {}
        """The pieces of the last draft, of which the next one changes only the last."""

    def break_after(self, text: str) -> None:
        self.progress.breaks = [*self._breaks_in(text), (len(text), _digest(text))]

    def last_break(self, text: str) -> int:
        return max((at for at, _ in self._breaks_in(text)), default=0)

    async def show(self, text: str, *, final: bool) -> None:
        """Raises `DeliveryError`. What was sent until then is not sent again."""
        async with self._lock:
            await trio.sleep_until(self._not_before_s)
            if self.is_complete and not final:
                return
            try:
                await self._bring_in_line(text, final)
            except DeliveryError as error:
                self._not_before_s = trio.current_time() + (error.retry_after_s or 0)
                raise

    async def _bring_in_line(self, text: str, final: bool) -> None:
        channel, route, sent = self.account.channel, self.progress.route, self.progress.sent
        cuts = [0, *(at for at, _ in self._breaks_in(text)), len(text)]
        parts = await trio.to_thread.run_sync(self._parts, [text[start:end] for start, end in pairwise(cuts)])
        if final:
            self._formatted = {}
        editable = self.account.streaming == "partial"
        for at, part in enumerate(parts):
            digest = _digest(part)
            if at < len(sent) and sent[at][1] == digest:
                continue
            if at < len(sent) and editable and await self._edit(sent[at][0], part):
                sent[at] = sent[at][0], digest
                continue
            sent[at : at + 1] = [(await channel.send(route, part, _digest([self.id, at, digest])), digest)]
            if len(parts) > 1 or not final or self.is_stored:  # The outbox itself knows when a lone message is sent.
                await self._store()
        while final and editable and len(sent) > len(parts):
            await self._delete(sent[-1][0])
            sent.pop()

    def _parts(self, stretches: Iterable[str]) -> list[Part]:
        channel, known, self._formatted = self.account.channel, self._formatted, {}
        units = min(channel.limit, self.account.settings.text_chunk_limit or channel.limit)
        limit = Limit(units, channel.limit_bytes, channel.limit_spans)

        def formatted(piece: str) -> Part:
            part = self._formatted[piece] = self._formatted.get(piece) or known.get(piece) or channel.format(piece)
            return part

        return [part for stretch in stretches for part in into_parts(stretch, limit, formatted)]

    async def _edit(self, message_id: str, part: Part) -> bool:
        """False if the draft cannot be changed any more, as when somebody has deleted it."""
        try:
            await self.account.channel.edit(self.progress.route, message_id, part)
        except DeliveryError as error:
            if not error.permanent:
                raise
            await self._delete(message_id)
            return False
        return True

    async def _delete(self, message_id: str) -> None:
        try:
            await self.account.channel.delete(self.progress.route, message_id)
        except DeliveryError as error:
            if not error.permanent:
                raise

    async def _store(self) -> None:
        with suppress(StorageError):  # A full disk must not hold back the rest of a reply.
            await self._records.put(RECORD_KIND, self.id, self.progress)
            self.is_stored = True

    def _breaks_in(self, text: str) -> list[tuple[int, str]]:
        return [(at, digest) for at, digest in self.progress.breaks if _digest(text[:at]) == digest]


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:24]
