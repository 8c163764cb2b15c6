"""Searching inside the conversations."""

from __future__ import annotations

from typing import Final

from clawtrio.errors import InvalidRequest
from clawtrio.gateway.hub import Call, Method
from clawtrio.gateway.methods.listing import derived_title
from clawtrio.gateway.protocol import READ, Json, Limit, Params
from clawtrio.gateway.views import MAX_SHOWN_CHARS, RowViewer, stored_message_view

MAX_RESULTS: Final = 100
INDEXING_S: Final = 1.0


class Query(Params, frozen=True):
    query: str
    limit: Limit = 20


class Found(Params, frozen=True):
    session_id: str
    message_id: str


async def search(call: Call, params: Query) -> Json | None:
    """Indexing a long past takes minutes, so each call does some of it, and says if there is more."""
    engine, viewer = call.engine, RowViewer(call.engine)
    with call.while_connected():
        found = await engine.sessions.search(params.query, limit=min(params.limit, MAX_RESULTS), indexing_s=INDEXING_S)
        rows = {hit.key: row for hit in found.hits if (row := await engine.sessions.get(hit.key))}
        results = [
            {"sessionKey": hit.key, "sessionId": hit.session_id, "messageId": hit.entry_id, "role": hit.role}
            | {"timestamp": hit.timestamp, "snippet": hit.excerpt, "archived": hit.archived}
            for hit in found.hits
            if hit.key in rows
        ]
        sessions = [viewer.row(row) | await derived_title(engine, row) for row in rows.values()]
        return {"results": results, "sessions": sessions, "indexing": found.indexing}
    return None


async def excerpt(call: Call, params: Found) -> Json:
    if not (rows := await call.engine.sessions.around(params.session_id, params.message_id)):
        raise InvalidRequest("That message is no longer there.")
    messages = ((row.entry_id, {"role": row.role, "content": row.text, "timestamp": row.timestamp}) for row in rows)
    return {"messages": [stored_message_view(*each, MAX_SHOWN_CHARS, False) for each in messages]}


METHODS: Final = (Method("sessions.search", READ, Query, search), Method("sessions.excerpt", READ, Found, excerpt))
