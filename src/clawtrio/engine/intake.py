"""The one way in: a message is checked, journaled, acknowledged, and then queued or answered as a command."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Final

import msgspec
import trio
from msgspec import structs

from clawtrio.engine.aside import Aside
from clawtrio.engine.choices import checked_level, rules_for
from clawtrio.engine.commands.call import Call, Command, Forward
from clawtrio.engine.commands.table import find_command
from clawtrio.engine.core import Core
from clawtrio.engine.session import BusySessions, Session
from clawtrio.engine.sessions import Sessions
from clawtrio.engine.turn import Turn
from clawtrio.envelope import Inbound, Outcome, QueueOptions, Route, Sender, TurnOptions
from clawtrio.errors import ClawtrioError, InvalidRequest, Unavailable
from clawtrio.events import Accepted, Ended
from clawtrio.queue.directive import find_directive
from clawtrio.queue.line import Place
from clawtrio.queue.stop_words import means_stop
from clawtrio.storage.rows import SessionRow

log = logging.getLogger("clawtrio.engine")

MAX_TEXT_CHARS: Final = 4_000_000
MAX_IMAGE_BYTES: Final = 20 * 2**20
MAX_RUN_ID_CHARS: Final = 512


def interpret(message: Inbound, reset_triggers: Sequence[str], session_is_busy: bool) -> Inbound:
    """Mark a command as one, and move a directive out of the text."""
    text = message.text
    if session_is_busy and means_stop(text):
        return structs.replace(message, text="/stop", command=True)
    found = find_command(text, reset_triggers)
    if found and found[0].name == "steer" and found[1]:
        return structs.replace(message, text=found[1], queue=QueueOptions(mode="steer"))
    if message.sender.owner and (not found or found[0].name == "queue"):
        with suppress(InvalidRequest):  # At the start of a message the command reports it. Elsewhere it is prose.
            directive = find_directive(text)
            if directive and directive.rest and directive.options != QueueOptions():
                return structs.replace(message, text=directive.rest, queue=directive.options)
    return structs.replace(message, command=True) if found else message


class Intake:
    def __init__(self, core: Core, busy: BusySessions, sessions: Sessions) -> None:
        self._core, self._busy, self._sessions = core, busy, sessions

    def post(self, message: Inbound, commands: bool) -> Turn:
        core, message = self._core, _well_typed(message)
        self._check(message)
        if twin := core.ledger.open.get(message.run_id):
            check_same_session(message, twin.session_key)
            return twin
        if commands and not message.options.background:
            message = interpret(message, core.config.session.reset_triggers, self._has_turns(message.session_key))
        if len(core.ledger.open) >= core.config.own.max_pending and not message.command:
            raise Unavailable(f"{core.config.own.max_pending:,} messages are waiting already (the maxPending setting).")
        session = self._busy.wake(message.session_key)
        turn = core.ledger.open[message.run_id] = Turn(message)
        session.spawn(partial(self._admit, session, turn, session.line.join()))
        return turn

    async def recover(self) -> None:
        """Queue again, in their order, the messages that had no outcome when the engine last stopped."""
        core = self._core
        for message in await core.storage.pending():
            core.ledger.open[message.run_id] = Turn(message, "recovered")
            core.ledger.publish(Accepted(message.session_key, message.run_id, message))
            await self._restore(message)

    async def _restore(self, message: Inbound) -> None:
        core = self._core
        try:
            if message.command:
                raise Unavailable("The gateway stopped during this command. Send it again.")
            row = await core.storage.row(core.key(message.session_key))
            self._busy.wake(message.session_key).restore(message, rules_for(core, message, row))
        except ClawtrioError as error:
            await core.ledger.end([message], "failed", reason=str(error))

    def _has_turns(self, key: str) -> bool:
        busy = self._busy.by_key.get(key)
        return bool(busy and busy.has_turns)

    def _check(self, message: Inbound) -> None:
        if not message.text.strip() and not message.images:
            raise InvalidRequest("The message is empty.")
        if len(message.text) > MAX_TEXT_CHARS:
            raise InvalidRequest(f"A message may have {MAX_TEXT_CHARS:,} characters at most.")
        if sum(len(image.data) for image in message.images) > MAX_IMAGE_BYTES:
            raise InvalidRequest(f"The images of a message may take {MAX_IMAGE_BYTES >> 20} MB at most.")
        if not 0 < len(message.run_id) <= MAX_RUN_ID_CHARS or not message.run_id.isprintable():
            raise InvalidRequest(f"A run id is printable text of 1 to {MAX_RUN_ID_CHARS} characters.")
        if message.options.timeout_s is not None and not message.options.timeout_s > 0:
            raise InvalidRequest("A timeout is more than zero.")
        if message.options.model:
            self._core.models.resolve(message.options.model, self._core.agent(message.session_key))
        checked_level("thinkingLevel", message.options.thinking)

    async def _admit(self, session: Session, turn: Turn, place: Place) -> None:
        core = self._core
        async with place:
            try:
                row = await core.storage.row(session.key)
                if not session.has_turns and not turn.message.command:  # While the journal syncs, not after.
                    session.spawn(partial(core.prompts.look, core.agent(session.key)))
                if not await self._journal(turn, row):
                    return
            except ClawtrioError as error:
                core.ledger.refuse(turn, error)
                return
            await self._dispatch(session, turn, row)

    async def _dispatch(self, session: Session, turn: Turn, row: SessionRow | None) -> None:
        core, message = self._core, turn.message
        found = find_command(message.text, core.config.session.reset_triggers) if message.command else None
        if found is None:
            await session.enqueue(message, rules_for(core, message, row))
            return
        command, arguments = found
        answer = partial(self._answer, turn, command, Call(core, self._sessions, session, message, arguments, row))
        if command.slow:
            session.run_aside(Aside(message, answer))
        else:
            await answer()

    async def _journal(self, turn: Turn, row: SessionRow | None) -> bool:
        """False if the run id has had its outcome, which the turn then repeats."""
        message, ledger = turn.message, self._core.ledger
        if row and row.archived_at:
            raise InvalidRequest(f"The session {row.key} is archived.")
        known = ledger.unwritten.get(message.run_id) or await self._core.storage.accept(message)
        if isinstance(known, Outcome):
            self._repeat(turn, known)
            return False
        ledger.publish(Accepted(message.session_key, message.run_id, message))
        return True

    def _repeat(self, turn: Turn, outcome: Outcome) -> None:
        check_same_session(turn.message, outcome.session_key)
        turn.origin = "repeated"
        self._core.ledger.open.pop(turn.run_id)._record(Ended(turn.session_key, turn.run_id, outcome))

    async def _answer(self, turn: Turn, command: Command, call: Call) -> None:
        core, message = self._core, turn.message
        try:
            if not command.is_open_to(message):
                raise InvalidRequest(f"/{command.name} needs the rights of the {command.access}.")
            result = await command.run(call)
            if isinstance(result, Forward):
                forwarded = structs.replace(message, text=result.text, command=False)
                rules = rules_for(core, forwarded, await core.storage.row(message.session_key))
                await core.storage.amend(forwarded)
                turn.message = forwarded
                await call.session.enqueue(forwarded, rules)
                return
        except Exception as error:
            if not isinstance(error, ClawtrioError):
                log.exception("The command /%s failed", command.name)
            ending = partial(core.ledger.end, [message], "failed", reason=core.config.redact(str(error)))
        else:
            ending = partial(core.ledger.end, [message], "answered", text=result)
        with trio.CancelScope(shield=True):
            await ending()


def _well_typed(message: Inbound) -> Inbound:
    """The journal would take a wrong value, such as a number for an id, and be unable to read it after a restart."""
    for name, kind in (("sender", Sender), ("route", Route), ("options", TurnOptions), ("queue", QueueOptions)):
        if not isinstance(getattr(message, name), kind):
            raise InvalidRequest(f"`{name}` must be a clawtrio.{kind.__name__}.")
    try:
        return msgspec.convert(msgspec.to_builtins(message, builtin_types=(bytes, bytearray, memoryview)), Inbound)
    except (TypeError, msgspec.ValidationError) as error:
        raise InvalidRequest(f"The message cannot be stored: {error}") from None


def check_same_session(message: Inbound, known_key: str) -> None:
    if known_key != message.session_key:
        raise InvalidRequest(f"The run id {message.run_id!r} has been used in another session.")
