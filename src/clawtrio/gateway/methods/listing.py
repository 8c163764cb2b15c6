"""Finding sessions, and following their changes."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Annotated, Final

import trio
from msgspec import Meta

from clawtrio.engine.engine import Engine
from clawtrio.errors import ClawtrioError, InvalidRequest
from clawtrio.gateway import transcripts
from clawtrio.gateway.hub import Call, Method
from clawtrio.gateway.methods.keys import Keyed, full_key, key_by
from clawtrio.gateway.protocol import READ, Count, Json, Limit, Params, present
from clawtrio.gateway.views import RowViewer
from clawtrio.storage.rows import SessionRow

MAX_LISTED_SESSIONS: Final = 1000
MAX_FOLLOWED_SESSIONS: Final = 1000
MAX_PREVIEWS: Final = 100
MAX_REMEMBERED_PREVIEWS: Final = 500


class Describe(Keyed, frozen=True, kw_only=True):
    include_derived_titles: bool = False


class ListSessions(Params, frozen=True):
    limit: Limit = 100
    offset: Count = 0
    search: str | None = None
    agent_id: str | None = None
    active_minutes: Annotated[float, Meta(ge=0, le=1e9)] | None = None
    include_derived_titles: bool = False
    include_last_message: bool = False


class Resolve(Params, frozen=True):
    key: str | None = None
    session_id: str | None = None
    label: str | None = None
    agent_id: str | None = None


class Preview(Params, frozen=True):
    keys: Annotated[tuple[str, ...], Meta(max_length=MAX_PREVIEWS)]
    limit: Limit = 12
    max_chars: Limit = 240


async def subscribe(call: Call, params: Params) -> Json:
    if call.operator in call.gateway.operators:
        call.gateway.subscribers.add(call.operator)
    return {"subscribed": True}


async def unsubscribe(call: Call, params: Params) -> Json:
    call.gateway.subscribers.discard(call.operator)
    return {"subscribed": False}


async def follow(call: Call, params: Keyed) -> Json:
    key = params.full(call.engine)
    if call.operator in call.gateway.operators:
        keys = call.gateway.followed.setdefault(call.operator, set())
        if key not in keys and len(keys) >= MAX_FOLLOWED_SESSIONS:
            raise InvalidRequest(f"A connection may follow {MAX_FOLLOWED_SESSIONS:,} sessions. Use sessions.subscribe.")
        keys.add(key)
    return {"subscribed": True, "key": key}


async def unfollow(call: Call, params: Keyed) -> Json:
    key = params.full(call.engine)
    call.gateway.followed.get(call.operator, set()).discard(key)
    return {"subscribed": False, "key": key}


async def list_sessions(call: Call, params: ListSessions) -> Json:
    engine, now = call.engine, call.engine.clock()
    agent = engine.config.agent(params.agent_id or engine.config.default_agent)
    page = await engine.sessions.page(
        agent_id=agent.id if params.agent_id else None,
        search=params.search or None,
        updated_since=now - int(params.active_minutes * 60_000) if params.active_minutes else None,
        offset=params.offset,
        limit=min(params.limit, MAX_LISTED_SESSIONS),
    )
    viewer = RowViewer(engine)
    views = [viewer.row(row) for row in page.rows]
    wishes = (derived_title, params.include_derived_titles), (_last_message, params.include_last_message)
    if reads := [read for read, is_wanted in wishes if is_wanted]:
        rows = page.rows[:MAX_PREVIEWS]
        stamps = await trio.to_thread.run_sync(transcripts.stamps, engine.config, rows)
        for view, row, stamp in zip(views, rows, stamps, strict=False):
            for read in reads:
                view |= await _remembered(call, read, row, stamp)
    end = params.offset + len(views)
    return {
        "ts": now,
        "path": str(agent.store_path),
        "count": len(views),
        "totalCount": page.total,
        "hasMore": end < page.total,
        **present(nextOffset=end if end < page.total else None),
        "defaults": viewer.defaults(full_key(engine, None, agent.id)),
        "sessions": views,
    }


async def _remembered(
    call: Call, read: Callable[[Engine, SessionRow], Awaitable[Json]], row: SessionRow, stamp: object
) -> Json:
    """Clients list again at every change, though most transcripts are as they were."""
    if call.engine.turns.is_running(row.key):
        return await read(call.engine, row)
    previews, version = call.gateway.previews, (row.session_id, row.updated_at, _name(row), stamp)
    read_at, known = previews.pop(row.key, (version, {}))
    known = known if read_at == version else {}
    previews[row.key] = version, known
    if len(previews) > MAX_REMEMBERED_PREVIEWS:
        del previews[next(iter(previews))]
    if not known.get(read):
        known[read] = await read(call.engine, row)
    return known[read]


async def _last_message(engine: Engine, row: SessionRow) -> Json:
    items = await _last_words(engine, row.key, 4, transcripts.PREVIEW_CHARS)
    return {"lastMessagePreview": items[-1]["text"]} if items else {}


async def derived_title(engine: Engine, row: SessionRow) -> Json:
    with suppress(ClawtrioError):
        return present(derivedTitle=_name(row) or await engine.sessions.read(row, transcripts.first_words))
    return {}


def _name(row: SessionRow) -> str | None:
    return row.label or row.display_name or row.subject


async def _last_words(engine: Engine, key: str, limit: int, max_chars: int) -> list[Json]:
    try:
        rows = (await engine.sessions.history(key, limit)).rows
    except ClawtrioError:  # One unreadable file must not hide the other sessions.
        return []
    items = ({"role": row.message.get("role"), "text": transcripts.preview(row.message, max_chars)} for row in rows)
    return [item for item in items if item["text"] and item["role"] in ("user", "assistant")]


async def preview(call: Call, params: Preview) -> Json:
    previews = []
    for key in params.keys:
        items = await _last_words(call.engine, key, min(params.limit, 50), min(params.max_chars, 2000))
        status = "ok" if items else "empty" if await call.engine.sessions.get(key) else "missing"
        previews.append({"key": key, "status": status, "items": items})
    return {"ts": call.engine.clock(), "previews": previews}


async def describe(call: Call, params: Describe) -> Json:
    row = await call.engine.sessions.get(params.full(call.engine))
    title = await derived_title(call.engine, row) if row and params.include_derived_titles else {}
    return {"session": row and RowViewer(call.engine).details(row.key, row) | title}


async def resolve(call: Call, params: Resolve) -> Json:
    engine = call.engine
    if params.key:
        return {"ok": True, "key": (await engine.sessions.existing(full_key(engine, params.key, params.agent_id))).key}
    if params.session_id:
        return {"ok": True, "key": await key_by(engine, "sessionId", params.session_id)}
    if params.label:
        return {"ok": True, "key": await key_by(engine, "label", params.label)}
    raise InvalidRequest("invalid sessions.resolve params: give a key, a sessionId or a label")


METHODS: Final = (
    Method("sessions.subscribe", READ, Params, subscribe),
    Method("sessions.unsubscribe", READ, Params, unsubscribe),
    Method("sessions.messages.subscribe", READ, Keyed, follow),
    Method("sessions.messages.unsubscribe", READ, Keyed, unfollow),
    Method("sessions.list", READ, ListSessions, list_sessions),
    Method("sessions.preview", READ, Preview, preview),
    Method("sessions.describe", READ, Describe, describe),
    Method("sessions.resolve", READ, Resolve, resolve),
)
