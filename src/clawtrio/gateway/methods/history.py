"""What has been said, and what became of each message."""

from __future__ import annotations

from itertools import islice
from typing import Final

import msgspec
from msgspec import Raw, structs

from clawtrio.engine.turns import PREVIEW_CHARS
from clawtrio.gateway.hub import Call, Method
from clawtrio.gateway.methods.keys import full_key
from clawtrio.gateway.protocol import APPROVALS, READ, Count, Json, Limit, Params, present
from clawtrio.gateway.views import MAX_SHOWN_CHARS, RowViewer, approval_view, stored_message_view

MAX_HISTORY_BYTES: Final = 6 * 2**20
MAX_LISTED_TURNS: Final = 1000


class History(Params, frozen=True):
    session_key: str
    agent_id: str | None = None
    limit: Limit = 200
    offset: Count = 0
    before: str | None = None
    max_chars: Limit = MAX_SHOWN_CHARS
    include_images: bool = False


class Latest(Params, frozen=True):
    key: str = ""
    session_key: str = ""
    agent_id: str | None = None
    limit: Limit = 200


class OfRun(Params, frozen=True):
    run_id: str


class ListTurns(Params, frozen=True):
    session_key: str | None = None
    limit: Limit = 100


async def history(call: Call, params: History) -> Json:
    engine, key = call.engine, full_key(call.engine, params.session_key, params.agent_id)
    messages, before = await _page(call, key, params)
    row, viewer = await engine.sessions.get(key), RowViewer(engine)
    pending = list(islice(engine.turns.pending(key), MAX_LISTED_TURNS))
    running = next((state for state in pending if state.reply is not None), None)
    asked = engine.approvals.pending() if APPROVALS in call.operator.scopes else []
    info = viewer.details(key, row)
    return present(
        sessionKey=key,
        sessionId=row and row.session_id,
        messages=messages,
        before=before,
        hasMore=before is not None,
        sessionInfo=info,
        defaults=viewer.defaults(key),
        thinkingLevel=info["thinkingLevel"],
        verboseLevel=info.get("verboseLevel"),
        inFlightRun=running and {"runId": running.run_id, "text": running.reply},
        pendingTurns=pending,
        approvals=[approval_view(each, engine) for each in asked if each.session_key == key],
    )


async def latest(call: Call, params: Latest) -> Json:
    key = full_key(call.engine, params.key or params.session_key, params.agent_id)
    messages, _ = await _page(call, key, History(key, limit=params.limit))
    return {"messages": messages}


async def _page(call: Call, key: str, params: History) -> tuple[Raw, str | None]:
    """Fewer messages than asked for if they are very large, so that the cursor still leads to all the others."""
    before, skip, limit = params.before, params.offset, params.limit
    while skip:
        page = await call.engine.sessions.history(key, skip, before)
        before, skip = page.before, max(skip - len(page.rows), 0)
        if before is None:
            return Raw(b"[]"), None
    while True:
        page = await call.engine.sessions.history(key, limit, before)
        views = [
            stored_message_view(row.entry_id, row.message, params.max_chars, params.include_images) for row in page.rows
        ]
        encoded = msgspec.json.encode(views)
        if len(encoded) <= MAX_HISTORY_BYTES or limit == 1:
            return Raw(encoded), page.before
        limit = max(min(limit, len(views)) // 2, 1)


async def get_turn(call: Call, params: OfRun) -> Json:
    return {"turn": await call.engine.turns.get(params.run_id)}


async def list_turns(call: Call, params: ListTurns) -> Json:
    """Replies are cut short here. `turns.get` has the whole of one."""
    turns, limit = call.engine.turns, min(params.limit, MAX_LISTED_TURNS)
    ended = [
        structs.replace(state, outcome=structs.replace(state.outcome, text=state.outcome.text[:PREVIEW_CHARS]))
        for state in await turns.ended(params.session_key, limit)
        if state.outcome
    ]
    pending = [structs.replace(state, reply=None) for state in islice(turns.pending(params.session_key), limit + 1)]
    return {
        "ts": call.engine.clock(),
        "pending": pending[:limit],
        "hasMore": len(pending) > limit,
        "ended": ended,
        "lanes": call.engine.lanes(),
    }


METHODS: Final = (
    Method("chat.history", READ, History, history),
    Method("sessions.get", READ, Latest, latest),
    Method("turns.get", READ, OfRun, get_turn),
    Method("turns.list", READ, ListTurns, list_turns),
)
