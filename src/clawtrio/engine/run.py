"""One run: from its wait for a lane to the commit of its outcomes."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from typing import Final, Literal

import trio
from msgspec import Struct, structs

from clawtrio.engine.choices import is_verbose, job_for
from clawtrio.engine.conversation import LiveConversation
from clawtrio.engine.core import Core
from clawtrio.engine.housekeeping import Housekeeping
from clawtrio.engine.resets import fields_after_reset, has_expired, reset_policy
from clawtrio.engine.results import Ending, first_fields, outcomes_of, row_after_run
from clawtrio.engine.supervision import marking
from clawtrio.envelope import Inbound, Outcome, Outgoing
from clawtrio.errors import ClawtrioError, InvalidRequest, LimitReached, StorageError
from clawtrio.events import Queued, SessionChanged, Started
from clawtrio.messages import AssistantMessage
from clawtrio.queue.batch import Batch
from clawtrio.queue.inbox import Inbox
from clawtrio.storage.api import Claim

log = logging.getLogger("clawtrio.engine")

StopReason = Literal["user", "interrupt", "reset", "timeout", "stalled"]

MAX_RESUMES: Final = 3
NOTABLE_WAIT_MS: Final = 2000
AT_ONCE_S: Final = 0.05
"""A run that begins this soon after its message uses the workspace as it was read while that was journaled."""
_RIGHTS_LOST: Final = "The sender no longer has the rights with which this message was accepted."
_INTERRUPTED_CALL: Final = (
    "This call was interrupted by a restart. It may have had its effect: check before repeating it."
)


class Conclusion(Struct, frozen=True):
    outcomes: Sequence[Outcome]
    outbox: Sequence[Outgoing]


class Run:
    def __init__(self, core: Core, batch: Batch, inbox: Inbox, housekeeping: Housekeeping, was_idle: bool) -> None:
        self.conversation: LiveConversation | None = None
        self.stop_reason: StopReason | None = None
        self.ended = trio.Event()
        self.slot = core.lanes.slot(batch.messages[0].options.lane)
        self._core, self._batch, self._inbox, self._housekeeping = core, batch, inbox, housekeeping
        self._was_idle = was_idle
        self._scope = trio.CancelScope()
        self._concluding = False

    @property
    def lead(self) -> Inbound:
        """The message under whose run id the reply goes out."""
        return self._batch.messages[0]

    @property
    def messages(self) -> Sequence[Inbound]:
        return (self.conversation and self.conversation.taken) or self._batch.messages

    @property
    def is_active(self) -> bool:
        """A run that waits for its lane is not active, and is not timed."""
        return self.conversation is not None

    @property
    def is_open(self) -> bool:
        return not self.stop_reason and not self._concluding

    @property
    def is_steerable(self) -> bool:
        return self.is_open and (self.conversation.steerable if self.conversation else self.slot.is_near)

    def stop(self, reason: StopReason) -> bool:
        """The only way to stop a run. False if it is too late."""
        if self._concluding and not self.stop_reason:
            return False
        if self.conversation and not self.stop_reason:
            self.conversation.pulse.beat("stopping")
        self.stop_reason = self.stop_reason or reason
        self._scope.shield = True  # So that it ends as stopped, and not as pending, if a shutdown follows.
        self._scope.cancel()
        return True

    def withdraw(self, message: Inbound) -> bool:
        """Take one message out of a batch that has not begun and has others in it."""
        rest = tuple(other for other in self._batch.messages if other is not message)
        if self.is_active or not self.is_open or not rest:
            return False
        self._batch = structs.replace(self._batch, messages=rest)
        return True

    async def execute(self) -> Conclusion:
        """Cancelled from outside, as at shutdown, it leaves its messages pending."""
        ending = Ending("answered")
        async with AsyncExitStack() as held:
            try:
                with self._scope:
                    ending = await self._attempt(held)
            except BaseException:  # From a batch of tools, cancellation comes as a group.
                self._concluding = True
                await self._suspend()
                raise
            if self._scope.cancelled_caught or self.stop_reason:
                self.stop_reason = self.stop_reason or "timeout"
                ending = Ending("aborted", self.stop_reason)
            self._concluding = True
            with trio.CancelScope(shield=True):
                conclusion = await self._conclude(ending)
        return conclusion

    async def give_up(self) -> Conclusion:
        """The last resort when `execute` itself has failed: its messages still get their outcome."""
        ending = Ending("failed", "An internal error ended this turn. The log has the details.")
        outcomes = outcomes_of(self._core.ledger, self.messages, ending, None)
        return Conclusion(outcomes, await self._core.ledger.store(outcomes))

    async def _attempt(self, held: AsyncExitStack) -> Ending:
        try:
            await self._take_lane(held)
            await self._core.ledger.require_stored(self.lead.session_key)
            claim = await held.enter_async_context(self._core.storage.claim(*first_fields(self.lead)))
            if self._core.ledger.open[self.lead.run_id].origin == "recovered":
                return await self._resume(claim)
            await self._roll_over(claim)
            conversation = await self._begin(claim)
            conversation.take_in(self._batch)
            return await self._converse(conversation)
        except ClawtrioError as error:
            return Ending("failed", self._core.config.redact(str(error)))
        except Exception as error:
            log.exception("Run %s of %s failed", self.lead.run_id, self.lead.session_key)
            return Ending("failed", self._core.config.redact(f"{type(error).__name__}: {error}"))

    async def _take_lane(self, held: AsyncExitStack) -> None:
        if not self._core.unpaused.is_set():
            await self._core.unpaused.wait()
        if self._was_idle and not self._core.lanes.has_room(self.slot.lane):
            self._core.ledger.publish(Queued(self.lead.session_key, self.lead.run_id, 1))
        await held.enter_async_context(self.slot)

    async def _roll_over(self, claim: Claim) -> None:
        """Only a person's message to an idle session does this, so a conversation in progress is never cut."""
        lead = self.lead
        lasting = self._core.runtimes.holds_session(claim.row)
        policy = reset_policy(self._core.config.session, lead.session_key, lead.route.channel, lasting)
        if self._was_idle and not lead.options.background and has_expired(claim.row, policy, lead.accepted_at):
            self._housekeeping.cancel()
            await claim.restart(fields_after_reset(claim.row, keep_choices=False))
            self._core.ledger.publish(SessionChanged(lead.session_key, "", "reset"))

    async def _begin(self, claim: Claim) -> LiveConversation:
        core = self._core
        if mark := marking(claim.row, claim.branch.items, self.lead):  # What joins it has its rights and options.
            await claim.commit(mark)
        arrived_s = core.ledger.open[self.lead.run_id].arrived_s
        at_once = self._was_idle and trio.current_time() - arrived_s < AT_ONCE_S
        job = await job_for(core, self.lead, claim.row, arrived_s if at_once else math.inf)
        await trio.lowlevel.checkpoint_if_cancelled()
        lead, agent = self.lead, core.agent(self.lead.session_key)
        self.conversation = LiveConversation(core, claim, job, lead, self._inbox, self._housekeeping, self.slot)
        self._scope.relative_deadline = lead.options.timeout_s or agent.timeout_seconds
        waited_ms = round((trio.current_time() - core.ledger.open[lead.run_id].arrived_s) * 1000)
        core.ledger.publish(Started(lead.session_key, lead.run_id, waited_ms))
        if waited_ms >= NOTABLE_WAIT_MS:
            log.info("Run %s of %s was queued for %dms", lead.run_id, lead.session_key, waited_ms)
            if is_verbose(agent, claim.row):
                core.ledger.notify(lead, f"⏳ This message was queued for {waited_ms}ms.")
        return self.conversation

    async def _converse(self, conversation: LiveConversation) -> Ending:
        await self._core.runtimes.run(conversation.job, conversation)
        return Ending("answered")

    async def _resume(self, claim: Claim) -> Ending:
        """Carry on with a message from before a restart, from wherever the transcript shows that it got to."""
        earlier = [item for item in claim.branch.items if self.lead.run_id in item.run_ids]
        ending, taken_ids = (_stored_ending(earlier[-1].message), earlier[-1].run_ids) if earlier else (None, ())
        if not earlier:
            await self._roll_over(claim)
        has_ended = ending and all(message.run_id in taken_ids for message in self._batch.messages)
        refusal = None if has_ended else await self._permit_resume(taken_ids)
        if refusal and not earlier:
            raise refusal
        conversation = await self._begin(claim)
        if earlier:
            conversation.taken += (message for message in self._batch.messages if message.run_id in taken_ids)
            conversation.taken += self._inbox.remove(self._inbox.find(taken_ids))
            for item in earlier:
                conversation.replay(item.message)
            conversation.fail_open_calls(_INTERRUPTED_CALL)
        if conversation.take_in(self._batch) is not None:
            ending = None
        if refusal:
            raise refusal
        return ending or await self._converse(conversation)

    async def _permit_resume(self, taken_ids: Sequence[str]) -> ClawtrioError | None:
        lead = self.lead
        if lead.resumes >= MAX_RESUMES:
            return LimitReached(f"The gateway went down during this turn {MAX_RESUMES + 1} times, so it was given up.")
        await self._core.storage.amend(structs.replace(lead, resumes=lead.resumes + 1))
        behind = (message for message in self._inbox.newly_restored() if message.run_id not in taken_ids)
        barred = self._inbox.remove(filter(self._has_lost_rights, behind))
        await self._core.ledger.end(barred, "failed", reason=_RIGHTS_LOST)  # They could steer this run.
        if any(map(self._has_lost_rights, (*self._batch.messages, *self._inbox.find(taken_ids)))):
            return InvalidRequest(_RIGHTS_LOST)
        return None

    def _has_lost_rights(self, message: Inbound) -> bool:
        check = self._core.rights_checks.get(message.sender.id.partition(":")[0])
        if check is None or self._core.ledger.open[message.run_id].origin != "recovered":
            return False
        sender = check(message)
        return sender is None or (message.sender.owner and not sender.owner)

    async def _suspend(self) -> None:
        """An orderly shutdown keeps the tool results that there are, and does not count as a crash."""
        with trio.CancelScope(shield=True), suppress(StorageError):
            if self.conversation and self.conversation.claim.unsaved:
                await self._core.ledger.wait_for_ends(self.lead.session_key)
                await self.conversation.claim.commit()
            if self._core.ledger.open[self.lead.run_id].origin == "recovered":
                await self._core.storage.amend(self.lead)

    async def _conclude(self, ending: Ending) -> Conclusion:
        core, conversation = self._core, self.conversation
        if conversation and not ending.is_stored:
            await self._break_off(conversation, ending)
        outcomes = outcomes_of(core.ledger, self.messages, ending, conversation)
        if conversation:
            await core.ledger.wait_for_ends(self.lead.session_key)
            claim = conversation.claim
            outbox = core.delivery.replies(list(zip(self.messages, outcomes, strict=True)), claim.row)
            try:
                await claim.commit(row_after_run(conversation, ending, core.clock()), outcomes, outbox)
            except StorageError as error:
                if ending.status != "aborted":  # An abort has been carried out, stored or not.
                    outcomes = outcomes_of(core.ledger, self.messages, Ending("failed", str(error)), conversation)
            else:
                if ending.status == "answered":
                    conversation.consider_housekeeping()
                return Conclusion(outcomes, outbox)
        return Conclusion(outcomes, await core.ledger.store(outcomes))

    async def _break_off(self, conversation: LiveConversation, ending: Ending) -> None:
        if ending.status == "aborted":
            await self._core.toolbox.stop(self.lead.run_id)
            for name in self._core.toolbox.abandoned(self.lead.run_id):
                self._core.ledger.notify(self.lead, f"The tool {name} was abandoned, and its result will be discarded.")
            conversation.break_off("aborted", ending.reason or "")
        elif ending.status == "failed":
            conversation.break_off("error", ending.reason or "")


def _stored_ending(last: object) -> Ending | None:
    """How a run ended, if its last entry says that it did."""
    if not isinstance(last, AssistantMessage) or last.tool_calls or last.stop_reason == "toolUse":
        return None
    if last.stop_reason in ("aborted", "error"):
        return Ending("aborted" if last.stop_reason == "aborted" else "failed", last.error_message, is_stored=True)
    return Ending("answered", is_stored=True)
