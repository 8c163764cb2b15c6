"""A session's transcript, for `sessions show` and `sessions export`."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Final

import msgspec

from clawtrio.cli.benchmark.display import printable
from clawtrio.cli.output import one_line
from clawtrio.cli.reach import ask
from clawtrio.cli.stored import reader
from clawtrio.cli.words import ending, message_words, tool_calls, tool_line
from clawtrio.config.resolved import Config
from clawtrio.storage.rows import SessionRow
from clawtrio.transcript.history import HistoryPage, HistoryRow, read_history
from clawtrio.transcript.source import BytesSource, Source, open_source, read_pieces

PAGE_ROWS: Final = 500
_SPEAKERS: Final = {"toolResult": "tool", "compactionSummary": "summary", "branchSummary": "summary of another branch"}


def history(config: Config, row: SessionRow, limit: int, before: str | None) -> HistoryPage:
    if config.own.database.url:  # For one page it is not worth copying the transcript.
        page = ask(config, "chat.history", {"sessionKey": row.key, "limit": limit, "before": before})
        rows = [HistoryRow(message.pop("__openclaw")["id"], message) for message in page["messages"]]
        return HistoryPage(rows, page.get("before"))
    with _open(config, row) as source:
        return read_history(source, limit, before)


def with_id(row: HistoryRow) -> dict[str, Any]:
    return {"entryId": row.entry_id, **row.message}


def message_lines(message: dict[str, Any], *, brief: bool) -> tuple[str, str]:
    """A heading and a body. `brief` cuts tool calls and their results to a line."""
    role, at_ms, words = str(message.get("role")), message.get("timestamp"), message_words(message)
    heading = _SPEAKERS.get(role, role)
    if isinstance(at_ms, int) and 0 < at_ms < 10**14:
        heading += time.strftime(" · %Y-%m-%d %H:%M", time.localtime(at_ms / 1000))
    if role == "toolResult":
        words = one_line(words, 200) if brief else "    " + words.replace("\n", "\n    ")
    calls = [
        f"● {tool_line(name, arguments)}" if brief else f"    {name} {msgspec.json.encode(arguments).decode()}"
        for name, arguments in tool_calls(message)
    ]
    parts = [words, *calls, ending(message)]
    return heading, ("\n" if brief else "\n\n").join(filter(None, parts))


def exported(config: Config, row: SessionRow, form: str) -> Iterator[bytes]:
    with _open(config, row) as source:
        if form == "jsonl":
            yield from read_pieces(source, 0, source.size)
        elif form == "json":
            yield b'{"key":%b,"messages":[' % msgspec.json.encode(row.key)
            for number, each in enumerate(_all_rows(source)):
                yield (b",\n" if number else b"\n") + msgspec.json.encode(with_id(each))
            yield b"\n]}\n"
        else:
            yield f"# {row.key}\n".encode()
            for each in _all_rows(source):
                heading, body = message_lines(each.message, brief=False)
                yield printable(f"\n## {heading}\n\n{body}\n").encode()


def _all_rows(source: Source) -> Iterator[HistoryRow]:
    """The oldest first. Pages are found from the end, so each is read twice, and only one is in memory."""
    cursors: list[str | None] = [None]
    while before := read_history(source, PAGE_ROWS, cursors[-1]).before:
        cursors.append(before)
    for cursor in reversed(cursors):
        yield from read_history(source, PAGE_ROWS, cursor).rows


def _open(config: Config, row: SessionRow) -> AbstractContextManager[Source]:
    path = reader(config).transcript_path(config, row)
    return open_source(path) if path else nullcontext(BytesSource(b""))
