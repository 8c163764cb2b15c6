"""Token totals of a transcript by each parser, in the fastest plain way that it offers.

Only clawtrio also splits the totals by model and day, so the others have less to do.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec

from clawtrio.transcript.usage import read_usage

BUFFER_BYTES = 256 * 1024


class Answer(msgspec.Struct, rename="camel"):
    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    cost: float = 0.0

    def __add__(self, other: Answer) -> Answer:
        pairs = zip(msgspec.structs.astuple(self), msgspec.structs.astuple(other), strict=True)
        return Answer(*(ours + theirs for ours, theirs in pairs))

    def agrees_with(self, other: Answer) -> bool:
        """Costs are added in different orders, so their last digits may differ."""
        return msgspec.structs.replace(self, cost=other.cost) == other and math.isclose(self.cost, other.cost)


Contestant = Callable[[Path], Answer]


def installed_contestants() -> tuple[dict[str, Contestant], list[str]]:
    """Those that can run, clawtrio first, and the packages of those that cannot."""
    found: dict[str, Contestant] = {"clawtrio": _clawtrio, "msgspec": _msgspec, "json": partial(_by_line, json.loads)}
    optional: dict[str, tuple[str, Callable[[Any], Contestant]]] = {
        "orjson": ("orjson", lambda orjson: partial(_by_line, orjson.loads)),
        "pysimdjson": ("simdjson", lambda simdjson: partial(_by_line, simdjson.Parser().parse)),
        "duckdb": ("duckdb", lambda duckdb: partial(_duckdb, duckdb.connect(config={"threads": 1}))),
    }
    for package, (module, make) in optional.items():
        if find_spec(module):
            found[package] = make(import_module(module))
    return found, [package for package in optional if package not in found]


def _clawtrio(path: Path) -> Answer:
    usage = read_usage(path)
    return Answer(usage.input, usage.output, usage.cache_read, usage.cache_write, usage.cost)


def _by_line(parse: Callable[[bytes], Any], path: Path) -> Answer:
    answer = Answer()
    with path.open("rb", buffering=BUFFER_BYTES) as file:
        for line in file:
            try:  # noqa: SIM105 (`suppress` would slow the others down)
                _add_entry(answer, parse(line))
            except (ValueError, KeyError, TypeError):
                pass
    return answer


def _add_entry(answer: Answer, entry: Any) -> None:
    if entry["type"] == "message" and (message := entry["message"])["role"] == "assistant" and "forkCopy" not in entry:
        usage = message["usage"]
        answer.input += usage["input"]
        answer.output += usage["output"]
        answer.cache_read += usage["cacheRead"]
        answer.cache_write += usage["cacheWrite"]
        answer.cost += usage["cost"]["total"]


class _Cost(msgspec.Struct, frozen=True, gc=False):
    total: float = 0.0


class _Usage(msgspec.Struct, rename="camel", gc=False):
    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    cost: _Cost = _Cost()


class _Message(msgspec.Struct, gc=False):
    role: str = ""
    usage: _Usage | None = None


class _Entry(msgspec.Struct, rename="camel", gc=False):
    type: str = ""
    message: _Message | None = None
    fork_copy: bool = False


def _msgspec(path: Path) -> Answer:
    answer, decoder = Answer(), msgspec.json.Decoder(_Entry)
    with path.open("rb") as file:
        while lines := file.read(BUFFER_BYTES) + file.readline():
            for entry in decoder.decode_lines(lines):
                if not (message := entry.message) or not (usage := message.usage):
                    continue
                if entry.type == "message" and message.role == "assistant" and not entry.fork_copy:
                    answer.input += usage.input
                    answer.output += usage.output
                    answer.cache_read += usage.cache_read
                    answer.cache_write += usage.cache_write
                    answer.cost += usage.cost.total
    return answer


_DUCKDB_QUERY = """
    SELECT sum(u.input), sum(u.output), sum(u.cacheRead), sum(u.cacheWrite), sum(u.cost.total) FROM (
        SELECT message.usage AS u
        FROM read_ndjson(?, ignore_errors = true, columns = {
            type: 'VARCHAR', forkCopy: 'BOOLEAN',
            message: 'STRUCT(role VARCHAR, usage STRUCT(
                input BIGINT, output BIGINT, cacheRead BIGINT, cacheWrite BIGINT, cost STRUCT(total DOUBLE)))'})
        WHERE type = 'message' AND message.role = 'assistant' AND forkCopy IS NOT TRUE)
"""


def _duckdb(connection: Any, path: Path) -> Answer:
    # An absolute path cannot be taken for a URL.
    return Answer(*(total or 0 for total in connection.execute(_DUCKDB_QUERY, [str(path.resolve())]).fetchone()))
