"""Creating, changing and ending sessions."""

from __future__ import annotations

import uuid
from typing import Final

from clawtrio.engine.choices import LEVELS
from clawtrio.engine.engine import Engine
from clawtrio.errors import InvalidRequest
from clawtrio.gateway.hub import Call, Method
from clawtrio.gateway.methods.chat import Message, send_to
from clawtrio.gateway.methods.keys import Keyed, full_key
from clawtrio.gateway.protocol import ADMIN, WRITE, Json, present
from clawtrio.gateway.views import RowViewer
from clawtrio.keys import agent_of
from clawtrio.storage.rows import SessionRow

_WRITERS_CHOICES: Final = frozenset(("label", "category", "pinned", "archived", "unread"))
_CHOICES: Final = _WRITERS_CHOICES | {*LEVELS, "model", "fastMode", "displayName", "authProfileOverride"}


class Create(Message, frozen=True, kw_only=True):
    key: str | None = None
    label: str | None = None
    model: str | None = None
    parent_session_key: str | None = None


class Compact(Keyed, frozen=True, kw_only=True):
    instructions: str | None = None


def changed_view(engine: Engine, row: SessionRow) -> Json:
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
        return await send_to(call, key, params, {**changed_view(engine, row), "runStarted": True})
    return {**changed_view(engine, row), "runStarted": False}


async def patch(call: Call, params: Json) -> Json:
    key, agent_id = params.get("key"), params.get("agentId")
    if not isinstance(key, str) or not isinstance(agent_id, str | None):
        raise InvalidRequest("invalid sessions.patch params: key and agentId are strings")
    choices = {name: value for name, value in params.items() if name in _CHOICES}
    if not _WRITERS_CHOICES.issuperset(choices):
        call.operator.require(ADMIN)
    return changed_view(call.engine, await call.engine.sessions.patch(full_key(call.engine, key, agent_id), choices))


async def reset(call: Call, params: Keyed) -> Json:
    return changed_view(call.engine, await call.engine.sessions.reset(params.full(call.engine)))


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


METHODS: Final = (
    Method("sessions.create", WRITE, Create, create),
    Method("sessions.patch", WRITE, Json, patch),
    Method("sessions.reset", ADMIN, Keyed, reset),
    Method("sessions.delete", ADMIN, Keyed, delete),
    Method("sessions.compact", ADMIN, Compact, compact),
)
