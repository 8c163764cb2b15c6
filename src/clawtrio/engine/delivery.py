"""Drains the outbox to chat services: in order within a chat, and no chat waits for another."""

from __future__ import annotations

import logging
import uuid
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from typing import Final

import trio

from clawtrio.config.sessions import SendPolicy
from clawtrio.engine.send_policy import may_send
from clawtrio.envelope import TOOK_TOO_LONG, Inbound, Outcome, Outgoing, Route
from clawtrio.errors import DeliveryError, InvalidRequest, StorageError
from clawtrio.storage.api import Storage
from clawtrio.storage.rows import SessionRow

log = logging.getLogger("clawtrio.delivery")

Courier = Callable[[Outgoing], Awaitable[None]]
"""Hands a reply to a service, or raises `DeliveryError`."""

MAX_ATTEMPTS: Final = 300
MAX_PAUSE_S: Final = 300  # Together, about a day.
MAX_REFUSALS: Final = 1000


class Delivery:
    def __init__(self, storage: Storage, policy: SendPolicy, nursery: trio.Nursery) -> None:
        self._storage, self._policy, self._nursery = storage, policy, nursery
        self._couriers: dict[str, Courier] = {}
        self._chats: dict[Route, deque[Outgoing]] = {}
        self._notice_ids: set[str] = set()
        self.refusals: dict[str, str] = {}
        """Why the latest replies that were given up on were not taken, by their ids."""

    @property
    def waiting(self) -> int:
        return sum(map(len, self._chats.values()))

    def waiting_ids(self, route: Route) -> list[str]:
        """What the outbox holds for a chat. A reply has the id of its run."""
        return [outgoing.id for outgoing in self._chats.get(route, ())]

    async def permits(self, session_key: str, route: Route) -> bool:
        """Whether the send policy lets a session be heard on a route just now."""
        return may_send(self._policy, session_key, route.channel, await self._storage.row(session_key))

    @property
    def channels(self) -> Collection[str]:
        return self._couriers.keys()

    def add_courier(self, channel: str, courier: Courier) -> None:
        """Replies for a channel wait on disk until it has a courier."""
        if channel in self._couriers:
            raise InvalidRequest(f"The channel {channel!r} has a courier already.")
        self._couriers[channel] = courier
        for route in self._chats:
            if route.channel == channel:
                self._nursery.start_soon(self._drain, route)

    async def send(self, session_key: str, route: Route, text: str, outgoing_id: str = "") -> None:
        """Put a message that answers no turn in the outbox."""
        outbox = [Outgoing(id=outgoing_id or uuid.uuid4().hex, session_key=session_key, route=route, text=text)]
        await self._storage.settle((), outbox)
        self.take(outbox)

    def send_notice(self, about: Inbound, text: str) -> None:
        """A notice is stale after a restart, so it is not stored. The send policy holds for it as for a reply."""
        if about.route.to and about.route.channel in self._couriers:
            self._notice_ids.add(notice_id := uuid.uuid4().hex)
            self.take([Outgoing(id=notice_id, session_key=about.session_key, route=about.route, text=text)])

    def replies(self, ended: Sequence[tuple[Inbound, Outcome]], row: SessionRow | None) -> list[Outgoing]:
        return [
            Outgoing(id=message.run_id, session_key=message.session_key, route=message.route, text=text)
            for message, outcome in ended
            if message.route.to
            and (text := _words_for(message, outcome))
            and (message.command or may_send(self._policy, message.session_key, message.route.channel, row))
        ]

    def take(self, outbox: Sequence[Outgoing]) -> None:
        for outgoing in outbox:
            chat = self._chats.setdefault(outgoing.route, deque())
            chat.append(outgoing)
            if len(chat) == 1 and outgoing.route.channel in self._couriers:
                self._nursery.start_soon(self._drain, outgoing.route)

    async def _drain(self, route: Route) -> None:
        chat = self._chats[route]
        while chat:
            outgoing = chat[0]
            with suppress(StorageError):  # A reply is then sent again after a restart.
                if outgoing.id not in self._notice_ids:
                    await self._offer(outgoing)
                    await self._storage.delivered(outgoing.id)
                elif await self.permits(outgoing.session_key, route):
                    await self._offer(outgoing)
            self._notice_ids.discard(chat.popleft().id)
        del self._chats[route]

    async def _offer(self, outgoing: Outgoing) -> None:
        refusal = "The courier failed."
        for attempt in range(MAX_ATTEMPTS):
            try:
                await self._couriers[outgoing.route.channel](outgoing)
                return
            except DeliveryError as error:
                log.warning("%s did not take reply %s: %s", outgoing.route.channel, outgoing.id, error)
                refusal = str(error)
                if error.permanent:
                    break
                await trio.sleep(error.retry_after_s or min(2**attempt, MAX_PAUSE_S))
            except Exception:
                log.exception("The courier of %s failed", outgoing.route.channel)
                break
        log.error("Gave up on reply %s of session %s", outgoing.id, outgoing.session_key)
        self.refusals[outgoing.id] = refusal
        if len(self.refusals) > MAX_REFUSALS:
            del self.refusals[next(iter(self.refusals))]


def _words_for(message: Inbound, outcome: Outcome) -> str:
    if outcome.answered_by:
        return ""
    if outcome.status == "answered":
        return outcome.text
    if message.options.quiet_failure:
        return ""
    if outcome.status == "failed":
        # A provider's error can describe the owner's account.
        reason = outcome.reason if message.sender.owner or message.command else "Please try again later."
        return f"⚠️ No answer. {reason}"
    if outcome.reason == "overflow":
        return f"⚠️ The queue was full, so this message was dropped: {message.text[:80]}"
    if outcome.reason in TOOK_TOO_LONG:
        return "⚠️ No answer: the run took too long and was stopped."
    return ""
