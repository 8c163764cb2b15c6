"""OpenAI's Responses API, with nothing stored on the server: reasoning comes back encrypted and is sent again."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw, Struct

from clawtrio.jsontext import decode_json
from clawtrio.messages import AssistantMessage, Image, Text, ToolCall, ToolResult
from clawtrio.providers.api import Request
from clawtrio.providers.draft import Draft, Kind
from clawtrio.providers.faults import error_from_json
from clawtrio.providers.remote import (
    Access,
    CacheCounts,
    EventDecoder,
    Json,
    Post,
    bearer,
    data_url,
    encode,
    output_limit,
    reasoning_effort,
    sampling,
    service_tier,
    stopped_by_provider,
)

MIN_OUTPUT_TOKENS = 16
XAI_TICKS_PER_DOLLAR = 10**10

_DELTA_KINDS: dict[str, Kind] = {
    "response.output_text.delta": "text",
    "response.refusal.delta": "text",
    "response.reasoning_summary_text.delta": "thinking",
    "response.reasoning_text.delta": "thinking",
    "response.function_call_arguments.delta": "tool_call",
}


def build(request: Request, access: Access) -> Post:
    model = request.model
    limit = max(output_limit(request), MIN_OUTPUT_TOKENS)
    body: Json = {"model": model.id, "input": _input(request), "stream": True, "max_output_tokens": limit}
    if model.compat.get("supportsStore", True):
        body["store"] = False
    if request.system:
        body["instructions"] = request.system
    if request.tools and model.compat.get("supportsTools", True):
        # Strict is this API's default, and would make every optional parameter required.
        body["tools"] = [
            {
                "type": "function",
                "name": t.name,
                "description": t.description,
                "parameters": t.parameters,
                "strict": False,
            }
            for t in request.tools
        ]
    effort = reasoning_effort(request) if model.reasoning else "none"
    if effort == "none" or model.compat.get("supportsTemperature"):  # OpenAI refuses them beside reasoning.
        body |= sampling(request, temperature="temperature", topP="top_p")
    if model.reasoning:
        body["include"] = ["reasoning.encrypted_content"]
        if effort:
            body["reasoning"] = {"effort": effort} if effort == "none" else {"effort": effort, "summary": "auto"}
    return Post(f"{access.base_url}/responses", bearer(access), body | service_tier(request, access))


def _input(request: Request) -> list[Json | Raw]:
    items: list[Json | Raw] = []
    for message in request.messages:
        if isinstance(message, AssistantMessage):
            _add_answer(message, items)
        elif isinstance(message, ToolResult):
            call_id = message.tool_call_id.partition("|")[0]
            items.append({"type": "function_call_output", "call_id": call_id, "output": _content(message.content)})
        else:
            items.append({"role": "user", "content": _content(message.content)})
    return items


def _content(content: str | tuple[Text | Image, ...]) -> str | list[Json]:
    if isinstance(content, str):
        return content
    if len(content) == 1 and isinstance(content[0], Text):
        return content[0].text
    return [
        {"type": "input_text", "text": block.text}
        if isinstance(block, Text)
        else {"type": "input_image", "image_url": data_url(block), "detail": "auto"}
        for block in content
    ]


class _TextSignature(Struct, omit_defaults=True):
    """What is kept of a message item, in the form that pi and OpenClaw keep it."""

    v: int
    id: str
    phase: str | None = None


class _Reasoning(Struct):
    type: str
    encrypted_content: Raw = Raw()
    content: list[Raw] | None = None


_decode_text_signature = msgspec.json.Decoder(_TextSignature).decode
_decode_reasoning = msgspec.json.Decoder(_Reasoning).decode


def _add_answer(message: AssistantMessage, items: list[Json | Raw]) -> None:
    # The server pairs an item's id with the reasoning before it, and refuses either one without the other.
    has_reasoning = False
    for block in message.content:
        if isinstance(block, Text):
            items.append(_text_item(block, has_reasoning))
        elif isinstance(block, ToolCall):
            call_id, _, item_id = block.id.partition("|")
            arguments = encode(block.arguments).decode()
            item = {"type": "function_call", "call_id": call_id, "name": block.name, "arguments": arguments}
            items.append(item | {"id": item_id} if item_id and has_reasoning else item)
        elif block.thinking_signature and _stands_alone(block.thinking_signature):
            items.append(Raw(block.thinking_signature))
            has_reasoning = True


def _text_item(block: Text, with_id: bool) -> Json:
    content = [{"type": "output_text", "text": block.text, "annotations": []}]
    item: Json = {"type": "message", "role": "assistant", "content": content}
    item_id = block.text_signature
    if item_id and item_id.startswith("{"):  # An older transcript holds the bare id.
        item_id = None
        with suppress(msgspec.DecodeError):
            signature = _decode_text_signature(block.text_signature or "")
            item_id = signature.id
            if signature.phase:
                item["phase"] = signature.phase
    if with_id and item_id:
        item |= {"id": item_id, "status": "completed"}
    return item


def _stands_alone(signature: str) -> bool:
    """Whether this is a reasoning item that holds its content. A bare id names something that was never stored."""
    try:
        item = _decode_reasoning(signature)
    except msgspec.DecodeError:
        return False
    return item.type == "reasoning" and (len(item.encrypted_content) > len("null") or bool(item.content))


class _Usage(Struct):
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: CacheCounts | None = None
    cost_in_usd_ticks: float | None = None


class _Response(Struct):
    id: str | None = None
    usage: _Usage | None = None
    error: Any = None
    service_tier: str | None = None
    incomplete_details: Json | None = None


class _Event(Struct):
    type: str = ""
    item_id: str | None = None
    delta: Any = None
    item: Json | None = None
    response: _Response | None = None
    summary_index: int | None = None
    error: Any = None


_decode = EventDecoder(_Event)


class Reader:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft

    def read(self, data: bytes) -> None:
        draft, event = self._draft, _decode(data)
        if kind := _DELTA_KINDS.get(event.type):
            draft.add(draft.part(kind, event.item_id), event.delta or "")
        elif event.error or event.type == "error":
            raise error_from_json(decode_json(data))
        elif event.type == "response.reasoning_summary_part.added" and event.summary_index:
            draft.add(draft.part("thinking", event.item_id), "\n\n")
        elif event.item:
            self._read_item(event.item, is_done=event.type == "response.output_item.done")
        elif event.response and event.type in ("response.completed", "response.incomplete", "response.failed"):
            self._read_end(event.response, event.type)

    def _read_item(self, item: Json, *, is_done: bool) -> None:
        draft, item_id = self._draft, item.get("id")
        if item.get("type") == "function_call":
            call_id = item.get("call_id") or ""
            part = draft.part("tool_call", item_id or call_id)  # Without an id of its own, deltas name `call_id`.
            part.id, part.name = f"{call_id}|{item_id}" if call_id and item_id else call_id, item.get("name") or ""
            whole = item.get("arguments")
        elif item.get("type") == "message":
            part = draft.part("text", item_id)
            part.signature = encode(_TextSignature(1, item_id, item.get("phase"))).decode() if item_id else ""
            whole = "".join(block.get("text") or block.get("refusal") or "" for block in item.get("content") or ())
        elif item.get("type") == "reasoning":
            part = draft.part("thinking", item_id)
            part.signature = encode(item).decode() if is_done else ""
            whole = "\n\n".join(block.get("text") or "" for block in item.get("summary") or item.get("content") or ())
        else:
            return
        if is_done and whole and not part.pieces:
            draft.add(part, whole)

    def _read_end(self, response: _Response, event_type: str) -> None:
        draft = self._draft
        reason = (response.incomplete_details or {}).get("reason")
        if response.error or event_type == "response.failed":
            raise error_from_json(response.error or "The response failed")
        if reason == "content_filter":
            raise stopped_by_provider(reason)
        if usage := response.usage:
            details = usage.input_tokens_details or CacheCounts()
            draft.count(
                prompt=usage.input_tokens,
                output=usage.output_tokens,
                cache_read=details.cached_tokens,
                cache_write=details.cache_write_tokens,
            )
            if usage.cost_in_usd_ticks:
                draft.charge(usage.cost_in_usd_ticks / XAI_TICKS_PER_DOLLAR)
        draft.response_id, draft.service_tier = response.id, response.service_tier
        draft.stop = "length" if reason or event_type == "response.incomplete" else "stop"
        draft.is_closed = True
