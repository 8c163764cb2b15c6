"""Turns what another program says and does into the messages of a transcript."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Final

import trio

from clawtrio.clock import Clock
from clawtrio.errors import LimitReached
from clawtrio.messages import AssistantMessage, Text, ToolCall, Usage
from clawtrio.providers.api import Delta
from clawtrio.runtimes.api import Hosted

MAX_ANSWER_CHARS: Final = 8 << 20
_PROGRESS: Final = Delta(".", "tool_call")
_NO_USAGE: Final = Usage()


class Answers:
    """An answer is held until the next thing happens, since only then is it known whether it was the last."""

    def __init__(self, conversation: Hosted, clock: Clock, runtime: str, model: str, mask: Callable[[str], str]):
        self.has_spoken = False
        self.is_whole = False
        """Whether a finished answer is being held."""
        self._conversation, self._clock, self._runtime, self._model = conversation, clock, runtime, model
        self._mask = mask
        self._pieces: list[str] = []
        self._chars = 0
        self._calls: dict[str, ToolCall] = {}
        self._unsaved = trio.Event()

    def progress(self) -> None:
        self._conversation.show(_PROGRESS)

    def think(self, text: str) -> None:
        if text:
            self._conversation.show(Delta(text, "thinking"))

    def stream(self, text: str) -> None:
        if not text:
            return
        self.move_on()
        self._chars += len(text)
        if self._chars > MAX_ANSWER_CHARS:
            raise LimitReached(f"{self._runtime} wrote more than {MAX_ANSWER_CHARS >> 20} MiB in one turn.")
        self.has_spoken = self.has_spoken or not text.isspace()
        self._pieces.append(text)
        self._conversation.show(Delta(text))

    def say(self, whole: str) -> None:
        """A whole answer, whether or not it was streamed."""
        if whole.strip():
            self.move_on()
            self.conclude(whole)

    def conclude(self, whole: str) -> None:
        """The last word on the answer that is being written or held."""
        self.is_whole = False
        if not whole.startswith("".join(self._pieces)):
            self.take_back()
        self.stream(whole[sum(map(len, self._pieces)) :])
        self.is_whole = True

    def take_back(self) -> None:
        """Drop an answer that broke off."""
        if not self.is_whole:
            self._pieces.clear()
            self._conversation.take_back()

    def move_on(self) -> None:
        """Store a finished answer as one after which the turn goes on."""
        if self.is_whole:
            self.add("toolUse")

    def call(self, call_id: str, name: str, arguments: Any) -> None:
        """A call of one of the program's own tools."""
        call = self._calls[call_id] = ToolCall(call_id, name, arguments if isinstance(arguments, dict) else {})
        self.add("toolUse", call)
        self._conversation.call_began(call)
        self._unsaved.set()

    def result(self, call_id: str, text: str, is_error: bool) -> None:
        if call := self._calls.pop(call_id, None):
            self._conversation.call_ended(call, (Text(self._mask(text.strip()) or "(no output)"),), is_error)
            self._unsaved.set()

    def close_calls(self) -> None:
        for call_id in list(self._calls):
            self.result(call_id, "The program ended before it reported on this call.", is_error=True)

    def add(self, stop_reason: str, *calls: ToolCall, usage: Usage = _NO_USAGE) -> None:
        text, self._pieces, self.is_whole = "".join(self._pieces), [], False
        message = AssistantMessage(
            content=(Text(text), *calls) if text else calls,
            api="cli",
            provider=self._runtime,
            model=self._model,
            usage=usage,
            stop_reason=stop_reason,
            timestamp=self._clock(),
        )
        self._conversation.add(message)

    async def keep_saving(self, save: Callable[[], Any]) -> None:
        """Put each call and result on disk, so that a crash leaves a record of what the program had done."""
        while True:
            await self._unsaved.wait()
            self._unsaved = trio.Event()
            await save()
