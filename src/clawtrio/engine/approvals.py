"""Commands that wait for the owner's yes or no."""

from __future__ import annotations

import secrets

import trio
from msgspec import Struct

from clawtrio.clock import Clock
from clawtrio.engine.ledger import Ledger
from clawtrio.envelope import OWNER, Inbound, Sender
from clawtrio.errors import InvalidRequest
from clawtrio.events import ApprovalAsked, ApprovalSettled


class _Question(Struct):
    asked: ApprovalAsked
    answered: trio.Event
    allowed: bool = False


class Approvals:
    def __init__(self, ledger: Ledger, clock: Clock, timeout_s: float) -> None:
        self._ledger, self._clock, self._timeout_s = ledger, clock, timeout_s
        self._questions: dict[str, _Question] = {}

    def pending(self) -> list[ApprovalAsked]:
        return [question.asked for question in self._questions.values()]

    def answer(self, approval_id: str, allow: bool, *, by: Sender = OWNER) -> None:
        if not by.approver:
            raise InvalidRequest("Only the owner can approve a command.")
        question = self._questions.pop(approval_id.lower(), None)
        if question is None:
            raise InvalidRequest(f"Nothing waits for the approval {approval_id!r}. It may have expired.")
        question.allowed = allow
        question.answered.set()

    async def _ask(self, message: Inbound, action: str, even_in_background: bool = False) -> bool:
        approval_id, expires_at = secrets.token_hex(4), self._clock() + int(self._timeout_s * 1000)
        asked = ApprovalAsked(message.session_key, message.run_id, approval_id, action, expires_at)
        question = self._questions[approval_id] = _Question(asked, trio.Event())
        try:
            self._ledger.publish(asked)
            text = f"Approval needed:\n{action}\nAnswer /approve {approval_id} or /approve {approval_id} deny."
            self._ledger.notify(message, text, even_in_background)
            with trio.move_on_after(self._timeout_s):
                await question.answered.wait()
            return question.allowed
        finally:
            self._questions.pop(approval_id, None)
            self._ledger.publish(ApprovalSettled(message.session_key, message.run_id, approval_id, question.allowed))
