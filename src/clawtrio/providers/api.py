"""What a provider is asked, and how it answers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Protocol

from msgspec import Struct

from clawtrio.messages import AssistantMessage, Cost, ModelMessage


class Model(Struct, frozen=True, kw_only=True):
    provider: str
    id: str
    name: str
    api: str
    context_window: int
    max_tokens: int
    reasoning: bool = False
    sees_images: bool = False
    price: Cost = Cost()
    """For a million tokens."""
    uncapped_window: int | None = None
    """What the model itself takes, where `contextTokens` has made `context_window` smaller."""
    agent_id: str = "main"
    """Whose auth profiles pay for it."""
    runtime: str | None = None
    """The program that runs its turns: `codex` or a CLI backend. None is the embedded loop."""
    params: Mapping[str, Any] = {}
    compat: Mapping[str, Any] = {}
    """These two are the config's objects of the same names, with their keys as written there."""

    @property
    def full_window(self) -> int:
        return self.uncapped_window or self.context_window

    @property
    def ref(self) -> str:
        return f"{self.provider}/{self.id}"


class ToolSpec(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def description(self) -> str: ...
    @property
    def parameters(self) -> dict[str, Any]:
        """A JSON Schema."""


class Request(Struct, frozen=True, kw_only=True):
    model: Model
    system: str
    messages: Sequence[ModelMessage]
    """Already mended: every tool call has its result, and no result lacks its call."""
    tools: Sequence[ToolSpec] = ()
    thinking: str = "off"
    """`off`, `minimal`, `low`, `medium`, `high` or `xhigh`."""
    max_tokens: int | None = None
    fast: bool | None = None
    """Whether to ask for the provider's faster, dearer tier. None leaves that to the account's settings."""


class Delta(Struct, frozen=True):
    """A piece of an answer. An empty one is never sent, so each is progress."""

    text: str
    kind: Literal["text", "thinking", "tool_call"] = "text"


OnDelta = Callable[[Delta], None]


class Provider(Protocol):
    async def complete(self, request: Request, on_delta: OnDelta, /) -> AssistantMessage:
        """Stream one answer to `on_delta` and return the whole of it, or raise `ModelError`.

        When it is cancelled, its connection is closed before it returns.
        """
