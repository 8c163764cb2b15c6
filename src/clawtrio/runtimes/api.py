"""What a runtime is given. It knows nothing of queues, lanes or clients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct, json

from clawtrio.context.estimate import estimate_text
from clawtrio.messages import AssistantMessage, ModelMessage, ToolCall, UserMessage
from clawtrio.providers.api import Delta, Model
from clawtrio.storage.rows import RowChanges
from clawtrio.tools.api import Content, Tool, ToolContext
from clawtrio.transcript.branch import Branch


class Job(Struct, frozen=True, kw_only=True):
    """What stays the same throughout a run."""

    models: Sequence[Model]
    """The model to ask, then its fallbacks."""
    system: str
    tools: tuple[Tool, ...]
    thinking: str = "off"
    auth_profile: str | None = None
    fast_mode: object = None
    """The session's `fastMode`: true, false, `auto`, or None for the model's own."""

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


class Hosted(Conversation, Protocol):
    """What more a runtime needs that has its own tools and keeps its own context."""

    @property
    def branch(self) -> Branch: ...

    def tool_context(self) -> ToolContext: ...

    async def save(self, changes: RowChanges | None = None) -> None:
        """Make everything so far durable, and with it changes to the session's row."""

    def call_began(self, call: ToolCall) -> None:
        """The runtime is making a call of an answer that was added."""

    def call_ended(self, call: ToolCall, content: Content, is_error: bool) -> None: ...

    async def await_steering(self) -> list[UserMessage]:
        """Wait for messages, and for the quiet window after the last. They keep their place until they are accepted."""

    def accept_steering(self) -> None:
        """Add the messages that `await_steering` last returned."""

    def refuse_steering(self) -> None:
        """From now on messages get turns of their own. The senders of those that wait are told so."""


class Runtime(Protocol):
    @property
    def steerable(self) -> bool: ...

    @property
    def keeps_context(self) -> bool:
        """Whether it manages its own context, so that the session needs no flush and no compaction."""

    async def run(self, job: Job, conversation: Hosted) -> None:
        """Carry the conversation on until it has its answer. A `ClawtrioError` fails the turn with its message."""
