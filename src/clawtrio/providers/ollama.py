"""Ollama's own API. Its imitation of OpenAI's cannot set the window, and silently drops what does not fit."""

from __future__ import annotations

from typing import Any

from msgspec import Struct

from clawtrio.messages import AssistantMessage, Image, ModelMessage, Text, Thinking, ToolResult, text_of
from clawtrio.providers.api import Request
from clawtrio.providers.draft import Draft
from clawtrio.providers.faults import error_from_json
from clawtrio.providers.remote import (
    Access,
    EventDecoder,
    Json,
    Post,
    bearer,
    encode,
    function_tools,
    output_limit,
    sampling,
)
from clawtrio.providers.think_tags import TaggedText

_OPTIONS = (
    *("top_k", "top_p", "min_p", "typical_p", "seed", "stop", "repeat_last_n", "repeat_penalty"),
    *("presence_penalty", "frequency_penalty", "num_batch", "num_gpu", "main_gpu", "use_mmap", "num_thread"),
)


def build(request: Request, access: Access) -> Post:
    model, params = request.model, request.model.params
    system = [{"role": "system", "content": request.system}] if request.system else []
    options = sampling(request, temperature="temperature", topP="top_p", **dict(zip(_OPTIONS, _OPTIONS, strict=True)))
    body: Json = {
        "model": model.id,
        "messages": [*system, *map(_message, request.messages)],
        "stream": True,
        # Without these it makes room by dropping messages. With them it reports an overflow, and the session compacts.
        "truncate": False,
        "shift": False,
        "options": options | {"num_ctx": model.full_window, "num_predict": output_limit(request)},
    }
    if tools := function_tools(request):
        body["tools"] = tools
    if (think := params.get("think", params.get("thinking"))) in (True, False, "low", "medium", "high"):
        body["think"] = think
    elif model.reasoning:
        body["think"] = _think(model.id, request.thinking)
    if "keep_alive" in params:
        body["keep_alive"] = params["keep_alive"]
    return Post(f"{access.base_url.removesuffix('/api').removesuffix('/v1')}/api/chat", bearer(access), body)


def _think(model_id: str, level: str) -> bool | str:
    if "gpt-oss" in model_id:  # It takes only levels, and cannot stop thinking.
        return {"off": "low", "minimal": "low", "xhigh": "high"}.get(level, level)
    return level != "off"


def _message(message: ModelMessage) -> Json:
    if isinstance(message, AssistantMessage):
        wire: Json = {"role": "assistant", "content": text_of(message.content)}
        if thinking := "".join(block.thinking for block in message.content if isinstance(block, Thinking)):
            wire["thinking"] = thinking
        if calls := message.tool_calls:
            wire["tool_calls"] = [{"id": c.id, "function": {"name": c.name, "arguments": c.arguments}} for c in calls]
        return wire
    blocks = (Text(message.content),) if isinstance(message.content, str) else message.content
    wire = {"role": "user", "content": "\n\n".join(block.text for block in blocks if isinstance(block, Text))}
    if images := [block.data for block in blocks if isinstance(block, Image)]:
        wire["images"] = images
    if isinstance(message, ToolResult):
        wire |= {"role": "tool", "tool_name": message.tool_name, "tool_call_id": message.tool_call_id}
    return wire


class _Function(Struct):
    name: str = ""
    arguments: Json | None = None


class _Call(Struct):
    function: _Function
    id: str = ""


class _Message(Struct):
    content: str = ""
    thinking: str = ""
    tool_calls: list[_Call] | None = None


class _Line(Struct):
    message: _Message | None = None
    done: bool = False
    done_reason: str | None = None
    prompt_eval_count: int = 0
    eval_count: int = 0
    error: Any = None


_decode = EventDecoder(_Line)


class Reader:
    def __init__(self, draft: Draft) -> None:
        self._draft, self._text = draft, TaggedText(draft)

    def read(self, data: bytes) -> None:
        draft, text, line = self._draft, self._text, _decode(data)
        if line.error:
            raise error_from_json(line.error)
        message = line.message or _Message()
        if message.thinking:
            part = draft.part("thinking")
            part.signature = "thinking"  # Only signed thinking is sent back.
            draft.add(part, message.thinking)
        if message.content:
            text.add(message.content)
        for call in message.tool_calls or ():
            part = draft.part("tool_call", len(draft.parts))
            part.id, part.name = call.id, call.function.name
            draft.add(part, encode(call.function.arguments or {}).decode())
        if line.done:
            text.flush()
            draft.count(prompt=line.prompt_eval_count, output=line.eval_count, cache_read=0, cache_write=0)
            draft.stop, draft.is_closed = "length" if line.done_reason == "length" else "stop", True
