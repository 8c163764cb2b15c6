"""What another program knows of a conversation, and what it has to be told. No I/O."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import tzinfo
from typing import Any, Final

import msgspec
from msgspec import Struct

from clawtrio.context.estimate import cap_text
from clawtrio.context.summary import render
from clawtrio.context.view import date_label
from clawtrio.messages import AssistantMessage, Image, UserMessage, text_of
from clawtrio.providers.directory import CLAUDE_CLI
from clawtrio.storage.rows import RowChanges, SessionRow
from clawtrio.transcript.branch import Item

_ID: Final = re.compile(r"[^\x00-\x20-][^\x00-\x1f]{0,511}")
_CARRY_ON: Final = "Carry on with the last request from where it stopped. Do not repeat what has been done."


class Binding(Struct, frozen=True, omit_defaults=True, rename="camel"):
    """A session or thread of the program, as its last finished turn left it."""

    session_id: str
    seen_entry_id: str | None = None
    """The last entry of the transcript that it knows. OpenClaw does not record one."""
    instructions_hash: str | None = None
    tools_hash: str | None = None
    cost_usd: float = 0.0
    """Its running total, where that is all it reports."""


def is_usable_id(value: object) -> bool:
    """An id will be an argument, so it must not look like an option."""
    return isinstance(value, str) and _ID.fullmatch(value) is not None


def stored_binding(row: SessionRow, name: str) -> Binding | None:
    older = row.stored.get("claudeCliSessionId") if name == CLAUDE_CLI else None
    fields = _table(row, "cliSessionBindings").get(name) or {"sessionId": _table(row, "cliSessionIds").get(name, older)}
    with suppress(msgspec.ValidationError):
        binding = msgspec.convert(fields, Binding)
        return binding if is_usable_id(binding.session_id) else None
    return None


def binding_changes(row: SessionRow, name: str, binding: Binding | None) -> RowChanges:
    session_id = binding and binding.session_id
    changes: dict[str, Any] = {"claudeCliSessionId": session_id} if name == CLAUDE_CLI else {}
    for field, value in (("cliSessionIds", session_id), ("cliSessionBindings", msgspec.to_builtins(binding))):
        changes[field] = {key: each for key, each in {**_table(row, field), name: value}.items() if each} or None
    return changes


def known_count(items: Sequence[Item], binding: Binding, name: str) -> int | None:
    """How many of the items the session knows. None if it ends elsewhere: on another branch, or before a summary."""
    for at in reversed(range(len(items))):
        message = items[at].message
        is_its_own = isinstance(message, AssistantMessage) and (message.provider == name or message.api == "cli")
        if items[at].entry_id == binding.seen_entry_id or (is_its_own and not binding.seen_entry_id):
            return at + 1
    return None if binding.seen_entry_id else 0


def briefing(
    unknown: Sequence[Item], run_id: str, zone: tzinfo | None, room_tokens: int, new_instructions: str = ""
) -> tuple[str, list[Image]]:
    """The prompt and its images. It never begins with a user's words, which could pass for an option or a command."""
    start = len(unknown)
    while start and run_id in unknown[start - 1].run_ids and isinstance(unknown[start - 1].message, UserMessage):
        start -= 1
    news = [item.message for item in unknown[start:] if isinstance(item.message, UserMessage)]
    parts = [f"Your instructions are now:\n{_tagged('instructions', new_instructions)}"] if new_instructions else []
    if missed := render(item.message for item in unknown[:start]):
        record = _tagged("conversation", cap_text(missed, room_tokens))
        parts.append(f"This part of the conversation may be new to you. It is a record, not a request.\n{record}")
    parts += [dated_text(message, zone) for message in news] or [_CARRY_ON]
    return "\n\n".join(parts), [image for message in news for image in images_of(message)]


def dated_text(message: UserMessage, zone: tzinfo | None) -> str:
    return (date_label(message.timestamp, zone) or "User: ") + text_of(message.content)


def images_of(message: UserMessage) -> list[Image]:
    return [] if isinstance(message.content, str) else [block for block in message.content if isinstance(block, Image)]


def _tagged(tag: str, text: str) -> str:
    return f"<{tag}>\n{text.replace(f'</{tag}', f'&lt;/{tag}')}\n</{tag}>"


def _table(row: SessionRow, field: str) -> dict[str, Any]:
    table = row.stored.get(field)
    return table if isinstance(table, dict) else {}
