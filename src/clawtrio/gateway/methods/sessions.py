"""Listing, changing and branching sessions."""

from __future__ import annotations

import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import chain
from typing import Annotated, Any, Final, Literal

from msgspec import Meta

from clawtrio.engine.choices import LEVELS
from clawtrio.engine.engine import Engine
from clawtrio.errors import ClawtrioError, InvalidRequest
from clawtrio.gateway import transcripts
from clawtrio.gateway.hub import Call, Method
from clawtrio.gateway.methods.chat import Message, send_to
from clawtrio.gateway.methods.keys import full_key, key_by
from clawtrio.gateway.protocol import ADMIN, READ, WRITE, Count, Json, Limit, Params, present
from clawtrio.gateway.views import RowViewer
from clawtrio.keys import agent_of
from clawtrio.storage.rows import SessionRow

MAX_LISTED_SESSIONS: Final = 1000
MAX_FOLLOWED_SESSIONS: Final = 1000
MAX_PREVIEWS: Final = 100
MAX_REMEMBERED_PREVIEWS: Final = 500
MAX_TREE_ENTRIES: Final = 5000
MAX_DATA_DEPTH: Final = 64
_WRITERS_CHOICES: Final = frozenset(("label", "category", "pinned", "archived", "unread"))
_CHOICES: Final = _WRITERS_CHOICES | {*LEVELS, "model", "fastMode", "displayName", "authProfileOverride"}


class Keyed(Params, frozen=True, kw_only=True):
    key: str
    agent_id: str | None = None

    def full(self, engine: Engine) -> str:
        return full_key(engine, self.key, self.agent_id)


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


class Create(Message, frozen=True, kw_only=True):
    key: str | None = None
    label: str | None = None
    model: str | None = None
    parent_session_key: str | None = None


class Resolve(Params, frozen=True):
    key: str | None = None
    session_id: str | None = None
    label: str | None = None
    agent_id: str | None = None


class Preview(Params, frozen=True):
    keys: Annotated[tuple[str, ...], Meta(max_length=MAX_PREVIEWS)]
    limit: Limit = 12
    max_chars: Limit = 240


class Compact(Keyed, frozen=True, kw_only=True):
    instructions: str | None = None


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
    for read in (read for read, is_wanted in wishes if is_wanted):
        for view, row in zip(views, page.rows[:MAX_PREVIEWS], strict=False):
            view |= await _remembered(call, read, row)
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


async def _remembered(call: Call, read: Callable[[Engine, SessionRow], Awaitable[Json]], row: SessionRow) -> Json:
    """Clients list again at every change, though most transcripts are as they were."""
    if call.engine.turns.is_running(row.key):
        return await read(call.engine, row)
    previews, version = call.gateway.previews, (row.session_id, row.updated_at)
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
        name = row.label or row.display_name or row.subject
        return present(derivedTitle=name or await engine.sessions.read(row, transcripts.first_words))
    return {}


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
        return {"ok": True, "key": (await _existing(engine, full_key(engine, params.key, params.agent_id))).key}
    if params.session_id:
        return {"ok": True, "key": await key_by(engine, "sessionId", params.session_id)}
    if params.label:
        return {"ok": True, "key": await key_by(engine, "label", params.label)}
    raise InvalidRequest("invalid sessions.resolve params: give a key, a sessionId or a label")


async def _existing(engine: Engine, key: str) -> SessionRow:
    if row := await engine.sessions.get(key):
        return row
    raise InvalidRequest(f"There is no session {key}.")


def _changed(engine: Engine, row: SessionRow) -> Json:
    store = engine.config.agent(agent_of(row.key, engine.config.default_agent)).store_path
    details = RowViewer(engine).details(row.key, row)
    resolved = {name: details[name] for name in ("modelProvider", "model") if name in details}
    about = {"ok": True, "key": row.key, "sessionId": row.session_id, "path": str(store)}
    return {**about, "entry": row.stored, "resolved": resolved}


async def create(call: Call, params: Create) -> Json | None:
    engine = call.engine
    key = full_key(engine, params.key or f"dashboard:{uuid.uuid4()}", params.agent_id)
    if (params.model or params.parent_session_key) and await engine.sessions.get(key):
        call.operator.require(ADMIN)  # As `sessions.patch` would.
    row = await engine.sessions.patch(key, present(label=params.label, model=params.model))
    if params.parent_session_key:
        row = await engine.sessions.annotate(key, {"parentSessionKey": engine.sessions.key(params.parent_session_key)})
    if params.message or params.attachments:
        return await send_to(call, key, params, {**_changed(engine, row), "runStarted": True})
    return {**_changed(engine, row), "runStarted": False}


async def patch(call: Call, params: Json) -> Json:
    key, agent_id = params.get("key"), params.get("agentId")
    if not isinstance(key, str) or not isinstance(agent_id, str | None):
        raise InvalidRequest("invalid sessions.patch params: key and agentId are strings")
    choices = {name: value for name, value in params.items() if name in _CHOICES}
    if not _WRITERS_CHOICES.issuperset(choices):
        call.operator.require(ADMIN)
    return _changed(call.engine, await call.engine.sessions.patch(full_key(call.engine, key, agent_id), choices))


async def reset(call: Call, params: Keyed) -> Json:
    return _changed(call.engine, await call.engine.sessions.reset(params.full(call.engine)))


async def delete(call: Call, params: Keyed) -> Json:
    key = params.full(call.engine)
    archives = await call.engine.sessions.delete(key)
    return {"ok": True, "key": key, "deleted": archives is not None, "archived": list(map(str, archives or ()))}


async def compact(call: Call, params: Compact) -> Json:
    key = params.full(call.engine)
    done = await call.engine.sessions.compact(key, params.instructions)
    if done is None:
        return {"ok": True, "key": key, "compacted": False, "reason": "There is nothing to compact."}
    sizes = {"tokensBefore": done.tokens_before, "tokensAfter": done.tokens_after}
    result = {"summary": done.summary, "firstKeptEntryId": done.first_kept_entry_id, **sizes}
    return {"ok": True, "key": key, "compacted": True, "result": result}


async def branch(call: Call, params: Branch) -> Json:
    key = params.full(call.engine)
    await call.engine.sessions.branch(key, params.entry_id, summary=params.summary)
    return {"ok": True, "key": key}


async def fork(call: Call, params: Fork) -> Json:
    engine, key = call.engine, params.full(call.engine)
    agent_id = agent_of(key, engine.config.default_agent)
    new_key = full_key(engine, params.new_key or f"fork:{uuid.uuid4().hex[:8]}", agent_id)
    return _changed(engine, await engine.sessions.fork(key, new_key, params.entry_id))


async def tree(call: Call, params: ShowTree) -> Json:
    row = await _existing(call.engine, params.full(call.engine))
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
    Method("sessions.subscribe", READ, Params, subscribe),
    Method("sessions.unsubscribe", READ, Params, unsubscribe),
    Method("sessions.messages.subscribe", READ, Keyed, follow),
    Method("sessions.messages.unsubscribe", READ, Keyed, unfollow),
    Method("sessions.list", READ, ListSessions, list_sessions),
    Method("sessions.preview", READ, Preview, preview),
    Method("sessions.describe", READ, Describe, describe),
    Method("sessions.resolve", READ, Resolve, resolve),
    Method("sessions.tree", READ, ShowTree, tree),
    Method("sessions.create", WRITE, Create, create),
    Method("sessions.patch", WRITE, Json, patch),
    Method("sessions.reset", ADMIN, Keyed, reset),
    Method("sessions.delete", ADMIN, Keyed, delete),
    Method("sessions.compact", ADMIN, Compact, compact),
    Method("sessions.branch", ADMIN, Branch, branch),
    Method("sessions.fork", ADMIN, Fork, fork),
    Method("sessions.append", ADMIN, Append, append),
)
