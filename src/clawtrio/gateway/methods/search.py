"""Searching inside the conversations."""

from __future__ import annotations

from collections.abc import Collection
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Final

import trio

from clawtrio.engine.engine import Engine
from clawtrio.errors import InvalidRequest
from clawtrio.gateway.hub import Call, Method
from clawtrio.gateway.methods.sessions import derived_title
from clawtrio.gateway.protocol import READ, Json, Limit, Params
from clawtrio.gateway.transcripts import session_id_of
from clawtrio.gateway.views import RowViewer
from clawtrio.storage.rows import SessionRow

if TYPE_CHECKING:
    from clawtrio.gateway.searching import Finder
    from clawtrio.tools.memory.index import Hit

MAX_RESULTS: Final = 100
INDEXING_S: Final = 1.0
_ROWS_A_STEP: Final = 1000


class Query(Params, frozen=True):
    query: str
    limit: Limit = 20


class Found(Params, frozen=True):
    session_id: str
    message_id: str


class Search:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._one_at_a_time = engine, trio.Lock()
        self._finder: Finder | None = None
        self.methods = (
            Method("sessions.search", READ, Query, self._search),
            Method("sessions.excerpt", READ, Found, self._excerpt),
        )

    async def _survey(self) -> tuple[Finder, dict[Path, int]]:
        searching = await trio.to_thread.run_sync(import_module, "clawtrio.gateway.searching")
        self._finder = self._finder or searching.Finder(self._engine.config)
        return self._finder, await trio.to_thread.run_sync(searching.transcripts, self._engine.config)

    async def _search(self, call: Call, params: Query) -> Json | None:
        """Indexing a long past takes minutes, so each call does some of it, and says if there is more."""
        with call.while_connected():
            async with self._one_at_a_time:
                finder, files = await self._survey()
                behind = await trio.to_thread.run_sync(finder.begin, files)
                until_s = trio.current_time() + INDEXING_S
                while behind:
                    behind = await trio.to_thread.run_sync(finder.index_some, behind, files)
                    if trio.current_time() >= until_s:
                        break
                hits = await trio.to_thread.run_sync(finder.search, params.query, min(params.limit, MAX_RESULTS))
            return {**await self._results(hits), "indexing": bool(behind)}
        return None

    async def _results(self, hits: list[Hit]) -> Json:
        owners = await self._owners({session_id_of(hit.path.name) for hit in hits})
        results = [
            {"sessionKey": row.key, "sessionId": session_id, "messageId": hit.entry_id, "role": hit.role}
            | {"timestamp": hit.timestamp, "snippet": hit.excerpt, "archived": ".jsonl.reset." in hit.path.name}
            for hit in hits
            if (row := owners.get(session_id := session_id_of(hit.path.name)))
        ]
        viewer, rows = RowViewer(self._engine), {row.key: row for row in owners.values()}.values()
        sessions = [viewer.row(row) | await derived_title(self._engine, row) for row in rows]
        return {"results": results, "sessions": sessions}

    async def _excerpt(self, call: Call, params: Found) -> Json:
        async with self._one_at_a_time:
            finder, files = await self._survey()
            messages = await trio.to_thread.run_sync(finder.around, files, params.session_id, params.message_id)
        if not messages:
            raise InvalidRequest("That message is no longer there.")
        return {"messages": messages}

    async def _owners(self, session_ids: Collection[str]) -> dict[str, SessionRow]:
        """The sessions that have these ids, or had them before a reset."""
        owners: dict[str, SessionRow] = {}
        offset = 0
        while len(owners) < len(session_ids):
            page = await self._engine.sessions.page(offset=offset, limit=_ROWS_A_STEP)
            for row in page.rows:
                for name in filter(session_ids.__contains__, _transcript_ids(row)):
                    owners.setdefault(name, row)
            if (offset := offset + _ROWS_A_STEP) >= page.total:
                break
            await trio.lowlevel.checkpoint()
        return owners


def _transcript_ids(row: SessionRow) -> list[str]:
    earlier = row.stored.get("usageFamilySessionIds")
    named = [session_id_of(row.session_file.rpartition("/")[2])] if row.session_file else []
    return [row.session_id, *named, *map(str, earlier if isinstance(earlier, list) else ())]
