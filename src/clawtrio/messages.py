"""The messages of a conversation, in the shape that pi and OpenClaw store them."""

from __future__ import annotations

from typing import Any

from msgspec import UNSET, Struct, UnsetType


class Block(Struct, tag_field="type", frozen=True, omit_defaults=True, rename="camel"):
    pass


class Text(Block, tag="text", frozen=True):
    text: str
    text_signature: str | None = None


class Thinking(Block, tag="thinking", frozen=True):
    thinking: str
    thinking_signature: str | None = None
    redacted: bool = False


class Image(Block, tag="image", frozen=True):
    data: str
    """Base64."""
    mime_type: str


class ToolCall(Block, tag="toolCall", frozen=True):
    id: str
    name: str
    arguments: dict[str, Any]
    thought_signature: str | None = None
    partial_args: str | None = None
    """The arguments as the model wrote them, when they were not a whole JSON object."""


class Cost(Struct, frozen=True, rename="camel"):
    """US dollars."""

    input: float = 0.0
    output: float = 0.0
    cache_read: float = 0.0
    cache_write: float = 0.0
    total: float = 0.0


class ContextUsage(Struct, frozen=True, rename="camel"):
    """The size of the context, from a runtime whose usage figures are sums over several calls."""

    state: str = "unavailable"
    prompt_tokens: int = 0
    total_tokens: int = 0


class Usage(Struct, frozen=True, rename="camel"):
    """The tokens of one model call. `input` leaves out the cached ones. All zero means that none were reported."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    total_tokens: int = 0
    cost: Cost = Cost()
    context_usage: ContextUsage | UnsetType = UNSET

    @property
    def all_input(self) -> int:
        """Cached or not. For a program's turn that is of all its calls, and so more than `prompt`."""
        return self.input + self.cache_read + self.cache_write

    @property
    def prompt(self) -> int:
        """The size of the request. 0 if it is not known."""
        if self.context_usage is UNSET:
            return self.all_input
        return self.context_usage.prompt_tokens

    @property
    def context(self) -> int:
        """The size of the request and the reply together. 0 if it is not known."""
        if self.context_usage is UNSET:
            return max(self.total_tokens, self.prompt + self.output)
        return max(self.context_usage.total_tokens, self.prompt)


class BaseMessage(Struct, tag_field="role", frozen=True, omit_defaults=True, rename="camel"):
    pass


class UserMessage(BaseMessage, tag="user", frozen=True):
    content: str | tuple[Text | Image, ...]
    timestamp: int = 0
    idempotency_key: str | None = None
    provenance: dict[str, Any] | None = None
    """Set if no person wrote it, as with a job's prompt."""


class AssistantMessage(BaseMessage, tag="assistant", frozen=True, kw_only=True):
    # These have no defaults because defaults are not written, and pi reads them without checking.
    content: tuple[Text | Thinking | ToolCall, ...]
    api: str
    provider: str
    model: str
    usage: Usage
    stop_reason: str
    """`stop`, `length`, `toolUse`, `error` or `aborted`."""
    timestamp: int = 0
    error_message: str | None = None
    response_id: str | None = None

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [block for block in self.content if isinstance(block, ToolCall)]


class ToolResult(BaseMessage, tag="toolResult", frozen=True):
    tool_call_id: str
    tool_name: str
    content: tuple[Text | Image, ...]
    is_error: bool
    timestamp: int = 0


class BashExecution(BaseMessage, tag="bashExecution", frozen=True):
    command: str
    output: str
    exit_code: int | None = None
    cancelled: bool = False
    truncated: bool = False
    exclude_from_context: bool = False
    timestamp: int = 0


class CustomMessage(BaseMessage, tag="custom", frozen=True):
    custom_type: str
    content: str | tuple[Text | Image, ...]
    display: bool
    details: Any = None
    timestamp: int = 0


class CompactionSummary(BaseMessage, tag="compactionSummary", frozen=True):
    summary: str
    tokens_before: int
    timestamp: int = 0


class BranchSummary(BaseMessage, tag="branchSummary", frozen=True):
    summary: str
    from_id: str
    timestamp: int = 0


ModelMessage = UserMessage | AssistantMessage | ToolResult
"""The roles that a model API knows."""

Message = ModelMessage | BashExecution | CustomMessage | CompactionSummary | BranchSummary


def text_of(content: str | tuple[Block, ...]) -> str:
    """The words of a message, without its thinking, images and tool calls."""
    return content if isinstance(content, str) else "".join(block.text for block in content if isinstance(block, Text))
