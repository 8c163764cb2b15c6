"""The table of session rows."""

from __future__ import annotations

from typing import Any, Final, NamedTuple

import msgspec

from clawtrio import keys
from clawtrio.config.resolved import Agent, Config
from clawtrio.jsontext import well_formed
from clawtrio.storage.local.listing import bounded
from clawtrio.storage.local.paths import store_places, transcript_name
from clawtrio.storage.local.table import agent_for, parse, render, require_session_id, searched_text
from clawtrio.storage.local.turns import encode
from clawtrio.storage.postgres.database import Database, Value
from clawtrio.storage.postgres.leases import Lease
from clawtrio.storage.rows import RowPage, RowQuery, SessionRow, read_row

NO_ROW: Final = (None,) * 7
_OF_AGENTS: Final = "FROM sessions WHERE updated_at >= $1 AND agent = ANY (string_to_array($2, ' '))"
_MATCHING: Final = f"{_OF_AGENTS} AND position($3 IN names) > 0 "
_WITH_PREFIX: Final = "AND substr(names, 1, 200) BETWEEN substr($3, 1, 200) AND $3 || '\\xff'::bytea"


class Place(NamedTuple):
    store: str
    file: str

    def __str__(self) -> str:
        return f"{self.store}/{self.file}"


class Folders:
    """Gives a row's transcript the name that it would have in a state directory. Making one blocks."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.stores = {agent: place.agents[0] for place in store_places(config) for agent in place.agents}
        self._last_stamp = 0

    def agent(self, key: str) -> Agent:
        return agent_for(self.config, key)

    def place(self, row: SessionRow) -> Place:
        agent = self.config.agent(keys.agent_of(row.key, self.config.default_agent))
        return Place(self.stores[agent.id], transcript_name(agent.sessions_dir, row.stored))

    def columns(self, row: SessionRow) -> tuple[Value, ...]:
        """What `put_row` takes after the key."""
        names = searched_text(row.key, row.stored).encode()
        agent = keys.agent_of(row.key, self.config.default_agent)
        return agent, *self.place(row), bounded(row.updated_at), bool(row.archived_at), names, encode(row.stored)

    def stamped(self, lease: Lease, stored: dict[str, Any], now: int) -> tuple[SessionRow, tuple[Value, ...]]:
        """The next version of a row, exactly as a later read will give it, and its columns."""
        require_session_id(stored)
        self._last_stamp = max(now, self._last_stamp + 1)
        updated_at = max(self._last_stamp, lease.row.updated_at + 1 if lease.row else 0)
        row = read_row(lease.name, parse(render(lease.name, stored | {"updatedAt": updated_at})))
        return row, self.columns(row)


async def find_row(database: Database, key: str) -> SessionRow | None:
    found = await database.ask("SELECT body FROM sessions WHERE key = $1", key)
    return read_row(key, msgspec.json.decode(found[0][0])) if found else None


async def read_page(database: Database, config: Config, query: RowQuery) -> RowPage:
    search = well_formed(query.search or "").strip().casefold()
    agents = [agent for agent in config.agent_ids if not query.agent_id or agent == keys.agent_id(query.agent_id)]
    # Clients look for their own key after every turn. Such a text is the beginning of `names`, which has an index.
    matching = _MATCHING + (_WITH_PREFIX if search.startswith("agent:") and search.count(":") > 1 else "")
    values: tuple[Value, ...] = (bounded(query.updated_since or 0), " ".join(agents), search.encode())
    offset, limit = bounded(query.offset), None if query.limit is None else bounded(query.limit)
    page = f"SELECT key, body {matching} ORDER BY updated_at DESC LIMIT $4 OFFSET $5"
    rows = [read_row(key, msgspec.json.decode(body)) for key, body in await database.ask(page, *values, limit, offset)]
    if not offset and len(rows) != limit:
        return RowPage(rows, len(rows))
    counted, values = (matching, values) if search else (_OF_AGENTS, values[:2])
    [(total,)] = await database.ask(f"SELECT count(*) {counted}", *values)
    return RowPage(rows, total)
