"""A periodic turn in which an agent works through its `HEARTBEAT.md`. It gives way to people."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, tzinfo
from pathlib import Path
from typing import Final, Literal

import trio
from msgspec import structs

from clawtrio import events, keys
from clawtrio.automation.admission import main_lane
from clawtrio.automation.cron.schedule import time_zone
from clawtrio.automation.faults import reason_for, tell_each
from clawtrio.automation.routes import Target, home_session, route_to
from clawtrio.automation.task import status_of
from clawtrio.automation.waiting import sleep_until
from clawtrio.config.automation import ActiveHours, Heartbeat
from clawtrio.config.resolved import Agent, Config
from clawtrio.context.silence import HEARTBEAT_OK
from clawtrio.engine.engine import Engine
from clawtrio.engine.history import HEARTBEAT_RUN_PREFIX
from clawtrio.engine.turn import Turn
from clawtrio.envelope import Outcome, Record, Route, Sender, TurnOptions
from clawtrio.errors import ClawtrioError, InvalidRequest
from clawtrio.logs import contained

log = logging.getLogger("clawtrio.automation")

SENDER: Final = Sender(id="heartbeat", owner=True)
PROMPT: Final = f"[Heartbeat] Do what HEARTBEAT.md asks for now. If there is nothing to tell, reply {HEARTBEAT_OK}."
BUSY_RETRY_S: Final = 15
MAX_BACKOFF_MS: Final = 6 * 3_600_000
MAX_FILE_BYTES: Final = 2**20
_DAY_MS: Final = 86_400_000
_COMMENT: Final = re.compile(r"<!--.*?(?:-->|\Z)", re.DOTALL)
_NO_TASK: Final = re.compile(r"#+(?:\s.*)?|(?:```|~~~)\w*|[-*+_]*\s*(?:\[[ xX]?\])?")


class Beat(Record, frozen=True, kw_only=True):
    """What became of a heartbeat, in the words of OpenClaw's protocol."""

    ts: int
    agent_id: str
    status: Literal["sent", "ok-token", "skipped", "failed"]
    reason: str | None = None
    preview: str | None = None


def has_tasks(checklist: str) -> bool:
    """Whether the text is more than headings, comments, fences and empty list items."""
    return not all(_NO_TASK.fullmatch(line.strip()) for line in _COMMENT.sub("", checklist).splitlines())


def is_active(hours: ActiveHours | None, at_ms: int, zone: tzinfo | None) -> bool:
    if hours is None:
        return True
    local = datetime.fromtimestamp(at_ms / 1000, zone)
    minute = local.hour * 60 + local.minute
    return hours.start <= minute < hours.end if hours.start <= hours.end else not hours.end <= minute < hours.start


def next_beat(settings: Heartbeat, after_ms: int, zone: tzinfo | None) -> int | None:
    """Beats fall on multiples of the interval, so that no restart puts one off. None if the hours are never active.

    One that falls outside the active hours is moved to their start.
    """
    every_ms = max(round(settings.every.total_seconds() * 1000), 1000)
    due = (after_ms // every_ms + 1) * every_ms
    if is_active(settings.active_hours, due, zone):
        return due
    minutes = range(due - due % 60_000, due + 2 * _DAY_MS, 60_000)
    return next((at for at in minutes if is_active(settings.active_hours, at, zone)), None)


def heartbeat_settings(config: Config) -> dict[str, Heartbeat]:
    """The agents with a `heartbeat` of their own. Without any: all if the defaults have one, else the default agent."""
    chosen = [keys.agent_id(entry.id) for entry in config.agents.list if entry.heartbeat]
    chosen = chosen or (list(config.agent_ids) if config.agents.defaults.heartbeat else [config.default_agent])
    settings = {agent_id: config.agent(agent_id).settings.heartbeat or Heartbeat() for agent_id in chosen}
    return {agent_id: each for agent_id, each in settings.items() if each.every}


class Heartbeats:
    def __init__(self, engine: Engine, nursery: trio.Nursery) -> None:
        self.settings = heartbeat_settings(engine.config)
        self.last: Beat | None = None
        self.watchers: list[Callable[[Beat], None]] = []
        self._engine, self._nursery = engine, nursery
        self._zones: dict[str, tzinfo | None] = {}
        self._running: dict[str, Turn] = {}

    async def start(self, keeps_time: bool) -> None:
        engine = self._engine
        for state in list(engine.turns.pending()):
            turn = engine.turns.handle(state.run_id)
            if turn and turn.run_id.startswith(HEARTBEAT_RUN_PREFIX) and not await self._has_answered(turn):
                await self._give_way(turn)  # People's turns may have been recovered behind it.
        for agent_id, settings in self.settings.items():
            self._zones[agent_id] = await _zone(engine.config.agent(agent_id), settings.active_hours)
            if keeps_time:
                self._nursery.start_soon(self._keep_beating, engine.config.agent(agent_id), settings)

    def next_at(self, agent_id: str) -> int | None:
        settings = self.settings.get(agent_id)
        return next_beat(settings, self._engine.clock(), self._zones[agent_id]) if settings else None

    def hear(self, event: events.Event) -> None:
        if not self._running or not isinstance(event, events.Queued):
            return
        waiting = self._engine.turns.handle(event.run_id)
        if waiting and not waiting.message.options.background:
            needs_slot = waiting.message.options.lane == "main" and not self._engine.turns.is_running(event.session_key)
            in_the_way = [event.session_key] if event.session_key in self._running else list(self._running) * needs_slot
            for key in in_the_way:
                self._nursery.start_soon(self._give_way, self._running.pop(key))

    async def _has_answered(self, turn: Turn) -> bool:
        """Whether only its delivery is left. Without that, the model would believe that it had told its owner."""
        with contained("Taking up a heartbeat"), suppress(ClawtrioError):
            for row in (await self._engine.sessions.history(turn.session_key, 1)).rows:
                is_its_own = row.message.get("timestamp", 0) >= turn.message.accepted_at
                return is_its_own and row.message.get("stopReason") in ("stop", "length")
        return False

    async def _give_way(self, turn: Turn) -> None:
        with contained("Stopping a heartbeat"), suppress(ClawtrioError):
            await self._engine.abort(turn.session_key, turn.run_id, reason="interrupt")

    async def _keep_beating(self, agent: Agent, settings: Heartbeat) -> None:
        clock, failures, after_ms = self._engine.clock, 0, 0
        while due := next_beat(settings, max(after_ms, clock()), self._zones[agent.id]):
            await sleep_until(clock, due)
            try:
                beat = await self._beat(agent, settings)
            except Exception as error:
                beat = Beat(ts=clock(), agent_id=agent.id, status="failed", reason=reason_for(error, "A heartbeat"))
            failures = failures + 1 if beat.status == "failed" else failures * (beat.status == "skipped")
            after_ms = due
            if beat.status == "failed":
                log.warning("The heartbeat of %s failed: %s", agent.id, beat.reason)
                every_ms = settings.every.total_seconds() * 1000
                after_ms += round(min(every_ms * (2 ** min(failures - 1, 30) - 1), MAX_BACKOFF_MS))
            self.last = beat
            tell_each(self.watchers, beat)

    async def _beat(self, agent: Agent, settings: Heartbeat) -> Beat:
        """Tries until the next one is due."""
        clock, reason = self._engine.clock, "requests-in-flight"
        last_try_s = trio.current_time() + settings.every.total_seconds() - BUSY_RETRY_S
        while True:
            if not is_active(settings.active_hours, clock(), self._zones[agent.id]):
                reason = "quiet-hours"
            elif not await trio.to_thread.run_sync(_has_work, agent.workspace, settings):
                reason = "empty-heartbeat-file"
            elif (outcome := await self._try(agent, settings)) and outcome.reason != "interrupt":
                return _beat_of(agent.id, outcome)
            elif trio.current_time() < last_try_s:
                await trio.sleep(BUSY_RETRY_S)
                continue
            return Beat(ts=clock(), agent_id=agent.id, status="skipped", reason=reason)

    async def _try(self, agent: Agent, settings: Heartbeat) -> Outcome | None:
        engine, home = self._engine, home_session(self._engine.config, agent.id, settings.session)
        key = engine.sessions.key(f"{keys.main_key(agent.id)}:heartbeat") if settings.isolated_session else home
        target = Target(channel=settings.target, to=settings.to, account_id=settings.account_id)
        route = await route_to(engine, target, home) if _may_deliver(settings, home) else Route()
        if settings.isolated_session and self._has_room(key) and await engine.sessions.get(key):
            await engine.sessions.reset(key)
        if not self._has_room(key):
            return None
        options = TurnOptions(
            background=True,
            model=settings.model,
            timeout_s=settings.timeout_seconds,
            ack_max_chars=settings.ack_max_chars,
        )
        run_id = f"{HEARTBEAT_RUN_PREFIX}{agent.id}:{engine.clock()}"
        turn = engine.post(key, settings.prompt or PROMPT, run_id=run_id, sender=SENDER, route=route, options=options)
        self._running[key] = turn
        try:
            return await turn.outcome()
        finally:
            self._running.pop(key, None)

    def _has_room(self, key: str) -> bool:
        width, free = main_lane(self._engine)
        not_begun = sum(not self._engine.turns.is_running(other) for other in self._running)
        is_busy = key in self._running or any(self._engine.turns.pending(key))
        return free - not_begun >= min(width, 2) and not is_busy


async def _zone(agent: Agent, hours: ActiveHours | None) -> tzinfo | None:
    name = hours.timezone.strip().lower() if hours else "user"
    if hours and name not in ("user", "local"):
        try:
            return await trio.to_thread.run_sync(time_zone, hours.timezone)
        except InvalidRequest as error:
            log.warning("heartbeat.activeHours.timezone is left aside. %s", error)
    return None if name == "local" else agent.timezone


def _may_deliver(settings: Heartbeat, home: str) -> bool:
    """With direct chats blocked, only a group's own session is known to lead to none."""
    leads_to_group = keys.chat_type(home) != "direct" and not settings.to
    return settings.target.strip().lower() != "none" and (settings.direct_policy == "allow" or leads_to_group)


def _has_work(workspace: Path, settings: Heartbeat) -> bool:
    """Without a checklist, only a prompt of the user's own gives a heartbeat something to do."""
    with suppress(OSError):
        for path in sorted(workspace.iterdir()):
            if path.name.lower() == "heartbeat.md" and path.is_file():
                with path.open("rb") as file:
                    return has_tasks(file.read(MAX_FILE_BYTES).decode("utf-8-sig", "replace"))
    return bool(settings.prompt)


def _beat_of(agent_id: str, outcome: Outcome) -> Beat:
    beat = Beat(ts=outcome.ended_at, agent_id=agent_id, status="ok-token")
    if outcome.status == "answered":
        return structs.replace(beat, status="sent", preview=outcome.text[:200])
    if outcome.status != "silent":
        status = "skipped" if status_of(outcome) == "cancelled" else "failed"
        return structs.replace(beat, status=status, reason=outcome.reason)
    return beat
