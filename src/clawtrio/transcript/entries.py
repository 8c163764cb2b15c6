"""The transcript entries that clawtrio writes, one to a line."""

from __future__ import annotations

from typing import Any

from msgspec import Struct

from clawtrio.messages import Image, Message, Text


class Header(Struct, tag_field="type", tag="session", frozen=True, kw_only=True, omit_defaults=True, rename="camel"):
    version: int
    id: str
    timestamp: str
    cwd: str
    parent_session: str | None = None


class BaseEntry(Struct, tag_field="type", frozen=True, omit_defaults=True, rename="camel"):
    id: str
    parent_id: str | None
    timestamp: str


class MessageEntry(BaseEntry, tag="message", frozen=True):
    message: Message
    run_ids: tuple[str, ...] = ()
    """The accepted messages that its run had taken in by then. Recovery reads from this how far a run got."""


class CustomMessageEntry(BaseEntry, tag="custom_message", frozen=True):
    custom_type: str
    content: str | tuple[Text | Image, ...]
    display: bool
    details: Any = None


class CustomEntry(BaseEntry, tag="custom", frozen=True):
    custom_type: str
    data: Any = None


class FileLists(Struct, frozen=True, rename="camel"):
    """The files that the summarised part of a conversation touched."""

    read_files: tuple[str, ...] = ()
    modified_files: tuple[str, ...] = ()


class CompactionEntry(BaseEntry, tag="compaction", frozen=True):
    summary: str
    first_kept_entry_id: str
    tokens_before: int
    details: FileLists | None = None
    from_hook: bool = False


class BranchSummaryEntry(BaseEntry, tag="branch_summary", frozen=True):
    from_id: str
    summary: str


Entry = MessageEntry | CustomMessageEntry | CustomEntry | CompactionEntry | BranchSummaryEntry
