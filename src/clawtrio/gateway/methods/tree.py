"""A session's tree: showing it, branching, forking and adding entries."""

from __future__ import annotations

import uuid
from itertools import chain
from typing import Annotated, Any, Final, Literal

from msgspec import Meta

from clawtrio.errors import InvalidRequest
from clawtrio.gateway import transcripts
from clawtrio.gateway.hub import Call, Method
from clawtrio.gateway.methods.keys import Keyed, full_key
from clawtrio.gateway.methods.sessions import changed_view
from clawtrio.gateway.protocol import ADMIN, READ, Json, Limit
from clawtrio.keys import agent_of

MAX_TREE_ENTRIES: Final = 5000
MAX_DATA_DEPTH: Final = 64


class Branch(Keyed, frozen=True, kw_only=True):
    entry_id: str
    summary: str | None = None


class Fork(Keyed, frozen=True, kw_only=True):
    new_key: str | None = None
    entry_id: str | None = None


class ShowTree(Keyed, frozen=True, kw_only=True):
    limit: Limit = 500


class Append(Keyed, frozen=True, kw_only=True):
    type: Literal["custom", "custom_message"]
    custom_type: Annotated[str, Meta(min_length=1, max_length=256)]
    data: Any = None
    content: str | None = None
    display: bool = True
    details: Any = None


async def branch(call: Call, params: Branch) -> Json:
    key = params.full(call.engine)
    await call.engine.sessions.branch(key, params.entry_id, summary=params.summary)
    return {"ok": True, "key": key}


async def fork(call: Call, params: Fork) -> Json:
    engine, key = call.engine, params.full(call.engine)
    agent_id = agent_of(key, engine.config.default_agent)
    new_key = full_key(engine, params.new_key or f"fork:{uuid.uuid4().hex[:8]}", agent_id)
    return changed_view(engine, await engine.sessions.fork(key, new_key, params.entry_id))


async def tree(call: Call, params: ShowTree) -> Json:
    row = await call.engine.sessions.existing(params.full(call.engine))
    limit = min(params.limit, MAX_TREE_ENTRIES)
    view = await call.engine.sessions.read(row, lambda source: transcripts.branch_tree(source, limit))
    return {"key": row.key, **view}


async def append(call: Call, params: Append) -> Json:
    sessions, key = call.engine.sessions, params.full(call.engine)
    if _is_too_deep([params.data, params.details]):
        raise InvalidRequest(f"invalid sessions.append params: data may be nested {MAX_DATA_DEPTH} levels deep at most")
    if params.type == "custom":
        entry_id = await sessions.add_custom(key, params.custom_type, params.data)
    elif params.content:
        entry_id = await sessions.add_custom_message(
            key, params.custom_type, params.content, display=params.display, details=params.details
        )
    else:
        raise InvalidRequest("invalid sessions.append params: a custom_message needs content")
    return {"ok": True, "key": key, "entryId": entry_id}


def _is_too_deep(values: list[Any]) -> bool:
    """What is stored must stay readable inside a page of history, by every client's parser."""
    for _ in range(MAX_DATA_DEPTH + 1):
        nested = [
            value.values() if isinstance(value, dict) else value for value in values if isinstance(value, dict | list)
        ]
        if not nested:
            return False
        values = list(chain.from_iterable(nested))
    return True


METHODS: Final = (
    Method("sessions.tree", READ, ShowTree, tree),
    Method("sessions.branch", ADMIN, Branch, branch),
    Method("sessions.fork", ADMIN, Fork, fork),
    Method("sessions.append", ADMIN, Append, append),
)
