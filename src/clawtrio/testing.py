"""A scripted model, for testing programs that embed clawtrio without a network or an API key.

model = ScriptedModel(call("look_up_order", number=7), "It ships today.")
async with clawtrio.open_engine(tmp_path, model=model, tools=[look_up_order]) as engine:
    ...
assert "look_up_order" in [tool.name for tool in model.requests[0].tools]
"""

from __future__ import annotations

import inspect
import uuid
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Final

import trio

from clawtrio.messages import AssistantMessage, Text, ToolCall, Usage, text_of
from clawtrio.providers.api import Delta, OnDelta, Request

Reply = str | ToolCall | Sequence[str | ToolCall] | Exception
"""Text, a tool call, several of those (the texts stream as pieces of one reply), or an error to raise."""

Step = Reply | Callable[[Request], Reply | Awaitable[Reply]]

MAX_HELD_CALLS: Final = 10_000


def call(tool: str, /, **arguments: Any) -> ToolCall:
    return ToolCall(f"call{uuid.uuid4().hex[:12]}", tool, arguments)


class HeldCall:
    """A request that stays open, and keeps its turn running, until the test answers it."""

    def __init__(self, request: Request, on_delta: OnDelta) -> None:
        self.request = request
        self.hung_up = trio.Event()
        """Set when the engine gives up on the call, as it does at an abort."""
        self._on_delta = on_delta
        self._parts: list[str | ToolCall] = []
        self._usage = Usage()
        self._error: Exception | None = None
        self._answered = trio.Event()

    @property
    def text(self) -> str:
        """All the messages that the model is shown."""
        return "\n".join(text_of(message.content) for message in self.request.messages)

    @property
    def news(self) -> str:
        """The messages after the model's own last one."""
        messages = self.request.messages
        own = [index for index, message in enumerate(messages) if isinstance(message, AssistantMessage)]
        return "\n".join(text_of(message.content) for message in messages[own[-1] + 1 if own else 0 :])

    def stream(self, text: str) -> None:
        """Send a piece of the reply, and keep the call open."""
        self._parts.append(text)
        if text and not self.hung_up.is_set():
            self._on_delta(Delta(text))

    def answer(self, reply: Reply = (), usage: Usage | None = None) -> None:
        assert isinstance(reply, Sequence | ToolCall | Exception), f"A reply is text, a call or a list, not {reply!r}."
        if isinstance(reply, Exception):
            self._error = reply
        else:
            for part in [reply] if isinstance(reply, str | ToolCall) else reply:
                if isinstance(part, str):
                    self.stream(part)
                else:
                    self._parts.append(part)
        self._usage = usage or Usage()
        self._answered.set()

    async def _result(self) -> AssistantMessage:
        try:
            await self._answered.wait()
        except trio.Cancelled:
            self.hung_up.set()
            raise
        if self._error:
            raise self._error
        text = "".join(part for part in self._parts if isinstance(part, str))
        calls = [part for part in self._parts if isinstance(part, ToolCall)]
        model = self.request.model
        return AssistantMessage(
            content=(Text(text), *calls) if text else tuple(calls),
            api=model.api,
            provider=model.provider,
            model=model.id,
            usage=self._usage,
            stop_reason="toolUse" if calls else "stop",
        )


class ScriptedModel:
    """Answers with `steps` in order, and after those with `otherwise`. Without that, calls wait for `next_call`."""

    def __init__(self, *steps: Step, otherwise: Step | None = None, context_window: int = 200_000) -> None:
        self.requests: list[Request] = []
        self.steps, self.otherwise = deque(steps), otherwise
        self.context_window = context_window
        self._mistake: AssertionError | None = None
        self._hold, self._held = trio.open_memory_channel[HeldCall](MAX_HELD_CALLS)

    @property
    def held_calls(self) -> int:
        """How many calls `next_call` has not returned yet."""
        return self._held.statistics().current_buffer_used

    async def next_call(self) -> HeldCall:
        return await self._held.receive()

    async def complete(self, request: Request, on_delta: OnDelta, /) -> AssistantMessage:
        if self._mistake:  # Or the engine's retry would take the next step, and the test would pass.
            raise self._mistake
        self.requests.append(request)
        held = HeldCall(request, on_delta)
        step = self.steps.popleft() if self.steps else self.otherwise
        if step is None:
            self._hold.send_nowait(held)
            return await held._result()
        try:
            reply = step(request) if callable(step) else step
            held.answer(await reply if inspect.isawaitable(reply) else reply)
        except AssertionError as error:
            self._mistake = error
            raise
        return await held._result()
