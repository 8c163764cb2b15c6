"""Finds sessions that take long or have stopped moving, says so, and frees them."""

from __future__ import annotations

import logging
from typing import Final, Literal

import trio
from msgspec import Struct

from clawtrio.config.sessions import Diagnostics
from clawtrio.engine.conversation import LiveConversation
from clawtrio.engine.core import Core
from clawtrio.engine.pulse import Activity
from clawtrio.engine.session import BusySessions, Session
from clawtrio.events import Diagnostic

log = logging.getLogger("clawtrio.diagnostics")

TICK_S: Final = 30
Kind = Literal["session.long_running", "session.stalled", "session.stuck"]


class Limits(Struct, frozen=True):
    warn_s: float
    abort_s: float

    @classmethod
    def of(cls, settings: Diagnostics) -> Limits:
        warn_ms = settings.stuck_session_warn_ms if 1000 <= settings.stuck_session_warn_ms <= 86_400_000 else 120_000
        abort_ms = max(warn_ms, settings.stuck_session_abort_ms or max(300_000, 3 * warn_ms))
        return cls(warn_ms / 1000, abort_ms / 1000)


class Finding(Struct, frozen=True):
    kind: Kind
    recover: bool


def classify(activity: Activity, age_s: float, quiet_s: float, patience_s: float, limits: Limits) -> Finding | None:
    """`patience_s` is how long the run's model has been configured to be allowed to say nothing."""
    if age_s < limits.warn_s:
        return None
    if quiet_s < limits.warn_s or activity == "waiting":
        return Finding("session.long_running", recover=False)
    if activity == "stopping":  # Cancelled long ago, and still there: nothing owns this work any more.
        return Finding("session.stuck", recover=True)
    if activity == "model" and quiet_s < max(limits.abort_s, patience_s):
        return Finding("session.long_running", recover=False)
    return Finding("session.stalled", recover=quiet_s >= limits.abort_s)


def finding_about(core: Core, live: LiveConversation) -> Finding | None:
    pulse, now_s = live.pulse, trio.current_time()
    patience_s = max(map(core.models.patience_s, live.job.models))
    limits = Limits.of(core.config.diagnostics)
    return classify(pulse.activity, now_s - pulse.began_s, now_s - pulse.progress_s, patience_s, limits)


class _Warned(Struct, frozen=True):
    run_id: str
    kind: Kind
    again_at_age_s: float


class Watchdog:
    def __init__(self, core: Core, busy: BusySessions) -> None:
        self._core, self._busy = core, busy
        self._limits = Limits.of(core.config.diagnostics)
        self._warned: dict[str, _Warned] = {}

    async def watch(self) -> None:
        while True:
            await trio.sleep(min(TICK_S, self._limits.warn_s / 2))
            await self._core.ledger.catch_up()
            if self._core.config.diagnostics.enabled:
                self._warned = {key: warned for key, warned in self._warned.items() if key in self._busy.by_key}
                for session in list(self._busy.by_key.values()):
                    self._check(session)

    def _check(self, session: Session) -> None:
        run = session.run
        if session.has_turns and not session.is_draining:
            first = run.lead if run else next(iter(session.inbox))
            age_s = trio.current_time() - self._core.ledger.open[first.run_id].arrived_s
            self._warn(session, "", "session.stuck", age_s)
            session.drain()
        elif run and (live := run.conversation) and (finding := finding_about(self._core, live)):
            self._warn(session, run.lead.run_id, finding.kind, trio.current_time() - live.pulse.began_s)
            if finding.recover:
                run.stop("stalled")
            if finding.kind == "session.stuck":
                run.slot.close()

    def _warn(self, session: Session, run_id: str, kind: Kind, age_s: float) -> None:
        """While nothing changes, each warning comes at twice the age of the one before."""
        last = self._warned.get(session.key)
        if last and (last.run_id, last.kind) == (run_id, kind) and age_s < last.again_at_age_s:
            return
        self._warned[session.key] = _Warned(run_id, kind, age_s * 2)
        log.warning("%s: %s, run %s, after %d s, %d waiting", kind, session.key, run_id, age_s, len(session.inbox))
        self._core.ledger.publish(Diagnostic(session.key, run_id, kind, round(age_s * 1000)))
