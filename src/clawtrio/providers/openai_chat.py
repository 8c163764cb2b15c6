"""OpenAI's chat completions, as OpenAI, llama.cpp, vLLM, OpenRouter and many others speak them."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from clawtrio.errors import ModelError
from clawtrio.messages import AssistantMessage, Image, Text, Thinking, ToolResult, UserMessage
from clawtrio.providers.api import Model, Request
from clawtrio.providers.draft import Draft, Part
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
    function_tools,
    output_limit,
    reasoning_effort,
    sampling,
    service_tier,
    stopped_by_provider,
)
from clawtrio.providers.think_tags import TaggedText

# A thinking block's signature is the name of the field that it came in, and it goes back in the same one.
_REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_text")
# Mistral's comes and goes as a chunk of the content. This mark is followed by the chunk's own signature, if any.
_IN_CONTENT = "content:"


def build(request: Request, access: Access) -> Post:
    model, compat = request.model, request.model.compat
    base_url = access.base_url
    is_openai = "//api.openai.com/" in base_url or ".openai.azure.com/" in base_url
    is_openrouter = "//openrouter.ai/" in base_url or model.provider == "openrouter"
    body: Json = {"model": model.id, "messages": _messages(request, is_openai), "stream": True}
    body[compat.get("maxTokensField", "max_completion_tokens" if is_openai else "max_tokens")] = output_limit(request)
    if compat.get("supportsUsageInStreaming", "//api.mistral.ai/" not in base_url):
        body["stream_options"] = {"include_usage": True}
    if compat.get("supportsStore", is_openai):
        body["store"] = False
    if tools := function_tools(request):
        body["tools"] = tools
    if model.reasoning:
        body |= _thinking(request, compat.get("thinkingFormat", "openrouter" if is_openrouter else "openai"))
    if is_openrouter and model.id.startswith("anthropic/") and model.params.get("cacheRetention") != "none":
        _mark_for_cache(body["messages"])
    body |= sampling(request, temperature="temperature", topP="top_p")
    if template_arguments := model.params.get("chat_template_kwargs"):
        body["chat_template_kwargs"] = body.get("chat_template_kwargs", {}) | template_arguments
    if is_openrouter and "provider" in model.params:
        body["provider"] = model.params["provider"]
    return Post(f"{base_url}/chat/completions", bearer(access), body | service_tier(request, access))


def _mark_for_cache(messages: list[Json]) -> None:
    """OpenRouter passes these marks on to Anthropic, which caches nothing without them."""
    for message in (*messages[:1], *messages[-1:]):
        if isinstance(message["content"], str):
            message["content"] = [{"type": "text", "text": message["content"]}]
        if message["content"]:
            message["content"][-1]["cache_control"] = {"type": "ephemeral"}


def _thinking(request: Request, style: str) -> Json:
    is_on = request.thinking != "off"
    effort = reasoning_effort(request)
    switch = {"thinking": {"type": "enabled" if is_on else "disabled"}}
    plain: Json = {"reasoning_effort": effort} if effort else {}
    styles: dict[str, Json] = {
        "openrouter": {"reasoning": {"effort": effort}} if effort else {},
        "together": {"reasoning": {"enabled": is_on}},
        "deepseek": switch | plain if is_on else switch,
        "qwen": {"enable_thinking": is_on},
        "zai": switch,
        "qwen-chat-template": {"chat_template_kwargs": {"enable_thinking": is_on}},
    }
    return styles.get(style, plain)


def _messages(request: Request, is_openai: bool) -> list[Json]:
    model, compat = request.model, request.model.compat
    role = "developer" if model.reasoning and compat.get("supportsDeveloperRole", is_openai) else "system"
    wire: list[Json] = [{"role": role, "content": request.system}] if request.system else []
    needs_name, needs_bridge = compat.get("requiresToolResultName"), compat.get("requiresAssistantAfterToolResult")
    # A tool message cannot hold an image, so images follow the last result of their batch, in a user message.
    images: list[Text | Image] = []

    def add_user(content: str | tuple[Text | Image, ...]) -> None:
        if needs_bridge and wire and wire[-1]["role"] == "tool":
            wire.append({"role": "assistant", "content": "I have the results."})
        wire.append({"role": "user", "content": content if isinstance(content, str) else _content(content)})

    for message in request.messages:
        if isinstance(message, ToolResult):
            text = "\n".join([block.text for block in message.content if isinstance(block, Text)])
            wire.append({"role": "tool", "tool_call_id": message.tool_call_id, "content": text or "(no text)"})
            if needs_name:
                wire[-1]["name"] = message.tool_name
            images += [block for block in message.content if isinstance(block, Image)]
            continue
        if images:
            add_user((Text("The images that the tools returned:"), *images))
            images.clear()
        if isinstance(message, UserMessage):
            add_user(message.content)
        else:
            wire.append(_assistant(message, model))
    if images:
        add_user((Text("The images that the tools returned:"), *images))
    return wire


def _content(blocks: tuple[Text | Image, ...]) -> str | list[Json]:
    """A plain string where possible, since not every server takes a list."""
    texts = [block.text for block in blocks if isinstance(block, Text)]
    if len(texts) == len(blocks):
        return "\n\n".join(texts)
    return [
        {"type": "text", "text": block.text}
        if isinstance(block, Text)
        else {"type": "image_url", "image_url": {"url": data_url(block)}}
        for block in blocks
    ]


def _assistant(message: AssistantMessage, model: Model) -> Json:
    wire: Json = {"role": "assistant", "content": ""}
    chunks: list[Json] = []
    for block in message.content:
        if isinstance(block, Text):
            wire["content"] += block.text
        elif isinstance(block, Thinking):
            if model.compat.get("requiresThinkingAsText"):
                wire["content"] += f"{block.thinking}\n\n"
            elif block.thinking_signature in _REASONING_FIELDS:
                wire[block.thinking_signature] = wire.get(block.thinking_signature, "") + block.thinking
            elif (mark := block.thinking_signature or "").startswith(_IN_CONTENT):
                chunks.append({"type": "thinking", "thinking": [{"type": "text", "text": block.thinking}]})
                if signature := mark.removeprefix(_IN_CONTENT):
                    chunks[-1]["signature"] = signature
        else:
            function = {"name": block.name, "arguments": encode(block.arguments).decode()}
            wire.setdefault("tool_calls", []).append({"id": block.id, "type": "function", "function": function})
            if block.thought_signature:
                _return_signature(block.thought_signature, wire)
    if chunks:
        wire["content"] = [*chunks, {"type": "text", "text": wire["content"]}] if wire["content"] else chunks
    elif not wire["content"] and "tool_calls" in wire:
        wire["content"] = None
    if model.compat.get("requiresReasoningContentOnAssistantMessages"):
        wire.setdefault("reasoning_content", "")
    return wire


def _return_signature(signature: str, wire: Json) -> None:
    """JSON is OpenRouter's `reasoning_details`; anything else is Gemini's signature of the last call."""
    if not signature.startswith(("{", "[")):
        wire["tool_calls"][-1]["extra_content"] = {"google": {"thought_signature": signature}}
        return
    with suppress(msgspec.DecodeError):
        details = msgspec.json.decode(signature)
        wire.setdefault("reasoning_details", []).extend(details if isinstance(details, list) else [details])


class _Function(Struct):
    name: str | None = None
    arguments: str | Json | None = None


class _Call(Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    extra_content: dict[str, Json] | None = None


class _Delta(Struct):
    content: str | list[Json] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_text: str | None = None
    reasoning_details: list[Json] | None = None
    tool_calls: list[_Call] | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: CacheCounts | None = None
    prompt_cache_hit_tokens: int | None = None
    cost: Any = None
    is_byok: bool | None = None
    cost_details: Json | None = None


class _Choice(Struct):
    delta: _Delta | None = None
    message: _Delta | None = None
    finish_reason: str | None = None
    usage: _Usage | None = None
    error: Any = None


class _Chunk(Struct):
    id: str | None = None
    service_tier: str | None = None
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode = EventDecoder(_Chunk)


class Reader:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._calls: dict[int | None, Part] = {}
        self._details: list[Json] = []
        self._text = TaggedText(draft)

    def read(self, data: bytes) -> None:
        draft = self._draft
        if data.startswith(b"[DONE]"):
            self._stop("stop")
            draft.is_closed = True
            return
        chunk = _decode(data)
        choice = chunk.choices[0] if chunk.choices else _Choice()
        if error := chunk.error or choice.error:
            raise error_from_json(error)
        draft.response_id = draft.response_id or chunk.id or None
        draft.service_tier = chunk.service_tier or draft.service_tier
        if delta := choice.delta or choice.message:
            self._read_delta(delta)
        if usage := chunk.usage or choice.usage:
            details = usage.prompt_tokens_details or CacheCounts()
            draft.count(
                prompt=usage.prompt_tokens,
                output=usage.completion_tokens,
                cache_read=details.cached_tokens or usage.prompt_cache_hit_tokens,
                cache_write=details.cache_write_tokens,
            )
            if draft.model.provider == "openrouter":  # Elsewhere the unit is unknown.
                draft.charge(_openrouter_cost(usage))
        if choice.finish_reason:
            self._stop(choice.finish_reason)

    def _stop(self, reason: str) -> None:
        if reason in ("content_filter", "sensitive"):
            raise stopped_by_provider(reason)
        if reason in ("error", "network_error", "insufficient_system_resource", "abort"):
            raise ModelError(f"The provider broke off the answer: {reason}", "overloaded")
        self._text.flush()
        if reason == "model_context_window_exceeded" and not self._draft.parts:
            raise error_from_json(reason)
        if self._draft.stop != "length":
            is_cut = reason in ("length", "max_tokens", "model_length", "model_context_window_exceeded")
            self._draft.stop = "length" if is_cut else "stop"
        if self._details and self._calls:  # They are needed again only to go on from a tool call.
            details = self._details[0] if len(self._details) == 1 else self._details
            next(iter(self._calls.values())).signature = encode(details).decode()

    def _read_delta(self, delta: _Delta) -> None:
        draft = self._draft
        if thought := delta.reasoning_content or delta.reasoning or delta.reasoning_text:
            part = draft.part("thinking")
            part.signature = part.signature or next(field for field in _REASONING_FIELDS if getattr(delta, field))
            draft.add(part, thought)
        if isinstance(delta.content, list):  # Mistral's reasoning models.
            self._read_blocks(delta.content)
        elif text := delta.content or delta.refusal:
            self._text.add(text)
        for call in delta.tool_calls or ():
            self._read_call(call)
        for detail in delta.reasoning_details or ():
            self._read_detail(detail)

    def _read_blocks(self, blocks: list[Json]) -> None:
        for block in blocks:
            if isinstance(text := block.get("text"), str):
                self._draft.add(self._draft.part("text"), text)
            if block.get("type") != "thinking":
                continue
            part = self._draft.part("thinking")
            part.signature = f"{part.signature or _IN_CONTENT}{block.get('signature') or ''}"
            for thought in block.get("thinking") or ():
                if isinstance(thought, dict) and isinstance(text := thought.get("text"), str):
                    self._draft.add(part, text)

    def _read_call(self, call: _Call) -> None:
        function = call.function or _Function()
        part = self._calls.get(call.index)
        # Some servers number every call 0, or not at all. There a new call shows by its name and another id, or none.
        if part is None or (function.name and part.name and _starts_anew(part, call.id, function)):
            part = self._calls[call.index] = self._draft.part("tool_call", len(self._draft.parts))
        part.id, part.name = part.id or call.id or "", part.name or function.name or ""
        if call.extra_content and (signature := call.extra_content.get("google", {}).get("thought_signature")):
            part.signature = str(signature)
        if arguments := function.arguments:
            self._draft.add(part, arguments if isinstance(arguments, str) else encode(arguments).decode())

    def _read_detail(self, detail: Json) -> None:
        """Join the fragments of one reasoning block, whose signature comes with the last."""
        field = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(str(detail.get("type")))
        last = self._details[-1] if self._details else {}
        if field and (last.get("type"), last.get("index")) == (detail["type"], detail.get("index")):
            joined = f"{last.get(field) or ''}{detail.get(field) or ''}"
            last.update({name: value for name, value in detail.items() if value}, **{field: joined})
        else:
            self._details.append(detail)


def _openrouter_cost(usage: _Usage) -> float:
    """With the user's own key to the model's maker, `cost` is only OpenRouter's fee."""
    upstream = (usage.cost_details or {}).get("upstream_inference_cost") if usage.is_byok else None
    return float(sum(cost for cost in (usage.cost, upstream) if isinstance(cost, int | float)))


def _starts_anew(part: Part, call_id: str | None, function: _Function) -> bool:
    if function.name != part.name:
        return True
    if part.pieces:
        try:
            msgspec.json.decode("".join(part.pieces), type=msgspec.Raw)
        except msgspec.DecodeError:
            return False  # The name is only repeated, in the middle of the arguments.
        if function.arguments:
            return True
    return bool(call_id and part.id and call_id != part.id)
