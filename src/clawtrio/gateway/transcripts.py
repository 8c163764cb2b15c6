"""Views of the transcript files that no turn needs: titles, the branch tree and usage. Each of them blocks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice, takewhile
from typing import Final

import trio

from clawtrio.config.resolved import Config
from clawtrio.errors import ClawtrioError
from clawtrio.gateway.protocol import Json, present
from clawtrio.keys import agent_of
from clawtrio.storage.local.paths import locate
from clawtrio.storage.rows import SessionRow
from clawtrio.transcript.decoding import stored_message
from clawtrio.transcript.scanner import ENTRY_KINDS, MESSAGE, Line, lines_from
from clawtrio.transcript.source import BytesSource, Source, open_source
from clawtrio.transcript.tree import Tree
from clawtrio.transcript.usage import Totals, UsageTotals, read_usage

PREVIEW_CHARS: Final = 120
_LINES_SEARCHED_FOR_TITLE: Final = 20


def preview(message: Json, max_chars: int = PREVIEW_CHARS) -> str:
    """The beginning of a stored message, on one line."""
    content = message.get("content") or message.get("summary") or ""
    blocks = content if isinstance(content, list | tuple) else [{"text": content}]
    text = " ".join(str(block.get("text") or "")[: 4 * max_chars] for block in blocks if isinstance(block, dict))
    return " ".join(text.split())[:max_chars]


def first_words(config: Config, row: SessionRow) -> str | None:
    with suppress(ClawtrioError), _open(config, row) as source:
        for line in islice(lines_from(source), _LINES_SEARCHED_FOR_TITLE):
            if line.kind == MESSAGE and (message := stored_message(line)) and message.get("role") == "user":
                return preview(message)
    return None


def branch_tree(config: Config, row: SessionRow, limit: int) -> Json:
    """The last `limit` entries of the file, on all its branches, the oldest first."""
    with _open(config, row) as source:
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
    return present(
        id=line.id,
        parentId=parent and parent.id,
        type=fields.get("type"),
        timestamp=fields.get("timestamp"),
        role=message.get("role"),
        preview=preview(message),
        active=False,
    )


def usage_by_agent(config: Config) -> tuple[UsageTotals, dict[str, Totals]]:
    """Agents that share a folder are counted once, under the first of them."""
    total, by_agent = UsageTotals(), {}
    folders = {agent.sessions_dir.resolve(): agent.id for agent in reversed(list(config.agents_by_id.values()))}
    for folder, agent_id in folders.items():
        if not folder.is_dir() or any(parent in folders for parent in folder.parents):
            continue
        usage = read_usage(
            folder, cache_dir=config.own_dir / "cache", on_progress=lambda *_: trio.from_thread.check_cancelled()
        )
        total.add(usage)
        by_agent[agent_id] = Totals()
        by_agent[agent_id].add(usage)
        for day, models in usage.by_day.items():
            for model, totals in models.items():
                total.by_model.setdefault(model, Totals()).add(totals)
                total.by_day.setdefault(day, {}).setdefault(model, Totals()).add(totals)
    total.by_day = dict(sorted(total.by_day.items()))
    return total, by_agent


@contextmanager
def _open(config: Config, row: SessionRow) -> Iterator[Source]:
    path = locate(config.agent(agent_of(row.key, config.default_agent)).sessions_dir, row)
    if path is None or not path.exists():
        yield BytesSource(b"")
    else:
        with open_source(path) as source:
            yield source
