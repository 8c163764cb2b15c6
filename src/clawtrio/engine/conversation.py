"""A run's side of the transcript: what the runtime reads, and what it adds."""

from __future__ import annotations

import base64
import math
from collections.abc import Callable
from typing import Final

import trio
from msgspec import structs

from clawtrio.clock import iso_time
from clawtrio.context.estimate import cap_tool_result, context_tokens
from clawtrio.context.view import model_messages
from clawtrio.engine.core import Core
from clawtrio.engine.housekeeping import Housekeeping, take_snapshot
from clawtrio.engine.pulse import Pulse
from clawtrio.engine.reply import Reply
from clawtrio.engine.tool_context import CallContext
from clawtrio.envelope import Inbound
from clawtrio.errors import ClawtrioError, InvalidRequest, ModelError, StorageError
from clawtrio.events import MessageAdded, Queued, ThinkingDelta, ToolEnded, ToolProgress, ToolStarted
from clawtrio.messages import (
    AssistantMessage,
    Image,
    Message,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    Usage,
    UserMessage,
    text_of,
)
from clawtrio.providers.api import Delta
from clawtrio.queue.batch import Batch
from clawtrio.queue.inbox import Inbox
from clawtrio.queue.lanes import Slot
from clawtrio.runtimes.api import Job, Prompt
from clawtrio.storage.api import Claim
from clawtrio.storage.rows import RowChanges
from clawtrio.transcript.branch import Branch
from clawtrio.transcript.entries import MessageEntry
from clawtrio.transcript.file import new_entry_id

MAX_ATTEMPTS_TO_FIT: Final = 5
SMALLEST_ANSWER_TOKENS: Final = 1024


class LiveConversation:
    """Implements `Hosted`."""

    def __init__(
        self, core: Core, claim: Claim, job: Job, lead: Inbound, inbox: Inbox, housekeeping: Housekeeping, slot: Slot
    ) -> None:
        self.claim, self.job = claim, job
        self.taken: list[Inbound] = []
        """The messages that this run answers."""
        self.answers: list[AssistantMessage] = []
        self.reply = Reply(lead, core.ledger.publish)
        self.pulse = Pulse()
        self.steerable = True
        self.steered = trio.Event()
        self._offered: list[Batch] = []
        self._core, self._lead, self._inbox, self._housekeeping, self._slot = core, lead, inbox, housekeeping, slot
        self._agent, self._window = core.agent(lead.session_key), job.models[0].context_window
        self._ids = lead.session_key, lead.run_id
        self._open_calls: list[ToolCall] = []
        self._attempts_to_fit = 0
        self._squeeze = 1
        self._why_no_room = ""

    # What the runtime uses

    async def prompt(self) -> Prompt:
        self.pulse.beat("model")
        await self._core.ledger.wait_for_ends(self._lead.session_key)
        await self._housekeeping.commit_draft(self.claim)
        least_room = min(SMALLEST_ANSWER_TOKENS, self._window // 8)
        if (room := self._room()) < least_room and not self._attempts_to_fit:
            await self._compact()  # If that fails, the estimate may still be wrong: the provider decides.
            room = self._room()
        messages = model_messages(self.claim.branch, self._agent, self._window // self._squeeze, self._core.clock())
        return Prompt(messages, max(room, least_room) if room < self.job.models[0].max_tokens else None)

    async def make_room(self) -> None:
        self._attempts_to_fit += 1
        if self._attempts_to_fit <= MAX_ATTEMPTS_TO_FIT:
            if not self._why_no_room and await self._compact():
                return
            if any(isinstance(item.message, ToolResult) for item in self.claim.branch.items):
                self._squeeze *= 3  # Tool results are cut in proportion to the window that the view is given.
                return
        advice = self._why_no_room or "The last message alone is too long for it."
        raise ModelError(f"The conversation does not fit the model's window. {advice} Nothing was dropped.", "overflow")

    def show(self, delta: Delta) -> None:
        self.pulse.beat()
        if delta.kind == "text":
            self.reply.feed(delta.text)
        elif delta.kind == "thinking" and self.claim.row.reasoning_level == "stream":
            self._core.ledger.publish(ThinkingDelta(*self._ids, delta.text))

    def take_back(self) -> None:
        self.reply.take_back()

    def add(self, answer: AssistantMessage) -> None:
        self._attempts_to_fit, self._why_no_room = 0, ""
        thoughts = "\n".join(block.thinking for block in answer.content if isinstance(block, Thinking))
        if thoughts and self.claim.row.reasoning_level == "on":
            self._core.ledger.notify(self._lead, f"Reasoning:\n{thoughts}")
        self._append(answer)
        self.replay(answer)

    async def call_tool(self, call: ToolCall) -> None:
        publish = self._core.ledger.publish

        def show(text: str) -> None:
            publish(ToolProgress(*self._ids, call.id, call.name, text))

        self.call_began(call)
        context = self.tool_context(show)
        try:
            result = await self._core.toolbox.call(self.job.tools, call, context)
        finally:
            context.close()
        self.call_ended(call, result.content, result.is_error)

    def call_began(self, call: ToolCall) -> None:
        if not self._slot.is_lent:
            self.pulse.beat("tool")
        self._core.ledger.publish(ToolStarted(*self._ids, call.id, call.name, call.arguments))

    def call_ended(self, call: ToolCall, content: tuple[Text | Image, ...], is_error: bool) -> None:
        self._add_result(call, cap_tool_result(content, self._window), is_error)

    def tool_context(self, show: Callable[[str], None] = lambda _: None) -> CallContext:
        return CallContext(self._core, self._lead, self.claim.row, self._slot, self.pulse, show, self.job.tools)

    @property
    def branch(self) -> Branch:
        return self.claim.branch

    async def save(self, changes: RowChanges | None = None) -> None:
        await self._core.ledger.wait_for_ends(self._lead.session_key)
        await self.claim.commit(changes)
        if not self._open_calls:
            self.consider_housekeeping()

    def take_steering(self, closing: bool = False) -> list[str]:
        if trio.current_effective_deadline() <= trio.current_time():
            return []  # The run has been stopped, and they would end with it.
        batches = self._inbox.take_steering(self._lead)
        texts = [text for batch in batches if (text := self.take_in(batch)) is not None]
        self.steerable = bool(texts) or not closing
        return texts

    async def await_steering(self) -> list[UserMessage]:
        while True:
            due_s = self._inbox.quiet_at_s if self._inbox.can_steer(self._lead) else math.inf
            if trio.current_time() >= due_s:
                self._offered = self._inbox.peek_steering(self._lead)
                return [_user_message(batch) for batch in self._offered]
            self.steered = trio.Event()
            with trio.move_on_at(due_s):
                await self.steered.wait()

    def accept_steering(self) -> None:
        for batch in self._offered:
            if still_waiting := self._inbox.remove(batch.messages):
                self.take_in(Batch(still_waiting, batch.overflow))

    def refuse_steering(self) -> None:
        if self.steerable:
            self.steerable = False
            told = {message.run_id for batch in self._inbox.peek_steering(self._lead) for message in batch.messages}
            for position, message in enumerate(self._inbox, 1):
                if message.run_id in told:
                    self._core.ledger.publish(Queued(message.session_key, message.run_id, position))

    # What the run uses

    def take_in(self, batch: Batch) -> str | None:
        """Returns the text that is added. There is none if the transcript has it all, from before a restart."""
        known = {message.run_id for message in self.taken}
        self.taken += (message for message in batch.messages if message.run_id not in known)
        batch = Batch(tuple(message for message in batch.messages if not self._is_stored(message)), batch.overflow)
        if not batch.messages:
            return None
        first, message = batch.messages[0], _user_message(batch)
        self._core.ledger.publish(MessageAdded(first.session_key, first.run_id, self._append(message), message))
        return batch.text

    def replay(self, message: Message) -> None:
        """Take note of a message of this run that is in the transcript already."""
        if isinstance(message, AssistantMessage):
            self.answers.append(message)
            self.reply.end_answer(text_of(message.content))
            self._open_calls += message.tool_calls
        elif isinstance(message, ToolResult):
            self._open_calls = [call for call in self._open_calls if call.id != message.tool_call_id]

    def fail_open_calls(self, why: str) -> None:
        for call in self._open_calls.copy():
            self._add_result(call, (Text(why),), is_error=True)

    def break_off(self, stop_reason: str, why: str) -> None:
        """End the run in the transcript too, so that recovery does not take it up again."""
        self.fail_open_calls("The run was stopped before this call returned. It may or may not have had its effect.")
        model, unfinished = self.job.models[0], self.reply.unfinished
        ending = AssistantMessage(
            content=(Text(unfinished),) if unfinished else (),
            api=model.api,
            provider=model.provider,
            model=model.id,
            usage=Usage(),
            stop_reason=stop_reason,
            error_message=why,
            timestamp=self._core.clock(),
        )
        try:
            self._append(ending)
        except InvalidRequest:  # Its text is too long to store.
            self._append(structs.replace(ending, content=()))

    def consider_housekeeping(self) -> None:
        if not self._core.runtimes.keeps_context(self.job):
            self._housekeeping.consider(take_snapshot(self.claim, self._lead, self.job))

    def _is_stored(self, message: Inbound) -> bool:
        is_recovered = self._core.ledger.open[message.run_id].origin == "recovered"
        return is_recovered and any(message.run_id in item.run_ids for item in self.claim.branch.items)

    def _room(self) -> int:
        return self._window - context_tokens(self.claim.branch, self.job.overhead_tokens)

    async def _compact(self) -> bool:
        if not self._agent.compaction.enabled:
            self._why_no_room = "Automatic compaction is off: send /compact or /new."
            return False
        try:
            return await self._housekeeping.make_room(self.claim, self._lead, self.job, lambda _: self.pulse.beat())
        except StorageError:
            raise
        except ClawtrioError as error:
            self._why_no_room = f"It could not be summarised: {error}"
            return False

    def _add_result(self, call: ToolCall, content: tuple[Text | Image, ...], is_error: bool) -> None:
        result = ToolResult(call.id, call.name, content, is_error, self._core.clock())
        self._open_calls.remove(call)
        try:
            self._append(result)
        except InvalidRequest as error:  # Only text is cut to size, and images can be too long to store.
            result = structs.replace(result, content=(Text(f"The result was discarded. {error}"),), is_error=True)
            self._append(result)
        self.pulse.beat()
        self._core.ledger.publish(ToolEnded(*self._ids, result))

    def _append(self, message: Message) -> str:
        entry_id, run_ids = new_entry_id(), tuple(taken.run_id for taken in self.taken)
        self.claim.append(
            MessageEntry(entry_id, self.claim.branch.cursor, iso_time(self._core.clock()), message, run_ids)
        )
        return entry_id


def _user_message(batch: Batch) -> UserMessage:
    images = [
        Image(base64.b64encode(image.data).decode(), image.mime_type)
        for message in batch.messages
        for image in message.images
    ]
    first = batch.messages[0]
    content: str | tuple[Text | Image, ...] = (Text(batch.text), *images) if images else batch.text
    return UserMessage(content, first.accepted_at, f"{first.run_id}:user", _provenance(first))


def _provenance(message: Inbound) -> dict[str, str] | None:
    """In OpenClaw's words."""
    if not message.options.background:
        return None
    return {"kind": "inter_session" if message.options.from_session else "internal_system"}
