"""Token totals, which catch up with the transcripts when they are asked for."""

from __future__ import annotations

from functools import partial
from typing import Final

import trio

from clawtrio.storage.postgres import transcripts
from clawtrio.storage.postgres.database import Database
from clawtrio.storage.postgres.transcripts import Stored
from clawtrio.transcript.usage import UsageTotals, extend_tally, is_transcript_name, sum_tallies

_PAGE: Final = 500
_TALLIES: Final = "SELECT id, size, file, tallied, tally FROM transcripts WHERE store = $1"
_SAVE_TALLY: Final = "UPDATE transcripts SET tallied = $2, tally = $3 WHERE id = $1"


async def usage(database: Database, store: str, file: str | None = None) -> UsageTotals:
    found = await tallies(database, store, file)
    return await trio.to_thread.run_sync(sum_tallies, (tally for _, tally in found))


async def tallies(database: Database, store: str, file: str | None = None) -> list[tuple[str, bytes]]:
    """Of one transcript, or of a folder with its archives. Only bytes that no node has counted yet are read."""
    named, after = [], 0
    while found := await (
        database.ask(f"{_TALLIES} AND id > $2 ORDER BY id LIMIT {_PAGE}", store, after)
        if file is None
        else database.ask(f"{_TALLIES} AND id > $2 AND file = $3", store, after, file)
    ):
        await trio.lowlevel.checkpoint()
        for after, size, name, tallied, tally in found:
            if not is_transcript_name(name):
                continue
            if tallied < size:
                count = partial(extend_tally, offset=tallied, earlier=tally)
                tally = await transcripts.read(database.ask, Stored(after, size), count)
                await database.ask(_SAVE_TALLY, after, size, tally)
            if tally:
                named.append((name, tally))
    return named
