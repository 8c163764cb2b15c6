"""`engine.sessions`: reading and managing sessions."""

from __future__ import annotations

import math
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final, TypeVar

import msgspec
import trio

from clawtrio.clock import iso_time
from clawtrio.context.summary import branch_prompt
from clawtrio.engine.choices import models_for, row_changes, thinking_for
from clawtrio.engine.core import Core
from clawtrio.engine.history import read_visible
from clawtrio.engine.housekeeping import Compacted
from clawtrio.engine.session import BusySessions, Session
from clawtrio.engine.summaries import summarise
from clawtrio.engine.supervision import inherited
from clawtrio.errors import InvalidRequest, ModelError
from clawtrio.events import MessageAdded, SessionChanged
from clawtrio.messages import AssistantMessage, Text, Usage
from clawtrio.providers.api import Model
from clawtrio.storage.api import Claim
from clawtrio.storage.rows import RowChanges, RowPage, RowQuery, SessionRow
from clawtrio.transcript.entries import BranchSummaryEntry, CustomEntry, CustomMessageEntry, MessageEntry
from clawtrio.transcript.file import new_entry_id
from clawtrio.transcript.history import HistoryPage
from clawtrio.transcript.source import Source

if TYPE_CHECKING:
    from clawtrio.engine.searching import Found
    from clawtrio.transcript.texts import TextRow
    from clawtrio.transcript.usage import UsageTotals

T = TypeVar("T")

MAX_HISTORY_ROWS: Final = 1000


class Sessions:
    """A key may be short: `support` is `agent:main:support`."""

    def __init__(self, core: Core, busy: BusySessions) -> None:
        self._core, self._busy = core, busy
        self._searching = trio.Lock()

    def key(self, written: str) -> str:
        """The full, stored form of a key."""
        return self._core.key(written)

    async def get(self, key: str) -> SessionRow | None:
        return await self._core.storage.row(self.key(key))

    async def existing(self, key: str) -> SessionRow:
        """Raises `InvalidRequest` where `get` gives None."""
        if row := await self.get(key):
            return row
        raise InvalidRequest(f"There is no session {self.key(key)}.")

    async def page(
        self,
        *,
        agent_id: str | None = None,
        search: str | None = None,
        updated_since: int | None = None,
        offset: int = 0,
        limit: int | None = None,
    ) -> RowPage:
        """The most recently updated first."""
        return await self._core.storage.rows(RowQuery(agent_id, search, updated_since, offset, limit))

    async def history(self, key: str, limit: int = 200, before: str | None = None) -> HistoryPage:
        """The latest messages as people see them. Pass a page's `before` to get the one before it."""
        row = await self.get(key)
        if row is None:
            return HistoryPage([], None)
        session = self._busy.by_key.get(row.key)
        live = session.run.conversation if session and session.run and before is None else None
        unsaved = tuple(live.claim.unsaved) if live else ()  # Taken first: what is saved meanwhile is then on disk.
        read = partial(self._core.storage.history, row)
        return await read_visible(read, min(max(limit, 1), MAX_HISTORY_ROWS), before, unsaved)

    async def search(
        self, query: str, *, key: str | None = None, limit: int = 20, indexing_s: float = math.inf
    ) -> Found:
        """Find messages by keywords, in all sessions or in one, and in what their resets have archived.

        What is new is indexed first. After `indexing_s` the rest is left for the next call, and the result says so.
        """
        from clawtrio.engine.searching import search

        row = None if key is None else await self.existing(key)
        async with self._searching:
            return await search(self._core, query, row, limit, indexing_s)

    async def around(self, session_id: str, entry_id: str) -> list[TextRow]:
        """A hit among up to three messages on each side, without what tools printed. Empty if it is gone."""
        from clawtrio.engine.searching import around

        async with self._searching:
            return await around(self._core, session_id, entry_id)

    async def read(self, row: SessionRow, reader: Callable[[Source], T]) -> T:
        """Run `reader` in a thread, on the bytes of a session's transcript."""
        return await self._core.storage.read(row, reader)

    async def usage_by_agent(self) -> dict[str, UsageTotals]:
        """Of all transcripts and archives. Agents that share a folder are counted once, under the first of them."""
        return await self._core.storage.usage_by_agent()

    def model(self, key: str, row: SessionRow | None) -> Model | None:
        """The model that the session's next turn would ask, if any is configured."""
        try:
            return models_for(self._core, self._core.agent(key), row)[0]
        except (ModelError, InvalidRequest):
            return None

    def thinking(self, key: str, row: SessionRow | None) -> str:
        return thinking_for(self._core.agent(key), row)

    async def patch(self, key: str, choices: Mapping[str, Any]) -> SessionRow:
        """Check and store choices such as `model`, `thinkingLevel` or `label`. None clears one."""
        return await self.annotate(key, row_changes(self._core, self.key(key), choices))

    async def annotate(self, key: str, fields: RowChanges) -> SessionRow:
        """Store fields in the session's row as they are, creating the session if need be."""
        if owned := fields.keys() & {"sessionId", "sessionFile"}:
            raise InvalidRequest(f"{owned.pop()} is changed by a reset, not by a patch.")
        row = await self._core.storage.patch(self.key(key), fields)
        self._core.ledger.publish(SessionChanged(row.key, "", "patch"))
        return row

    async def reset(self, key: str) -> SessionRow:
        """Stop the session's turns and begin a new transcript. The old one is archived."""
        async with self._in_line(key) as session:
            await session.reset(keep_choices=True)
        return await self.existing(key)

    async def delete(self, key: str) -> list[Path] | None:
        """Stop the session's turns and remove its row. Returns the archived transcripts, or None without a row."""
        async with self._in_line(key) as session:
            return await session.delete() if session.has_turns or await self.get(key) else None

    async def compact(self, key: str, focus: str | None = None) -> Compacted | None:
        """Summarise the older messages while turns go on. None if there was nothing to summarise."""
        with self._busy.wake(self.key(key)).in_use() as session:
            return await session.compact(focus)

    async def branch(self, key: str, entry_id: str, *, summary: str | None = None) -> None:
        """Carry on from an earlier entry, once the running turn has ended. The entries after it stay in the file.

        The model is told what happened on the branch that is left: by `summary`, or else by a summary made now.
        An empty `summary` tells it nothing.
        """
        core, key = self._core, (await self.existing(key)).key
        with self._busy.wake(key).in_use() as session:
            async with core.storage.claim(key) as claim:
                target = await claim.branch_at(entry_id)
                kept = {item.entry_id for item in target.items}
                left = [item.message for item in claim.branch.items if item.entry_id not in kept]
                if summary is None and left:
                    agent = core.agent(key)
                    models, profile = models_for(core, agent, claim.row), claim.row.auth_profile_override
                    summary = await summarise(core, agent, models, left, branch_prompt, profile=profile)
                session.housekeeping.cancel()
                left_at = claim.branch.cursor or "root"
                claim.move_to(target)
                claim.append(BranchSummaryEntry(*self._place(claim), left_at, summary or ""))
                await claim.commit({"totalTokensFresh": False})
        core.ledger.publish(SessionChanged(key, "", "branch"))

    async def fork(self, key: str, new_key: str, entry_id: str | None = None) -> SessionRow:
        """Begin a new session with another's context, as it is now or as it was at one of its entries."""
        parent, new_key = await self.existing(key), self.key(new_key)
        if await self.get(new_key):
            raise InvalidRequest(f"The session {new_key} exists already.")
        lineage = {"parentSessionKey": parent.key, "forkedFromParent": True, **inherited(parent)}
        async with self._core.storage.claim(new_key, lineage) as claim:
            try:
                await claim.adopt(parent, entry_id)
            except InvalidRequest:
                if claim.branch.cursor is None:  # Otherwise the key has been put to use meanwhile.
                    await claim.delete()
                raise
            await claim.commit({**lineage, **inherited(await self.get(key))})  # A guest may have written meanwhile.
        self._core.ledger.publish(SessionChanged(new_key, "", "create"))
        return await self.existing(new_key)

    async def add_custom(self, key: str, custom_type: str, data: Any = None) -> str:
        """Store data in the transcript that the model is not shown. Returns the entry's id."""
        async with self._appending(key) as claim:
            entry = CustomEntry(*self._place(claim), custom_type, _as_json(data))
            claim.append(entry)
        return entry.id

    async def add_custom_message(
        self, key: str, custom_type: str, text: str, *, display: bool = True, details: Any = None
    ) -> str:
        """Add text to the model's context without starting a turn. Returns the entry's id."""
        async with self._appending(key) as claim:
            entry = CustomMessageEntry(*self._place(claim), custom_type, text, display, _as_json(details))
            claim.append(entry)
        return entry.id

    async def inject(self, key: str, text: str) -> str:
        """Add an assistant's message that shows in the history, but that no model wrote or will see."""
        message = AssistantMessage(
            content=(Text(text),),
            api="openclaw-transcript",
            provider="openclaw",
            model="gateway-injected",
            usage=Usage(),
            stop_reason="stop",
            timestamp=self._core.clock(),
        )
        async with self._appending(key) as claim:
            entry = MessageEntry(*self._place(claim), message)
            claim.append(entry)
        self._core.ledger.publish(MessageAdded(self.key(key), "", entry.id, message))
        return entry.id

    @asynccontextmanager
    async def _in_line(self, key: str) -> AsyncIterator[Session]:
        with self._busy.wake(self.key(key)).in_use() as session:
            async with session.line.join():
                yield session

    @asynccontextmanager
    async def _appending(self, key: str) -> AsyncIterator[Claim]:
        with self._busy.wake(self.key(key)).in_use() as session:
            async with session.transcript() as claim:
                yield claim
                await claim.commit()

    def _place(self, claim: Claim) -> tuple[str, str | None, str]:
        return new_entry_id(), claim.branch.cursor, iso_time(self._core.clock())


def _as_json(value: Any) -> Any:
    """Refused here, a value cannot fail the commit of a run that shares the claim."""
    try:
        return msgspec.json.decode(msgspec.json.encode(value))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"The data cannot be stored as JSON: {error}") from None
