"""Views of transcripts that no turn needs: titles, the branch tree and usage. Those that read a file block."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from itertools import islice, takewhile
from typing import Final

from clawtrio.config.resolved import Config
from clawtrio.context.silence import visible_text
from clawtrio.engine.history import is_hidden
from clawtrio.errors import InvalidRequest
from clawtrio.gateway.protocol import Json, present
from clawtrio.keys import agent_of
from clawtrio.storage.local.paths import transcript_name
from clawtrio.storage.rows import SessionRow
from clawtrio.transcript.decoding import stored_message
from clawtrio.transcript.scanner import ENTRY_KINDS, MESSAGE, Line, lines_from
from clawtrio.transcript.source import Source
from clawtrio.transcript.tally import Totals, UsageTotals, cells_of, sum_cells
from clawtrio.transcript.tree import Tree

PREVIEW_CHARS: Final = 120
_LINES_SEARCHED_FOR_TITLE: Final = 20


def preview(message: Json, max_chars: int = PREVIEW_CHARS) -> str:
    """The beginning of a stored message, on one line."""
    content = message.get("content") or message.get("summary") or ""
    blocks = content if isinstance(content, list | tuple) else [{"text": content}]
    text = " ".join(str(block.get("text") or "")[: 4 * max_chars] for block in blocks if isinstance(block, dict))
    return " ".join((visible_text(text) if message.get("role") == "assistant" else text).split())[:max_chars]


def stamps(config: Config, rows: Iterable[SessionRow]) -> list[object]:
    """For each row, what changes with its transcript's file, whoever writes it. None without one, as in a database."""

    def stamp(row: SessionRow) -> object:
        try:
            folder = config.agent(agent_of(row.key, config.default_agent)).sessions_dir
            found = os.stat(f"{folder}/{transcript_name(folder, row.stored)}")  # noqa: PTH116 (a Path takes longer)
        except (InvalidRequest, OSError):
            return None
        return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns

    return list(map(stamp, rows))


def first_words(source: Source) -> str | None:
    for line in islice(lines_from(source), _LINES_SEARCHED_FOR_TITLE):
        message = stored_message(line) if line.kind == MESSAGE else None
        if message and message.get("role") == "user" and not is_hidden(message):
            return preview(message)
    return None


def branch_tree(source: Source, limit: int) -> Json:
    """The last `limit` entries of the file, on all its branches, the oldest first."""
    tree = Tree(source)
    entries = (line for line in tree.backwards(tree.size) if line.kind in ENTRY_KINDS)
    nodes = {line.start: _node(tree, line) for line in islice(entries, limit)}
    has_more, tip, oldest = next(entries, None) is not None, tree.tip(), min(nodes, default=0)
    for line in takewhile(lambda line: line.start >= oldest, tree.path(tip)):
        if line.start in nodes:
            nodes[line.start]["active"] = True
    return present(leafId=tip and tip.id, entries=list(nodes.values())[::-1], hasMore=has_more)


def _node(tree: Tree, line: Line) -> Json:
    fields, message, parent = line.fields(), stored_message(line) or {}, tree.parent(line)
    error = message.get("stopReason") == "error" and message.get("errorMessage")
    return present(
        id=line.id,
        parentId=parent and parent.id,
        type=fields.get("type"),
        timestamp=fields.get("timestamp"),
        role=message.get("role"),
        preview=preview(message) or preview({"content": error}),
        active=False,
    )


def add_up(usages: Mapping[str, UsageTotals]) -> tuple[UsageTotals, dict[str, Totals]]:
    """The sum, and each agent's share of it."""
    by_agent = {agent_id: Totals() for agent_id in usages}
    for agent_id, usage in usages.items():
        by_agent[agent_id].add(usage)
    return sum_cells(cell for usage in usages.values() for cell in cells_of(usage)), by_agent
