"""Anthropic's Messages API."""

from __future__ import annotations

import re
from typing import Any

from msgspec import Struct, structs

from clawtrio.errors import ModelError
from clawtrio.messages import AssistantMessage, Image, Text, Thinking, ToolCall, ToolResult
from clawtrio.providers.api import Request
from clawtrio.providers.draft import Draft, Part
from clawtrio.providers.faults import error_from_json
from clawtrio.providers.remote import (
    Access,
    EventDecoder,
    Json,
    Post,
    bearer,
    encode,
    output_limit,
    sampling,
    stopped_by_provider,
    thinking_budget,
)

MIN_THINKING_BUDGET = 1024

# Up to version 4.5, and in other makers' models, thinking has a budget of tokens. Later ones choose theirs by effort.
_ADAPTIVE = re.compile(r"claude-(?:fable|mythos|(?:opus|sonnet|haiku)-(?:4-[6-9]\b|[5-9]))")
_THINKS_UNLESS_TOLD = re.compile(r"claude-(?:opus|sonnet)-5(?!-\d\b)")
_ALWAYS_THINKS = re.compile(r"claude-(?:fable|mythos|(?:opus|sonnet)-5-[5-9]\b)")


def build(request: Request, access: Access) -> Post:
    model = request.model
    headers = {"anthropic-version": "2023-06-01"}
    if access.is_token:
        headers |= bearer(access)
    elif access.secret:
        headers["x-api-key"] = access.secret
    messages = _messages(request)
    body: Json = {"model": model.id, "max_tokens": output_limit(request), "stream": True, "messages": messages}
    if request.system.strip():
        body["system"] = [{"type": "text", "text": request.system}]
    if request.tools and model.compat.get("supportsTools", True):
        body["tools"] = [
            {"name": tool.name, "description": tool.description, "input_schema": {"type": "object", **tool.parameters}}
            for tool in request.tools
        ]
    if model.reasoning:
        body |= _thinking(request, messages)
    is_direct = "//api.anthropic.com" in access.base_url and not access.is_token
    if is_direct and request.fast is not None:
        body["service_tier"] = "auto" if request.fast else "standard_only"
    if is_direct and "output_config" in body:
        # Recent models tie thinking to all that came before it, which a compaction or a changed prompt alters.
        headers["anthropic-beta"] = "thinking-binding-controls-2026-08-01"
        body["thinking"]["block_binding"] = {"prefix_mismatch_behavior": "drop_block"}
    has_fixed_sampling = "thinking" in body or (_ADAPTIVE.search(model.id) and "-4-6" not in model.id)
    if not has_fixed_sampling:
        body |= sampling(request, temperature="temperature", topP="top_p")
    if (retention := model.params.get("cacheRetention")) != "none":
        _mark_for_cache(body, {"type": "ephemeral", "ttl": "1h"} if retention == "long" else {"type": "ephemeral"})
    return Post(f"{access.base_url.removesuffix('/v1')}/v1/messages", headers, body)


def _thinking(request: Request, messages: list[Json]) -> Json:
    model_id, level = request.model.id, request.thinking
    if level == "off" and not _ALWAYS_THINKS.search(model_id):
        return {"thinking": {"type": "disabled"}} if _THINKS_UNLESS_TOLD.search(model_id) else {}
    if _ADAPTIVE.search(model_id):
        highest = "max" if "-4-6" in model_id else "xhigh"
        effort = {"off": "low", "minimal": "low", "xhigh": highest}.get(level, level)
        return {"thinking": {"type": "adaptive", "display": "summarized"}, "output_config": {"effort": effort}}
    budget = min(thinking_budget(level), output_limit(request) // 2)
    if budget < MIN_THINKING_BUDGET or _began_without_thinking(messages):
        return {}
    return {"thinking": {"type": "enabled", "budget_tokens": budget}}


def _began_without_thinking(messages: list[Json]) -> bool:
    """Whether tool calls are under way that no thinking opened. A budget cannot be switched on in their middle."""
    start = len(messages) - 1
    while start > 0 and messages[start]["content"][0]["type"] == "tool_result":
        start -= 2
    return start + 1 < len(messages) and not messages[start + 1]["content"][0]["type"].endswith("thinking")


def _mark_for_cache(body: Json, control: Json) -> None:
    """After the system prompt, where the previous request ended, and where this one does.

    The middle mark matters after a large batch of tools: the cache is searched only 20 blocks back from a mark.
    """
    ends = [body.get("system") or body.get("tools"), *(message["content"] for message in body["messages"][-1:-4:-2])]
    for blocks in filter(None, ends):
        blocks[-1]["cache_control"] = control


def _messages(request: Request) -> list[Json]:
    wire: list[Json] = []
    last_role = ""
    for message in request.messages:
        role = "user"
        blocks: list[Json]
        if isinstance(message, AssistantMessage):
            role, blocks = "assistant", [_block(block) for block in message.content]
        elif isinstance(message, ToolResult):
            content = [_block(block) for block in message.content]
            blocks = [{"type": "tool_result", "tool_use_id": message.tool_call_id, "content": content}]
            if message.is_error:
                blocks[0]["is_error"] = True
        elif isinstance(message.content, str):
            blocks = [{"type": "text", "text": message.content}]
        else:
            blocks = [_block(block) for block in message.content]
        if role == last_role:
            wire[-1]["content"] += blocks
        else:
            wire.append({"role": role, "content": blocks})
        last_role = role
    return wire


def _block(block: Text | Image | Thinking | ToolCall) -> Json:
    if isinstance(block, Text):
        return {"type": "text", "text": block.text}
    if isinstance(block, ToolCall):
        return {"type": "tool_use", "id": block.id, "name": block.name, "input": block.arguments}
    if isinstance(block, Image):
        return {"type": "image", "source": {"type": "base64", "media_type": block.mime_type, "data": block.data}}
    if block.redacted:
        return {"type": "redacted_thinking", "data": block.thinking_signature}
    return {"type": "thinking", "thinking": block.thinking, "signature": block.thinking_signature}


class _Usage(Struct):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None


class _Piece(Struct):
    """The start of a block, or a delta of a block or of the message."""

    type: str = ""
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    data: str | None = None
    id: str | None = None
    name: str | None = None
    input: Json | None = None
    partial_json: str | None = None
    stop_reason: str | None = None


class _Message(Struct):
    id: str | None = None
    usage: _Usage | None = None


class _Event(Struct):
    type: str = ""
    index: int = 0
    message: _Message | None = None
    content_block: _Piece | None = None
    delta: _Piece | None = None
    usage: _Usage | None = None
    error: Any = None


_decode = EventDecoder(_Event)


class Reader:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._counts = [0, 0, 0, 0]
        self._calls: dict[int, tuple[Part, Json | None]] = {}

    def read(self, data: bytes) -> None:
        event = _decode(data)
        if event.error:
            raise error_from_json(event.error)
        if piece := event.delta or event.content_block:
            self._read_piece(piece, event.index)
        if event.message:
            self._draft.response_id = event.message.id
        if usage := event.usage or (event.message and event.message.usage):
            # The last event repeats only some of the counts.
            self._counts = [new or old for new, old in zip(structs.astuple(usage), self._counts, strict=True)]
            uncached, output, read, written = self._counts
            self._draft.count(prompt=uncached + read + written, output=output, cache_read=read, cache_write=written)
        if event.type == "message_stop":
            self._stop("end_turn")
            self._draft.is_closed = True

    def _read_piece(self, piece: _Piece, index: int) -> None:
        draft = self._draft
        if piece.text:
            draft.add(draft.part("text", index), piece.text)
        elif piece.type == "tool_use":
            part = draft.part("tool_call", index)
            part.id, part.name = piece.id or "", piece.name or ""
            self._calls[index] = part, piece.input
        elif piece.partial_json and index in self._calls:
            draft.add(self._calls[index][0], piece.partial_json)
        elif piece.thinking or piece.signature or piece.data:
            part = draft.part("thinking", index)
            part.signature += piece.signature or piece.data or ""
            part.redacted = piece.type == "redacted_thinking"
            draft.add(part, piece.thinking or "")
        elif piece.stop_reason:
            self._stop(piece.stop_reason)

    def _stop(self, reason: str) -> None:
        draft = self._draft
        if reason == "refusal":
            raise stopped_by_provider(reason)
        if reason == "schema_enforcement_failed":  # Its tool calls must not be run.
            raise ModelError(f"The model broke off its answer: {reason}")
        if reason == "model_context_window_exceeded" and not draft.parts:
            raise error_from_json(reason)
        draft.stop = draft.stop or ("length" if reason in ("max_tokens", "model_context_window_exceeded") else "stop")
        for part, whole_input in self._calls.values():
            if whole_input and not part.pieces:  # Some other servers of this API do not stream arguments.
                draft.add(part, encode(whole_input).decode())
