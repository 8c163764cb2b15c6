"""Reads the answer, the session id and the usage from what a command prints: text, JSON or lines of JSON."""

from __future__ import annotations

import codecs
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Final

import msgspec

from clawtrio.errors import LimitReached
from clawtrio.jsontext import decode_json
from clawtrio.messages import Usage
from clawtrio.runtimes.answers import MAX_ANSWER_CHARS, Answers
from clawtrio.tools.program import by_line

_TEXT_FIELDS: Final = ("result", "response", "message", "item", "content", "text")
_NOT_SPEECH: Final = ("user", "system", "tool", "reasoning", "thinking", "error", "command", "log")


class Output:
    def __init__(self, answers: Answers, kind: str, id_fields: Sequence[str], session_id: str | None) -> None:
        self.session_id = session_id
        self.usage = Usage()
        self.error: str | None = None
        self._answers, self._kind, self._id_fields = answers, kind, id_fields
        self._decoder = codecs.getincrementaldecoder("utf-8-sig")("replace")
        self._lines = by_line(lambda line: self._take(parsed(line)))
        self._held = ""

    def feed(self, data: bytes) -> None:
        self._answers.progress()
        if self._kind == "jsonl":
            self._lines(data)
            return
        self._held += self._decoder.decode(data)
        if len(self._held) > MAX_ANSWER_CHARS:
            raise LimitReached(f"The command printed more than {MAX_ANSWER_CHARS >> 20} MiB.")
        if self._kind == "text":  # Blank space is held back, since that at the end is no part of the answer.
            text = self._held.rstrip()
            self._held = self._held[len(text) :]
            self._answers.stream((text if self._answers.has_spoken else text.lstrip()).replace("\r\n", "\n"))

    def end(self) -> None:
        if self._kind == "jsonl":
            self._lines(b"\n")
        elif self._kind == "json":
            text = self._held  # A banner may come before the object.
            record = parsed(text.encode()) or parsed(text[text.find("{") : text.rfind("}") + 1].encode())
            if text.strip() and not record:
                self.error = f"Its output is not a JSON object: {text.strip()[-300:]}"
            self._take(record)

    def _take(self, record: dict[str, Any]) -> None:
        ids = (record.get(field) for field in self._id_fields)
        self.session_id = next((each for each in ids if each and isinstance(each, str)), self.session_id)
        if isinstance(counts := record.get("usage") or record.get("stats"), dict):
            self.usage = usage_of(counts)
        if record.get("error") or record.get("is_error") or record.get("type") == "error":
            self.error = words(record.get("error")) or words({**record, "type": ""}) or "It reported an error."
        elif text := words(record):
            self.error = None  # It got over what it had complained of.
            if record.get("delta") is True:
                self._answers.stream(text)
            elif "result" in record:
                self._answers.conclude(text.strip())
            else:
                self._answers.say(text.strip())


def parsed(data: bytes) -> dict[str, Any]:
    """A JSON object. Anything else, such as a stray line of logging, is an empty one."""
    with suppress(msgspec.DecodeError):
        record = decode_json(data.removeprefix(codecs.BOM_UTF8))
        return record if isinstance(record, dict) else {}
    return {}


def words(value: Any) -> str:
    """What the assistant says in a value, wherever programs commonly put it."""
    if isinstance(value, list):
        return "".join(map(words, value))
    if not isinstance(value, dict):
        return value if isinstance(value, str) else ""
    if any(str(value.get(field)).startswith(_NOT_SPEECH) for field in ("role", "type")):
        return ""
    return next(filter(None, (words(value.get(field)) for field in _TEXT_FIELDS)), "")


def usage_of(counts: dict[str, Any]) -> Usage:
    def count(*names: str) -> int:
        return next((max(counts[name], 0) for name in names if type(counts.get(name)) is int), 0)

    # OpenAI and Google count cached tokens among the input, and Anthropic beside it.
    within = count("cached_input_tokens", "cachedInputTokens", "cached")
    written_within = count("cache_write_input_tokens", "cacheWriteInputTokens")
    return Usage(
        input=max(count("input_tokens", "inputTokens", "prompt_tokens") - within - written_within, 0) or count("input"),
        output=count("output_tokens", "outputTokens", "completion_tokens", "output"),
        cache_read=within or count("cache_read_input_tokens", "cacheRead"),
        cache_write=written_within or count("cache_creation_input_tokens", "cacheWrite"),
    )
