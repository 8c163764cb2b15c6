"""A transcript of any size, from a seed: turns with tool calls, in text that is dense in escapes and other scripts."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator
from pathlib import Path

from clawtrio.clock import iso_time
from clawtrio.messages import AssistantMessage, Cost, Message, Text, ToolCall, ToolResult, Usage, UserMessage
from clawtrio.transcript.entries import CompactionEntry, Header, MessageEntry
from clawtrio.transcript.file import VERSION, encode_entries

START_MS = 1_780_000_000_000
TURNS_BETWEEN_COMPACTIONS = 40
PLAIN_WORDS = ("the", "of", "a", "to", "run", "lane", "tool", "queue", "session")
AWKWARD_WORDS = ("şimdi", "記録", "🦞", '"quoted"', "path\\to", "line\n", '{"usage":{"input":9}}')


def write_transcript(path: Path, megabytes: float, seed: int = 0) -> None:
    """Write about that many MiB, which end in a compaction."""
    writer = _Writer(seed)
    header = Header(version=VERSION, id=path.stem, timestamp=iso_time(START_MS), cwd=".")
    with path.open("wb") as file:
        file.write(encode_entries([header]))
        for turn in itertools.count(1):
            entries = [writer.entry(message) for message in writer.turn()]
            file.write(encode_entries(entries))
            is_full = file.tell() >= megabytes * 2**20
            if is_full or turn % TURNS_BETWEEN_COMPACTIONS == 0:
                file.write(encode_entries([writer.compaction(entries[0].id)]))
            if is_full:
                return


class _Writer:
    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)
        self._text = " ".join(self._random.choices(PLAIN_WORDS + AWKWARD_WORDS, k=60_000))
        self._count, self._now_ms = 0, START_MS

    def turn(self) -> Iterator[Message]:
        yield UserMessage((self._prose(100),), self._now_ms)
        for step in range(self._random.randrange(4)):
            call = ToolCall(f"call-{self._count}-{step}", "read", {"path": "notes.md"})
            yield self._reply("toolUse", self._prose(60), call)
            yield ToolResult(call.id, call.name, (self._prose(1200),), is_error=False, timestamp=self._now_ms)
        yield self._reply("stop", self._prose(400))

    def entry(self, message: Message) -> MessageEntry:
        return MessageEntry(*self._place(), message)

    def compaction(self, first_kept_id: str) -> CompactionEntry:
        return CompactionEntry(*self._place(), self._prose(1500).text, first_kept_id, tokens_before=150_000)

    def _place(self) -> tuple[str, str | None, str]:
        self._count += 1
        self._now_ms += self._random.randrange(10_000)
        return f"{self._count:08x}", f"{self._count - 1:08x}" if self._count > 1 else None, iso_time(self._now_ms)

    def _reply(self, stop_reason: str, *content: Text | ToolCall) -> AssistantMessage:
        fresh, output, cached, written = (self._random.randrange(most) for most in (2000, 800, 100_000, 3000))
        costs = (fresh * 3 / 1e6, output * 15 / 1e6, cached * 0.3 / 1e6, written * 3.75 / 1e6)
        cost = Cost(*costs, total=sum(costs))
        return AssistantMessage(
            content=content,
            api="openai-completions",
            provider="example",
            model=self._random.choice(("large", "small")),
            usage=Usage(fresh, output, cached, written, fresh + output + cached + written, cost),
            stop_reason=stop_reason,
            timestamp=self._now_ms,
        )

    def _prose(self, typical_length: int) -> Text:
        length = min(int(self._random.lognormvariate(0, 1) * typical_length) + 1, 50_000)
        start = self._random.randrange(len(self._text) - length)
        return Text(self._text[start : start + length])
