"""Pages of rows, the most recently updated first."""

from __future__ import annotations

import sqlite3
from collections.abc import Sequence
from typing import Final

from clawtrio import keys
from clawtrio.jsontext import well_formed
from clawtrio.storage.local.paths import StorePlace
from clawtrio.storage.local.table import parse
from clawtrio.storage.rows import RowPage, RowQuery, read_row

_MAX_INTEGER: Final = 2**62


def read_page(db: sqlite3.Connection, places: Sequence[StorePlace], default_agent: str, query: RowQuery) -> RowPage:
    search = well_formed(query.search or "").strip()
    values = {
        "since": bounded(query.updated_since or 0),
        "offset": bounded(query.offset),
        "limit": _MAX_INTEGER if query.limit is None else bounded(query.limit),
        "search": search.casefold(),
        "prefix": search.lower(),
    }
    where = of_agents(places, default_agent, query.agent_id)
    table, counted = "sessions INDEXED BY sessions_by_time", f"SELECT total(n) FROM counts WHERE {where}"
    if search.lower().startswith("agent:") and search.count(":") > 1:
        # Clients look for their own key after every turn. Such a text is the beginning of a key, which has an index.
        table = "sessions INDEXED BY sessions_by_key"
        where += " AND key COLLATE NOCASE BETWEEN :prefix AND :prefix || char(1114111)"
    elif search:
        where += " AND instr(names, :search)"
    if query.updated_since is not None:
        where += " AND updated_at >= :since"
    if search or query.updated_since is not None:
        counted = f"SELECT count(*) FROM {table} WHERE {where}"
    page = f"SELECT key, member FROM {table} WHERE {where} ORDER BY updated_at DESC LIMIT :limit OFFSET :offset"
    rows = [read_row(key, parse(member)) for key, member in db.execute(page, values)]
    is_whole = not values["offset"] and len(rows) != values["limit"]
    return RowPage(rows, len(rows) if is_whole else int(db.execute(counted, values).fetchone()[0]))


def of_agents(places: Sequence[StorePlace], default_agent: str, only: str | None = None) -> str:
    """Leaves out a row in a store that its key does not lead to. Agent ids hold nothing that SQL would need quoted."""
    tests = ["0"]
    for place in places:
        agents = [agent for agent in place.agents if not only or agent == keys.agent_id(only)]
        if default_agent in agents:
            agents.append("")  # The keys that name no agent.
        if agents:
            tests.append(f"store = {place.id} AND agent IN ({', '.join(map(repr, agents))})")
    return f"({' OR '.join(tests)})"


def bounded(number: int) -> int:
    return min(max(number, 0), _MAX_INTEGER)
