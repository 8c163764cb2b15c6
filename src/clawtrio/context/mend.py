"""Makes any history into one that a model API accepts. This is the last step before a request, and is never stored.

How a message is mended depends only on what comes before it and on its own tool results. So a longer conversation
begins with the same request as a shorter one, and the provider's prompt cache stays valid.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Final

from msgspec.structs import replace

from clawtrio.context.images import fit_image
from clawtrio.messages import (
    AssistantMessage,
    Image,
    ModelMessage,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    Usage,
    UserMessage,
)

STOPPED_NOTE: Final = "[The work on the request above was stopped. Do not take it up again unless you are asked to.]"
INTERRUPTED_RESULT: Final = "This call was interrupted and gave no result. It may or may not have taken effect."
_NO_OUTPUT: Final = (Text("(no output)"),)
_CONTINUE: Final = UserMessage("(continue)")

_ANTHROPIC: Final = "anthropic-messages"
_GOOGLE: Final = "google-generative-ai"
_RESPONSES: Final = "openai-responses"
_COMPLETIONS: Final = "openai-completions"
_MISTRAL_NAME: Final = re.compile(r"(?:mis|mix|codes|devs|magis|minis|pix|vox)tral", re.IGNORECASE)
_PLAIN_NAME: Final = re.compile(r"[A-Za-z0-9_-]{1,64}").fullmatch
_PLAIN_ID: Final = re.compile(r"[A-Za-z0-9_-]{1,40}").fullmatch
_MISTRAL_ID: Final = re.compile(r"[A-Za-z0-9]{9}").fullmatch
_BASE64: Final = re.compile(r"[A-Za-z0-9+/]+={0,2}").fullmatch

_Content = tuple[Text | Image, ...]
_Block = Text | Thinking | ToolCall


def mend(
    messages: Sequence[ModelMessage],
    *,
    api: str,
    provider: str,
    model: str,
    sees_images: bool,
    keep_thinking: bool = True,
) -> list[ModelMessage]:
    """The messages to send. Those that need no change are the same objects.

    No message is empty. Each tool call has a unique id that the API accepts, and one result, which follows it in the
    order of the calls. Thinking and signatures go only to the model that made them, and only with `keep_thinking`.
    Except for `openai-responses`, the user speaks first and last, and neither side has two messages in a row.
    """
    return _Mender(api, provider, model, sees_images, keep_thinking).run(messages)


def is_transcript_only(message: AssistantMessage) -> bool:
    """Whether the gateway wrote this message for people to read, and no model did."""
    return message.provider == "openclaw" and message.model in ("delivery-mirror", "gateway-injected")


def _find_results(messages: Sequence[ModelMessage]) -> dict[int, list[ToolResult]]:
    """Tool results by the place of their call's message. Servers reuse ids, so the nearest call before it counts."""
    callers: dict[str, int] = {}
    results: dict[int, list[ToolResult]] = {}
    for at, message in enumerate(messages):
        if type(message) is AssistantMessage:
            for block in message.content:
                if type(block) is ToolCall:
                    callers[block.id] = at
        elif type(message) is ToolResult and (caller := callers.get(message.tool_call_id)) is not None:
            results.setdefault(caller, []).append(message)
    return results


def _take_result(results: list[ToolResult], call_id: str) -> ToolResult | None:
    for at, result in enumerate(results):
        if result.tool_call_id == call_id:
            return results.pop(at)
    return None


def _blocks(content: str | _Content) -> _Content:
    return (Text(content),) if isinstance(content, str) else content


class _Mender:
    def __init__(self, api: str, provider: str, model: str, sees_images: bool, keep_thinking: bool) -> None:
        self._api, self._provider, self._model = api, provider, model
        self._sees_images, self._keep_thinking = sees_images, keep_thinking
        self._alternates = api != _RESPONSES
        self._mistral = api not in (_ANTHROPIC, _GOOGLE) and bool(_MISTRAL_NAME.search(f"{provider}/{model}"))
        self._accepts_id = _MISTRAL_ID if self._mistral else _PLAIN_ID
        self._ids: set[str] = set()
        self._names: dict[str, str] = {}
        self._out: list[ModelMessage] = []

    def run(self, messages: Sequence[ModelMessage]) -> list[ModelMessage]:
        results = _find_results(messages)
        users: list[UserMessage] = []
        stopped = False
        for at, message in enumerate(messages):
            if type(message) is UserMessage:
                # The note waits for the next message, since a run that a restart cut short is still wanted.
                if stopped and (users or self._out):
                    users.append(UserMessage(STOPPED_NOTE))
                stopped = False
                users.append(message)
            elif type(message) is AssistantMessage and not is_transcript_only(message):
                stopped = message.stop_reason == "aborted"
                if not stopped and message.stop_reason != "error":
                    reply, answers = self._reply(message, results.get(at))
                    if reply is not None:
                        self._add_users(users)
                        self._out.append(reply)
                        self._out += answers
                        users = []
        self._add_users(users)
        return self._out

    def _add_users(self, users: list[UserMessage]) -> None:
        """Add what the user said before the next reply."""
        out = self._out
        if not users:
            if self._alternates and (not out or type(out[-1]) is AssistantMessage):
                out.append(_CONTINUE)
            return
        if self._mistral and out and type(out[-1]) is ToolResult:  # Mistral refuses a user straight after a tool.
            out.append(self._acknowledgement())
        if len(users) == 1:
            out.append(self._user(users[0]))
        elif not self._alternates:
            out += map(self._user, users)
        else:
            out.append(self._joined([self._user(user) for user in users]))

    def _acknowledgement(self) -> AssistantMessage:
        return AssistantMessage(
            content=(Text("(noted)"),),
            api=self._api,
            provider=self._provider,
            model=self._model,
            usage=Usage(),
            stop_reason="stop",
        )

    def _joined(self, users: list[UserMessage]) -> UserMessage:
        """One message that begins with the first, so that the prompt cache loses nothing before the join."""
        texts = [user.content for user in users if isinstance(user.content, str)]
        if self._api in (_ANTHROPIC, _GOOGLE):
            return replace(users[0], content=tuple(block for user in users for block in _blocks(user.content)))
        if len(texts) == len(users):
            return replace(users[0], content="\n\n".join(texts))
        blocks = list(_blocks(users[0].content))
        for user in users[1:]:
            first, *rest = _blocks(user.content)
            blocks += [Text(f"\n\n{first.text}") if isinstance(first, Text) else first, *rest]
        return replace(users[0], content=tuple(blocks))

    def _user(self, message: UserMessage) -> UserMessage:
        content = message.content
        if isinstance(content, str):
            if content.isspace():
                content = ""
        else:
            content = self._content(content)
        if content and content is message.content:
            return message
        return replace(message, content=content or "(empty message)")

    def _content(self, content: _Content) -> _Content:
        for block in content:
            if type(block) is not Text or not block.text or block.text.isspace():
                break
        else:
            return content
        fitted = tuple(
            fit_image(block, self._api, self._sees_images) if isinstance(block, Image) else block
            for block in content
            if isinstance(block, Image) or block.text.strip()
        )
        return content if fitted == content else fitted

    def _reply(
        self, message: AssistantMessage, results: list[ToolResult] | None
    ) -> tuple[AssistantMessage | None, list[ToolResult]]:
        """A reply, unless nothing of it is worth sending, and the results of its calls."""
        signed = (
            self._keep_thinking
            and message.model == self._model
            and message.provider == self._provider
            and message.api == self._api
        )
        if signed and self._api == _RESPONSES:
            # This API refuses the id of an item whose reasoning is not sent with it.
            signed = all(block.thinking_signature for block in message.content if type(block) is Thinking)
        blocks: list[_Block] = []
        answers: list[ToolResult] = []
        spoken = 0
        for block in message.content:
            if isinstance(block, Text):
                if not block.text or block.text.isspace():
                    continue
                unsign = block.text_signature and not (signed and self._accepts_signature(block.text_signature))
                blocks.append(Text(block.text) if unsign else block)
            elif isinstance(block, Thinking):
                if signed and self._accepts_thinking(block):
                    blocks.append(block)
                continue
            else:
                result = _take_result(results, block.id) if results else None
                if result is None and block.partial_args is not None and not block.arguments:
                    continue  # Cut off while its arguments were being written, so it never ran.
                blocks.append(call := self._call(block, signed))
                answers.append(self._result(call, result))
            spoken = len(blocks)
        if not spoken:
            return None, answers
        content = tuple(blocks[:spoken])  # Thinking that led to nothing is refused.
        return message if content == message.content else replace(message, content=content), answers

    def _accepts_signature(self, signature: str) -> bool:
        return self._api != _GOOGLE or (len(signature) % 4 == 0 and bool(_BASE64(signature)))

    def _accepts_thinking(self, block: Thinking) -> bool:
        if block.thinking_signature:
            return self._accepts_signature(block.thinking_signature)
        return self._api in (_COMPLETIONS, _GOOGLE) and not block.redacted and bool(block.thinking.strip())

    def _call(self, call: ToolCall, signed: bool) -> ToolCall:
        call_id, item_id = call.id, ""
        if "|" in call_id:
            call_id, _, item_id = call_id.partition("|")
        ids = self._ids
        if call_id in ids or not self._accepts_id(call_id):
            number = len(ids)
            while (call_id := f"c{number:08}") in ids:  # Nine letters and digits suit every API.
                number += 1
        ids.add(call_id)
        if signed and self._api == _RESPONSES and item_id[:3] == "fc_" and _PLAIN_NAME(item_id) and item_id not in ids:
            ids.add(item_id)
            call_id = f"{call_id}|{item_id}"

        if (name := self._names.get(call.name)) is None:
            name = self._names[call.name] = re.sub(r"[^A-Za-z0-9_-]", "_", call.name.strip())[:64] or "unnamed"
        signature = call.thought_signature
        if signature and not (signed and self._accepts_signature(signature)):
            signature = None
        if call_id == call.id and name == call.name and signature is call.thought_signature and not call.partial_args:
            return call
        return ToolCall(call_id, name, call.arguments, signature)

    def _result(self, call: ToolCall, result: ToolResult | None) -> ToolResult:
        if result is None:
            return ToolResult(call.id, call.name, (Text(INTERRUPTED_RESULT),), is_error=True)
        content = self._content(result.content) or _NO_OUTPUT
        if content is result.content and result.tool_call_id == call.id and result.tool_name == call.name:
            return result
        return ToolResult(call.id, call.name, content, result.is_error, result.timestamp)
