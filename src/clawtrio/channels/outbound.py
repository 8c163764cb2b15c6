"""All that goes out to chats: typing, drafts while a turn runs, and the replies from the outbox."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Final

import msgspec
import trio

from clawtrio.channels.account import Account
from clawtrio.channels.api import Channel
from clawtrio.channels.reply import RECORD_KIND, Progress, Reply
from clawtrio.channels.splitting import last_paragraph_end
from clawtrio.engine.engine import Engine
from clawtrio.envelope import Inbound, Outgoing, Route
from clawtrio.errors import DeliveryError, StorageError
from clawtrio.events import Accepted, Ended, Event, MessageAdded, Started, TextDelta, TextReset, ToolStarted

log = logging.getLogger("clawtrio.channels")

MIN_BLOCK_CHARS: Final = 400
SWEEP_EVERY_S: Final = 60
TYPING_GAP_S: Final = 0.3


@dataclass(slots=True)
class _Draft:
    """The reply of a running turn."""

    message: Inbound
    reply: Reply
    text: str = ""
    changed: trio.Event = field(default_factory=trio.Event)


class Outbound:
    def __init__(self, engine: Engine, account_for: Callable[[Route], Account | None], nursery: trio.Nursery) -> None:
        self._engine, self._account_for, self._nursery = engine, account_for, nursery
        self._replies: dict[str, Reply] = {}
        self._drafts: dict[str, _Draft] = {}
        """By session, which has one run at a time."""
        self._awaited: dict[Route, dict[str, str]] = {}
        """For each chat in which the bot is typing, the session of each turn that has not ended."""

    async def load(self) -> None:
        for reply_id, stored in (await self._engine.records.all(RECORD_KIND)).items():
            progress = msgspec.convert(stored, Progress)
            if account := self._account_for(progress.route):
                self._replies[reply_id] = Reply(reply_id, progress, account, self._engine.records)

    async def deliver(self, outgoing: Outgoing) -> None:
        """The engine's courier."""
        route = outgoing.route
        account = self._account_for(route)
        if account is None:
            raise DeliveryError(f"{route.channel} has no account {route.account_id!r}")
        reply = self._reply(outgoing.id, route, account)
        try:
            await reply.show(outgoing.text, final=True)
        except Exception as error:
            known = error if isinstance(error, DeliveryError) else DeliveryError("", permanent=True)
            why = account.explain(error)
            (account.undelivered if known.permanent else account.delayed)(route, why)
            raise DeliveryError(why, permanent=known.permanent, retry_after_s=known.retry_after_s) from None
        account.delivered(route)
        if not reply.is_stored:
            self._replies.pop(reply.id, None)

    def hear(self, event: Event) -> None:
        """The engine's listener."""
        draft = self._drafts.get(event.session_key)
        if draft and (event.run_id == draft.message.run_id or (isinstance(event, MessageAdded) and event.run_id)):
            self._follow(draft, event)
        if isinstance(event, Ended):
            for turns in self._awaited.values():
                turns.pop(event.run_id, None)
        elif isinstance(event, Accepted | Started) and (turn := self._engine.turns.handle(event.run_id)):
            self._begin(turn.message, has_started=isinstance(event, Started))

    async def sweep(self) -> None:
        """Forget a reply's messages only when the outbox has, or a crash in between would repeat them all."""
        engine = self._engine
        while True:
            await trio.sleep(SWEEP_EVERY_S)
            for reply in list(self._replies.values()):
                is_waiting = reply.id in engine.delivery.waiting_ids(reply.progress.route)
                if not is_waiting and not engine.turns.handle(reply.id):
                    with suppress(StorageError):
                        if reply.is_stored:
                            await engine.records.put(RECORD_KIND, reply.id, None)
                        self._replies.pop(reply.id, None)

    def _reply(self, reply_id: str, route: Route, account: Account) -> Reply:
        if reply_id not in self._replies:
            self._replies[reply_id] = Reply(reply_id, Progress(route), account, self._engine.records)
        return self._replies[reply_id]

    def _begin(self, message: Inbound, has_started: bool) -> None:
        route = message.route
        account = self._account_for(route)
        if not (route.to and account and account.is_started) or message.command or message.options.background:
            return
        if route not in self._awaited:
            self._nursery.start_soon(self._type, account, route)
        self._awaited.setdefault(route, {})[message.run_id] = message.session_key
        if has_started and account.streaming != "off":
            draft = self._drafts[message.session_key] = _Draft(message, self._reply(message.run_id, route, account))
            self._nursery.start_soon(self._stream, draft)

    def _follow(self, draft: _Draft, event: Event) -> None:
        match event:
            case TextDelta():
                draft.text += event.text
            case TextReset():
                draft.text = event.text
            case MessageAdded() if draft.text:  # A steer: what answers it belongs below it in the chat.
                draft.reply.break_after(draft.text)
            case ToolStarted() if draft.text and draft.reply.account.streaming == "block":
                draft.reply.break_after(draft.text)
            case Ended():
                draft.reply.is_complete = True
                del self._drafts[event.session_key]
                if event.outcome.status == "silent":  # It may have begun otherwise, and started over.
                    self._nursery.start_soon(self._show, draft.reply, "", True)
            case _:
                return
        draft.changed.set()

    async def _stream(self, draft: _Draft) -> None:
        reply, route, delivery = draft.reply, draft.message.route, self._engine.delivery
        while not reply.is_complete:
            await draft.changed.wait()
            await trio.sleep(reply.account.channel.edit_every_s(route))  # A quick answer needs no draft.
            draft.changed = trio.Event()
            if reply.is_complete or not await self._permits(draft.message.session_key, route):
                continue
            if delivery.waiting_ids(route):  # A draft does not overtake an earlier reply.
                draft.changed.set()
            elif not await self._show(reply, _ready_text(draft), False):
                return  # The whole reply still comes through the outbox.

    async def _show(self, reply: Reply, text: str, final: bool) -> bool:
        """False if it is no use trying again."""
        try:
            await reply.show(text, final=final)
        except Exception as error:
            log.info("A draft was not shown on %s: %s", reply.account.name, reply.account.explain(error))
            return isinstance(error, DeliveryError) and not error.permanent
        return True

    async def _type(self, account: Account, route: Route) -> None:
        turns = self._awaited[route]
        while turns:
            try:
                await self._keep_typing(account.channel, route, turns)
            except Exception as error:
                log.debug("No typing on %s: %s", account.name, account.explain(error))
                await trio.sleep(getattr(error, "retry_after_s", None) or account.channel.typing_lasts_s)
        del self._awaited[route]

    async def _keep_typing(self, channel: Channel, route: Route, turns: dict[str, str]) -> None:
        """A reply ends a service's indicator, so it is renewed soon after each turn that leaves others waiting."""
        has_typed = False
        while turns:
            run_id, session_key = next(iter(turns.items()))
            if await self._permits(session_key, route) and turns:
                has_typed = True
                await channel.typing(route)
            if turn := self._engine.turns.handle(run_id):
                with trio.move_on_after(channel.typing_lasts_s - 1):
                    await turn.outcome()
            await trio.sleep(TYPING_GAP_S if turns else 0)
        if has_typed:
            await channel.stop_typing(route)

    async def _permits(self, session_key: str, route: Route) -> bool:
        try:
            return await self._engine.delivery.permits(session_key, route)
        except StorageError:
            return False


def _ready_text(draft: _Draft) -> str:
    """All of a preview, but of blocks only those that are complete."""
    reply, text = draft.reply, draft.text
    if reply.account.streaming == "partial":
        return text
    shown = reply.last_break(text)
    if end := last_paragraph_end(text[shown:], MIN_BLOCK_CHARS):
        shown += end
        reply.break_after(text[:shown])
    return text[:shown]
