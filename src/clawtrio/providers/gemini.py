"""Google's Gemini API."""

from __future__ import annotations

import re
from typing import Any
from urllib.parse import quote

from msgspec import Struct

from clawtrio.errors import ModelError
from clawtrio.messages import AssistantMessage, Image, Text, Thinking, ToolCall, ToolResult
from clawtrio.providers.api import Request
from clawtrio.providers.draft import Draft, Kind, Part
from clawtrio.providers.faults import error_from_json
from clawtrio.providers.gemini_schema import gemini_schema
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

FOREIGN_CALL = "skip_thought_signature_validator"
"""Google's stand-in for the signature of a call that another model made. Since Gemini 3, each call needs one."""

_BEFORE_GEMINI_3 = re.compile(r"gemini-[12]\b|gemma")


def build(request: Request, access: Access) -> Post:
    model = request.model
    is_recent = not _BEFORE_GEMINI_3.search(model.id)
    generation: Json = {"maxOutputTokens": output_limit(request)}
    generation |= sampling(request, temperature="temperature", topP="topP")
    if model.reasoning:
        generation["thinkingConfig"] = _thinking(request, is_recent)
    body: Json = {"contents": _contents(request, is_recent), "generationConfig": generation}
    if request.system.strip():
        body["systemInstruction"] = {"parts": [{"text": request.system}]}
    if request.tools and model.compat.get("supportsTools", True):
        declarations = []
        for tool in request.tools:
            schema = gemini_schema(tool.parameters)
            parameters = {"parameters": schema} if schema.get("properties") else {}
            declarations.append({"name": tool.name, "description": tool.description, **parameters})
        body["tools"] = [{"functionDeclarations": declarations}]
    base_url = access.base_url + "/v1beta" if access.base_url.endswith(".googleapis.com") else access.base_url
    url = f"{base_url}/models/{quote(model.id.removeprefix('models/'), safe='')}:streamGenerateContent?alt=sse"
    return Post(
        url, {"x-goog-api-key": access.secret} if access.secret and not access.is_token else bearer(access), body
    )


def _thinking(request: Request, is_recent: bool) -> Json:
    level = request.thinking
    config: Json = {"includeThoughts": level != "off"}
    if is_recent:  # These cannot stop thinking, and LOW is the least that all of them take.
        return config | {"thinkingLevel": {"medium": "MEDIUM", "high": "HIGH", "xhigh": "HIGH"}.get(level, "LOW")}
    least = 128 if "-pro" in request.model.id else 0
    return config | {"thinkingBudget": least if level == "off" else thinking_budget(level)}


def _contents(request: Request, is_recent: bool) -> list[Json]:
    contents: list[Json] = []
    last_kind: type | None = None
    for message in request.messages:
        if isinstance(message, AssistantMessage):
            parts = [_part(block) for block in message.content]
            if is_recent and (calls := [part for part in parts if "functionCall" in part]):
                calls[0].setdefault("thoughtSignature", FOREIGN_CALL)
                for part, call in zip(calls, message.tool_calls, strict=True):
                    part["functionCall"]["id"] = call.id
            contents.append({"role": "model", "parts": parts})
        elif isinstance(message, ToolResult):
            if last_kind is not ToolResult:  # The results of a batch go in one turn.
                contents.append({"role": "user", "parts": []})
            _add_result(message, contents[-1]["parts"], is_recent)
        else:
            content = message.content
            parts = [{"text": content}] if isinstance(content, str) else [_part(block) for block in content]
            contents.append({"role": "user", "parts": parts})
        last_kind = type(message)
    return contents


def _add_result(result: ToolResult, parts: list[Json], is_recent: bool) -> None:
    text = "\n".join([block.text for block in result.content if isinstance(block, Text)])
    response: Json = {"name": result.tool_name, "response": {"error" if result.is_error else "output": text}}
    if is_recent:  # These models give each call an id, and want it back.
        response["id"] = result.tool_call_id
    parts.append({"functionResponse": response})
    if images := [_part(block) for block in result.content if isinstance(block, Image)]:
        if is_recent:
            response["parts"] = images
        else:
            parts += images


def _part(block: Text | Image | Thinking | ToolCall) -> Json:
    part: Json
    if isinstance(block, Text):
        part, signature = {"text": block.text}, block.text_signature
    elif isinstance(block, ToolCall):
        part, signature = {"functionCall": {"name": block.name, "args": block.arguments}}, block.thought_signature
    elif isinstance(block, Thinking):
        part, signature = {"text": block.thinking, "thought": True}, block.thinking_signature
    else:
        return {"inlineData": {"mimeType": block.mime_type, "data": block.data}}
    if signature:
        part["thoughtSignature"] = signature
    return part


class _Shape(Struct, rename="camel"):
    pass


class _FunctionCall(_Shape):
    name: str = ""
    id: str = ""
    args: Json | None = None


class _Part(_Shape):
    text: str = ""
    thought: bool = False
    thought_signature: str = ""
    function_call: _FunctionCall | None = None


class _Content(_Shape):
    parts: tuple[_Part, ...] = ()


class _Candidate(_Shape):
    content: _Content | None = None
    finish_reason: str | None = None


class _Usage(_Shape):
    prompt_token_count: int = 0
    cached_content_token_count: int = 0
    candidates_token_count: int = 0
    thoughts_token_count: int = 0


class _Chunk(_Shape):
    candidates: tuple[_Candidate, ...] = ()
    usage_metadata: _Usage | None = None
    prompt_feedback: Json | None = None
    response_id: str | None = None
    error: Any = None


_decode = EventDecoder(_Chunk)


class Reader:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._last: Part | None = None

    def read(self, data: bytes) -> None:
        draft, chunk = self._draft, _decode(data)
        if chunk.error:
            raise error_from_json(chunk.error)
        if chunk.prompt_feedback and (reason := chunk.prompt_feedback.get("blockReason")):
            raise stopped_by_provider(reason)
        draft.response_id = draft.response_id or chunk.response_id
        if usage := chunk.usage_metadata:
            output = usage.candidates_token_count + usage.thoughts_token_count
            cached = usage.cached_content_token_count
            draft.count(prompt=usage.prompt_token_count, output=output, cache_read=cached, cache_write=0)
        for candidate in chunk.candidates[:1]:
            for piece in candidate.content.parts if candidate.content else ():
                self._read_part(piece)
            if candidate.finish_reason and candidate.finish_reason != "FINISH_REASON_UNSPECIFIED":
                self._stop(candidate.finish_reason)

    def _read_part(self, piece: _Part) -> None:
        draft, call, part = self._draft, piece.function_call, self._last
        kind: Kind = "tool_call" if call else "thinking" if piece.thought else "text"
        if part is None or part.kind != kind or call:
            if not (call or piece.text or piece.thought_signature):
                return
            part = self._last = draft.part(kind, len(draft.parts))
        # The signature of a text comes last, in a part without words.
        part.signature = piece.thought_signature or part.signature
        if call:
            part.id, part.name = call.id, call.name
        draft.add(part, encode(call.args or {}).decode() if call else piece.text)

    def _stop(self, reason: str) -> None:
        if "MALFORMED" in reason or reason in ("OTHER", "UNEXPECTED_TOOL_CALL"):
            raise ModelError(f"The model broke off its answer: {reason}")  # Another try usually goes well.
        if reason not in ("STOP", "MAX_TOKENS"):
            raise stopped_by_provider(reason)
        self._draft.stop = "stop" if reason == "STOP" else "length"
