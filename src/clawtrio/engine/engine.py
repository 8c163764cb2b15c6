"""The engine, as an embedding program, the gateway and the channels all use it."""

from __future__ import annotations

import inspect
import logging
import uuid
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any

import trio

from clawtrio.engine.core import Core, RightsCheck
from clawtrio.engine.delivery import Courier
from clawtrio.engine.intake import Intake
from clawtrio.engine.ledger import Listener
from clawtrio.engine.nodes import Nodes
from clawtrio.engine.run import StopReason
from clawtrio.engine.session import BusySessions
from clawtrio.engine.sessions import Sessions
from clawtrio.engine.turn import Turn
from clawtrio.engine.turns import Turns
from clawtrio.envelope import OWNER, Attachment, Inbound, QueueOptions, Route, Sender, TurnOptions
from clawtrio.errors import ClawtrioError, InvalidRequest
from clawtrio.jsontext import well_formed
from clawtrio.queue.lanes import LaneState
from clawtrio.tools.api import Tool

log = logging.getLogger("clawtrio.engine")


class Engine:
    """Made by `open_engine`."""

    def __init__(self, core: Core) -> None:
        self._core, self._busy = core, BusySessions(core)
        self.config, self.clock = core.config, core.clock
        self.sessions, self.turns = Sessions(core, self._busy), Turns(core, self._busy)
        self.approvals, self.models, self.records = core.approvals, core.models, core.storage.records
        self.delivery, self.nodes = core.delivery, Nodes()
        self._intake = Intake(core, self._busy, self.sessions)

    @property
    def uptime_s(self) -> float:
        return trio.current_time() - self._core.started_s

    def post(
        self,
        session_key: str,
        text: str,
        *,
        run_id: str | None = None,
        images: Sequence[Attachment] = (),
        sender: Sender = OWNER,
        route: Route | None = None,
        options: TurnOptions | None = None,
        queue: QueueOptions | None = None,
        commands: bool = True,
    ) -> Turn:
        """Give a message its place in its session's order, at once. It is safe only after `await turn.accepted()`.

        A `run_id` that is known runs nothing: the turn that is returned is the earlier one, or repeats its outcome.
        With `commands=False` the text goes to the model even if it looks like `/new`, `/queue` or "stop".
        """
        message = Inbound(
            run_id=uuid.uuid4().hex if run_id is None else run_id,
            session_key=self._core.key(session_key),
            text=well_formed(text) if isinstance(text, str) else text,  # The intake refuses what is not.
            accepted_at=self.clock(),
            sender=sender,
            route=route or Route(),
            images=tuple(images),
            options=options or TurnOptions(),
            queue=queue or QueueOptions(),
        )
        return self._intake.post(message, commands)

    async def submit(
        self,
        session_key: str,
        text: str,
        *,
        run_id: str | None = None,
        images: Sequence[Attachment] = (),
        sender: Sender = OWNER,
        route: Route | None = None,
        options: TurnOptions | None = None,
        queue: QueueOptions | None = None,
        commands: bool = True,
    ) -> Turn:
        """`post`, returning once the message is on disk. From then on it will have an outcome, even across a crash."""
        turn = self.post(
            session_key,
            text,
            run_id=run_id,
            images=images,
            sender=sender,
            route=route,
            options=options,
            queue=queue,
            commands=commands,
        )
        await turn.accepted()
        return turn

    async def abort(
        self, session_key: str, run_id: str | None = None, *, by: Sender = OWNER, reason: StopReason = "user"
    ) -> list[str]:
        """Stop one turn, or all of a session's that `by` may stop. Returns their run ids, the queued ones first.

        By then the model's socket is closed, the tools' processes are gone and the outcomes are stored.
        """
        async with self.sessions._in_line(session_key) as session:
            return await session.abort(by, run_id, reason)

    def note_stop(self, kind: str, record_id: str) -> None:
        """For a listener that hears of a stop: store a record before the abort or the reset is reported."""

        async def store() -> None:
            try:
                await self.records.put(kind, record_id, True)
            except ClawtrioError as error:
                log.warning("The stop of %s could not be stored: %s", record_id, error)
            finally:
                self._core.stop_notes.remove(stored)
                stored.set()

        self._core.nursery.start_soon(store)
        self._core.stop_notes.append(stored := trio.Event())

    def listen(self, listener: Listener, *, own: bool = False) -> AbstractContextManager[None]:
        """Call `listener` with every event of every session, for the length of a `with` block. It must not block.

        With `own` it hears nothing of what other nodes of a shared database run.
        """
        if inspect.iscoroutinefunction(listener):
            raise InvalidRequest("A listener cannot be an async function. Have it start a task, or use turn.events().")
        return self._core.ledger.listening(listener, own=own)

    def lane(self, name: str) -> AbstractAsyncContextManager[None]:
        """Hold a place in a lane for work of your own. A lane that is not configured has room for one."""
        return self._core.lanes.slot(name)

    def lanes(self) -> list[LaneState]:
        return self._core.lanes.states()

    def add_tool(self, tool: Tool | Callable[..., Any]) -> None:
        self._core.toolbox.add(tool)

    def add_channel(self, name: str, courier: Courier, *, debounce_ms: int | None = None) -> None:
        """Have replies whose route names this channel handed to `courier`, at least once and in order."""
        self.delivery.add_courier(name, courier)
        if debounce_ms is not None:
            self._core.channel_debounce_ms[name] = debounce_ms

    def check_rights(self, sender_kind: str, check: RightsCheck) -> None:
        """Before a turn from before a restart runs, ask `check` about senders whose id begins `<sender_kind>:`."""
        self._core.rights_checks[sender_kind] = check

    def still_has_rights(self, sender: Sender, session_key: str, route: Route) -> bool:
        """Ask the check of `check_rights` about a sender who has left work for later."""
        check = self._core.rights_checks.get(sender.id.partition(":")[0])
        message = Inbound(run_id="", session_key=session_key, text="", accepted_at=0, sender=sender, route=route)
        now = check(message) if check else sender
        return now is not None and now.owner >= sender.owner

    def start(self) -> None:
        """Let turns run. Needed only after `open_engine(paused=True)`."""
        self._core.unpaused.set()
