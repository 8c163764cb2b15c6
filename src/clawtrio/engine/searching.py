"""Searching all that was said, for `engine.sessions`. It is imported on first use."""

from __future__ import annotations

from typing import Final

import trio
from msgspec import Struct, structs

from clawtrio.context.silence import visible_text
from clawtrio.engine.core import Core
from clawtrio.storage.owners import session_id_of
from clawtrio.storage.rows import SessionRow
from clawtrio.storage.search.index import Hit, SearchIndex
from clawtrio.transcript.texts import TextRow

NEIGHBOURS: Final = 3


class Found(Struct, frozen=True):
    hits: list[Hit]
    """The best first."""
    indexing: bool
    """Whether some transcripts were not searched, for lack of time to index them."""


async def search(core: Core, query: str, row: SessionRow | None, limit: int, indexing_s: float) -> Found:
    if row:
        paths = (await core.storage.transcripts_of(row)).values()
        index = SearchIndex(core.config.own_dir, dict.fromkeys(paths, row.key))
    else:
        index = SearchIndex(core.config.own_dir, await core.storage.transcripts())
        await trio.to_thread.run_sync(index.forget_others, abandon_on_cancel=True)
    until_s = trio.current_time() + indexing_s
    while (behind := await trio.to_thread.run_sync(index.catch_up)) and trio.current_time() < until_s:
        pass
    hits = await trio.to_thread.run_sync(index.search, query, limit, lambda hit: bool(_shown(hit.role, hit.excerpt)))
    return Found(hits, bool(behind))


async def around(core: Core, session_id: str, entry_id: str) -> list[TextRow]:
    files = await core.storage.transcripts()

    def read() -> list[TextRow]:
        its_files = {path: key for path, key in files.items() if session_id_of(path) == session_id}
        rows = SearchIndex(core.config.own_dir, its_files).around(entry_id, NEIGHBOURS)
        said = (row for row in rows if row.role != "toolResult" or row.entry_id == entry_id)
        return [structs.replace(row, text=text) for row in said if (text := _shown(row.role, row.text))]

    return await trio.to_thread.run_sync(read, abandon_on_cancel=True)


def _shown(role: str, text: str) -> str:
    return visible_text(text) if role == "assistant" else text
