"""Gathers the pieces of a streamed answer into a message, whichever API they come from."""

from __future__ import annotations

import os
from collections.abc import Hashable
from typing import Literal

from msgspec import DecodeError, structs

from clawtrio.errors import ModelError
from clawtrio.jsontext import decode_json, well_formed
from clawtrio.messages import AssistantMessage, Cost, Text, Thinking, ToolCall, Usage
from clawtrio.providers.api import Delta, Model, OnDelta
from clawtrio.providers.catalog import priced, priority_factor

Kind = Literal["text", "thinking", "tool_call"]

MAX_ANSWER_CHARS = 32_000_000
# A figure beyond these is a server's mistake. Stored, it would use up every budget or make a transcript unreadable.
MAX_TOKENS = 10**9
MAX_DOLLARS = 10**4


class Part:
    """One block of the answer. A tool call's pieces are its arguments, as JSON."""

    def __init__(self, kind: Kind) -> None:
        self.kind = kind
        self.pieces: list[str] = []
        self.signature = ""
        self.redacted = False
        self.id = ""
        self.name = ""
        self.held_surrogate = ""


class Draft:
    def __init__(self, model: Model, on_delta: OnDelta) -> None:
        self.parts: dict[Hashable, Part] = {}
        self.usage = Usage()
        self.response_id: str | None = None
        self.stop: Literal["stop", "length"] | None = None
        """Set once the model has said that its answer is over."""
        self.is_closed = False
        """Set once nothing more will come, not even the usage."""
        self.service_tier: str | None = None
        """The one that OpenAI says it used, and so will charge for."""
        self.model = model
        self._on_delta = on_delta
        self._size = 0

    def part(self, kind: Kind, key: Hashable = None) -> Part:
        """The block that the stream knows by `key`. Blocks keep the order in which they were first asked for."""
        if (part := self.parts.get((kind, key))) is None:
            part = self.parts[kind, key] = Part(kind)
        return part

    def add(self, part: Part, text: str) -> None:
        if text and (part.held_surrogate or not text.isascii()):
            # A server written in JavaScript can end a piece between the halves of a character.
            text, part.held_surrogate = part.held_surrogate + text, ""
            if "\ud800" <= text[-1] <= "\udbff":
                text, part.held_surrogate = text[:-1], text[-1]
            text = well_formed(text)
        if text:
            self._size += len(text)
            if self._size > MAX_ANSWER_CHARS:
                raise ModelError(f"The answer went on past {MAX_ANSWER_CHARS:,} characters", "bad_request")
            part.pieces.append(text)
            self._on_delta(Delta(text, part.kind))

    def count(self, *, prompt: int | None, output: int | None, cache_read: int | None, cache_write: int | None) -> None:
        """Record the usage. `prompt` includes the cached tokens."""
        prompt, output, cache_read, cache_write = (
            count if count and 0 < count < MAX_TOKENS else 0 for count in (prompt, output, cache_read, cache_write)
        )
        uncached = max(prompt - cache_read - cache_write, 0)
        self.usage = Usage(uncached, output, cache_read, cache_write, uncached + output + cache_read + cache_write)

    def charge(self, dollars: float) -> None:
        """Record, after the usage, what the provider says that it cost."""
        if 0 < dollars < MAX_DOLLARS:
            self.usage = structs.replace(self.usage, cost=Cost(total=dollars))

    def finish(self) -> AssistantMessage:
        if self.stop is None:
            raise ModelError("The stream ended before the answer was complete", "network")
        content: list[Text | Thinking | ToolCall] = []
        call_ids: set[str] = set()
        for part in self.parts.values():
            if part.held_surrogate:
                part.held_surrogate = ""
                self.add(part, "\ufffd")
            text, signature = "".join(part.pieces), well_formed(part.signature) or None
            if part.kind == "text" and text:
                content.append(Text(text, signature))
            elif part.kind == "thinking" and (text or signature):
                content.append(Thinking(text, signature, part.redacted))
            elif part.kind == "tool_call" and part.name:
                call_id = part.id if part.id and part.id not in call_ids else f"call{os.urandom(12).hex()}"
                call_ids.add(call_id)
                content.append(_tool_call(well_formed(call_id), well_formed(part.name), text, signature))
        factor = priority_factor(self.model.id) if self.service_tier == "priority" else 1
        return AssistantMessage(
            content=tuple(content),
            api=self.model.api,
            provider=self.model.provider,
            model=self.model.id,
            usage=priced(self.usage, self.model.price, factor),
            stop_reason="toolUse" if call_ids and self.stop == "stop" else self.stop,
            response_id=self.response_id and well_formed(self.response_id),
        )


def _tool_call(call_id: str, name: str, raw: str, signature: str | None) -> ToolCall:
    try:
        arguments = decode_json(raw) if raw.strip() not in ("", "null") else {}
    except DecodeError:
        arguments = None
    if isinstance(arguments, dict):
        return ToolCall(call_id, name, arguments, signature)
    return ToolCall(call_id, name, {}, signature, partial_args=raw)
