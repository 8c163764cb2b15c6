"""A session's row in the store (`sessions.json`)."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, Final

import msgspec
from msgspec import Struct

RowChanges = Mapping[str, Any]
"""New values by their names in `sessions.json`. None removes a field."""

_SAFE_ID: Final = re.compile(r"(?!.*\.\.)[A-Za-z0-9][A-Za-z0-9._-]{0,127}")
_OLD_NAMES: Final = {"provider": "channel", "lastProvider": "lastChannel", "room": "groupChannel"}


class SessionRow(Struct, frozen=True, kw_only=True, rename="camel"):
    """The fields that clawtrio acts on. One that a hand edit made meaningless reads as absent."""

    key: str
    stored: dict[str, Any]
    """The whole row, unknown fields included, as it stands in `sessions.json`. Not to be changed."""

    session_id: str
    updated_at: int = 0
    session_file: str | None = None
    session_started_at: int | None = None
    last_interaction_at: int | None = None
    archived_at: int | None = None
    status: str | None = None

    chat_type: str | None = None
    channel: str | None = None
    subject: str | None = None
    space: str | None = None
    display_name: str | None = None
    label: str | None = None

    thinking_level: str | None = None
    verbose_level: str | None = None
    reasoning_level: str | None = None
    elevated_level: str | None = None
    response_usage: str | None = None
    send_policy: str | None = None
    exec_security: str | None = None
    exec_ask: str | None = None
    queue_mode: str | None = None
    queue_debounce_ms: int | None = None
    queue_cap: int | None = None
    queue_drop: str | None = None

    provider_override: str | None = None
    model_override: str | None = None
    model_override_source: str | None = None
    auth_profile_override: str | None = None
    model_provider: str | None = None
    model: str | None = None

    input_tokens: int = 0
    output_tokens: int = 0
    total_tokens: int = 0
    """The size of the last prompt."""
    context_tokens: int | None = None
    """The size of the model's window."""
    compaction_count: int = 0
    memory_flush_at: int | None = None
    memory_flush_compaction_count: int | None = None

    spawned_by: str | None = None
    spawn_depth: int = 0


class RowQuery(Struct, frozen=True):
    agent_id: str | None = None
    search: str | None = None
    """Looked for in the key, the session id and the names, in any case."""
    updated_since: int | None = None
    offset: int = 0
    limit: int | None = None


class RowPage(Struct, frozen=True):
    rows: list[SessionRow]
    """The most recently updated first."""
    total: int
    """How many rows match in all."""


def is_session_id(value: object) -> bool:
    """Whether a value can stand in a file's name as a session id."""
    return isinstance(value, str) and _SAFE_ID.fullmatch(value) is not None


def earlier_ids(stored: Mapping[str, Any]) -> list[str]:
    """The ids that a row's session had before its resets, the oldest first."""
    family = stored.get("usageFamilySessionIds")
    return [each for each in family if isinstance(each, str)] if isinstance(family, list) else []


def with_current_names(stored: dict[str, Any]) -> dict[str, Any]:
    """Rename the fields of older stores. One whose new name is taken stays as it is."""
    renames = {old: new for old, new in _OLD_NAMES.items() if old in stored and new not in stored}
    return {renames.get(name, name): value for name, value in stored.items()} if renames else stored


def changed(stored: Mapping[str, Any], changes: RowChanges) -> dict[str, Any]:
    return {name: value for name, value in {**stored, **changes}.items() if value is not None or name not in changes}


def read_row(key: str, stored: dict[str, Any]) -> SessionRow:
    """The typed view of a row that has a session id."""
    required = {"key": key, "stored": stored, "sessionId": stored["sessionId"]}
    try:
        return msgspec.convert(stored | required, SessionRow, strict=False)
    except msgspec.ValidationError:
        usable = {name: value for name, value in stored.items() if _fits(name, value)}
        return msgspec.convert(usable | required, SessionRow, strict=False)


def _fits(name: str, value: Any) -> bool:
    try:
        msgspec.convert({"key": "", "stored": {}, "sessionId": "", name: value}, SessionRow, strict=False)
    except msgspec.ValidationError:
        return False
    return True
