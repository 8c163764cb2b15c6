"""When to flush memory and to compact, and where to cut. `summary.py` has the requests that carry a plan out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Final

from msgspec import Struct

from clawtrio.config.agents import Compaction
from clawtrio.context.estimate import context_tokens, estimate
from clawtrio.messages import AssistantMessage, CompactionSummary, Message, ToolResult
from clawtrio.storage.rows import SessionRow
from clawtrio.transcript.branch import Branch, Item
from clawtrio.transcript.entries import FileLists

MIN_PROMPT_TOKENS: Final = 8000
MAX_LISTED_FILES: Final = 200


class Plan(Struct, frozen=True, kw_only=True):
    first_kept_entry_id: str
    first_entry_id: str
    """The first item of the snapshot. Any other compaction replaces it."""
    last_entry_id: str
    """The last item of the snapshot."""
    previous_summary: str | None
    messages: list[Message]
    """What is to be summarised."""
    splits_turn: bool
    files: FileLists
    tokens_before: int


def reserve_tokens(settings: Compaction, window: int) -> int:
    """The room kept free for the reply and for housekeeping. It never takes all of a small window."""
    return min(
        max(settings.reserve_tokens, settings.reserve_tokens_floor), window - min(MIN_PROMPT_TOKENS, window // 2)
    )


def part_tokens(settings: Compaction, window: int) -> int:
    """The most that a summary may take, and what is kept beside it. Together they leave half the room for new work."""
    return (window - reserve_tokens(settings, window)) // 4


def needs_compaction(tokens: int, settings: Compaction, window: int) -> bool:
    return settings.enabled and tokens > window - reserve_tokens(settings, window)


def needs_flush(tokens: int, row: SessionRow, settings: Compaction, window: int, *, transcript_bytes: int = 0) -> bool:
    """Whether the memory flush of this compaction cycle is due."""
    flush = settings.memory_flush
    if not flush.enabled or row.memory_flush_compaction_count == row.compaction_count:
        return False
    threshold = window - reserve_tokens(settings, window)
    near = tokens >= threshold - min(flush.soft_threshold_tokens, threshold // 2)
    return near or 0 < flush.force_flush_transcript_bytes <= transcript_bytes


def plan_compaction(
    branch: Branch, settings: Compaction, window: int, *, keep_tokens: int | None = None
) -> Plan | None:
    """None if there is nothing new to summarise. With `keep_tokens=0`, only the last possible cut is kept."""
    items = branch.items
    summary = items[0].message if items and isinstance(items[0].message, CompactionSummary) else None
    start = 1 if summary else 0
    part = part_tokens(settings, window)
    cut = _find_cut(items, start, min(settings.keep_recent_tokens if keep_tokens is None else keep_tokens, part))
    if cut is None:
        return None
    # A summary that was written for a larger window may not fit beside anything. Then it is summarised like the rest.
    if summary and estimate(summary) > 2 * part:
        summary, start = None, 0
    messages = [item.message for item in items[start:cut]]
    if not any(map(estimate, messages)):
        return None
    return Plan(
        first_kept_entry_id=items[cut].entry_id,
        first_entry_id=items[0].entry_id,
        last_entry_id=items[-1].entry_id,
        previous_summary=summary.summary if summary else None,
        messages=messages,
        splits_turn=isinstance(items[cut].message, AssistantMessage),
        files=_touched_files(messages, branch.files),
        tokens_before=context_tokens(branch),
    )


def still_applies(plan: Plan, branch: Branch) -> bool:
    """Whether the cut is still on the branch, and no other compaction came since the plan was made."""
    on_branch = any(item.entry_id == plan.first_kept_entry_id for item in branch.items)
    return on_branch and branch.items[0].entry_id == plan.first_entry_id


def _find_cut(items: Sequence[Item], start: int, keep_tokens: int) -> int | None:
    """The earliest place from which the rest fits in `keep_tokens`, or else the last one where a cut is possible."""
    cut = None
    kept = 0
    awaits_call = False
    for at in range(len(items) - 1, start - 1, -1):
        message = items[at].message
        kept += (size := estimate(message))
        if cut is not None and kept > keep_tokens:
            break
        if isinstance(message, ToolResult):
            awaits_call = True
        elif isinstance(message, AssistantMessage):
            # A cut at a reply that is never sent would summarise the request that still waits for one.
            if size:
                cut, awaits_call = at, False
        elif size and not awaits_call:
            cut = at
    return cut


def _touched_files(messages: Sequence[Message], before: FileLists) -> FileLists:
    read, modified = list(before.read_files), list(before.modified_files)
    for message in messages:
        for call in message.tool_calls if isinstance(message, AssistantMessage) else ():
            path = call.arguments.get("path")
            if call.name in ("read", "write", "edit") and isinstance(path, str) and path.isprintable() and path:
                (read if call.name == "read" else modified).append(path)
    changed = set(modified)
    return FileLists(_latest([path for path in read if path not in changed]), _latest(modified))


def _latest(paths: list[str]) -> tuple[str, ...]:
    return tuple(sorted(list(dict.fromkeys(reversed(paths)))[:MAX_LISTED_FILES]))
