"""What a runtime is given. It knows nothing of queues, lanes or clients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct, json

from clawtrio.context.estimate import estimate_text
from clawtrio.messages import AssistantMessage, ModelMessage, ToolCall
from clawtrio.providers.api import Delta, Model
from clawtrio.tools.api import Tool


class Job(Struct, frozen=True, kw_only=True):
    """What stays the same throughout a run."""

    models: Sequence[Model]
    """The model to ask, then its fallbacks."""
    system: str
    tools: tuple[Tool, ...]
    thinking: str = "off"
    auth_profile: str | None = None

    @property
    def overhead_tokens(self) -> int:
        """What every request costs before its messages."""
        specs = json.encode([(tool.name, tool.description, tool.parameters) for tool in self.tools])
        return estimate_text(self.system) + len(specs) // 3


class Prompt(Struct, frozen=True):
    messages: Sequence[ModelMessage]
    max_tokens: int | None = None
    """Set when the window has less room left than the model's usual limit."""


class Conversation(Protocol):
    async def prompt(self) -> Prompt:
        """What the model is to be shown next."""

    async def make_room(self) -> None:
        """The prompt did not fit. Makes the next one smaller, or after a few attempts raises `ModelError`."""

    def show(self, delta: Delta) -> None:
        """A piece of the answer that is being written."""

    def take_back(self) -> None:
        """Withdraw what was shown of an answer that broke off and will be asked for again."""

    def add(self, answer: AssistantMessage) -> None: ...

    async def call_tool(self, call: ToolCall) -> None:
        """Run a tool and add its result."""

    async def save(self) -> None:
        """Make everything so far durable."""

    def take_steering(self, closing: bool = False) -> list[str]:
        """Add the messages that were sent meanwhile, and return their texts.

        With `closing`, an empty result is final: later messages get a turn of their own.
        """


class Runtime(Protocol):
    async def run(self, job: Job, conversation: Conversation) -> None:
        """Carry the conversation on until it has its answer. A `ClawtrioError` fails the turn with its message."""
