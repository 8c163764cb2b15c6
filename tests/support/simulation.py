"""A deterministic simulation: the real engine and storage, driven at random on a virtual clock.

A seed fixes the config, the order in which Trio runs tasks, how long the disk and the model take, what the actors do,
and where each life of the engine ends: in an orderly stop, or in a crash at some step of the disk.
`simulation_actors.py` has what happens to the engine, and `simulation_judge.py` what must hold.
"""

import logging
import math
import random
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import trio
from trio.testing import MockClock

import clawtrio
from clawtrio.errors import ClawtrioError
from clawtrio.nursery import open_plain_nursery
from tests.support.crashing_disk import CrashingDisk, FullDisk
from tests.support.simulation_actors import ACTORS, RandomModel, courier_for, tool_for
from tests.support.simulation_judge import Judge
from tests.support.world import NOON_MS

TICK_S = 1 / 64
"""Every wait ends on a multiple of this, so that things often fall in the same instant."""
SETTLING_S = 600
SCRATCH = "/dev/shm" if Path("/dev/shm").is_dir() else None


def simulate(seed, actors=ACTORS, kind=None):
    """Returns the judge, with its `violations`, its `trace` and its `counts` of what happened."""
    with tempfile.TemporaryDirectory(dir=SCRATCH) as folder, ExitStack() as stack:
        simulation = (kind or Simulation)(seed, Path(folder, "state"), actors)
        # Trio's hook for this purpose, which pytest-trio uses too.
        stack.enter_context(mock.patch.object(trio._core._run, "_ALLOW_DETERMINISTIC_SCHEDULING", True))
        stack.enter_context(mock.patch.object(trio._core._run, "_r", random.Random(seed)))
        stack.enter_context(mock.patch.object(trio.to_thread, "run_sync", simulation.in_thread))
        stack.enter_context(_logging_to(simulation.judge))
        try:
            trio.run(simulation.run, clock=simulation.time)
        except Exception as error:
            simulation.judge.raised(error)
    return simulation.judge


class Simulation:
    def __init__(self, seed, state, actors):
        self.random, self.state = random.Random(seed), state
        self.time = MockClock(autojump_threshold=0)
        choose = self.random.choice
        self.keys = ["agent:main:main", "agent:main:b", "agent:main:chat:group:c"][: choose((1, 2, 3))]
        self.widths = {"main": choose((1, 2, 4)), "side": 1}
        self.config = self._random_config()
        self.judge = Judge(self.widths, self.time.current_time)
        self.model = RandomModel(self)
        self.actors = [actor for actor in actors if self.random.random() < actor.share_of_seeds]
        self.engine = None
        self.watchers = None
        """A nursery that outlasts each engine."""
        self.disk_is_full = False
        self.is_calm = False
        """The last life, in which nothing more goes wrong and everything must come to an end."""
        self._disk_ticks = choose(((0,), (0, 0, 0, 1), (0, 0, 1, 5)))

    def clock(self):
        return NOON_MS + round(self.time.current_time() * 1000)

    async def pause(self, *ticks):
        """Wait for one of these numbers of ticks."""
        if count := self.random.choice(ticks):
            await trio.sleep_until((math.floor(trio.current_time() / TICK_S) + count) * TICK_S)
        for _ in range(self.random.randrange(3) if count else 1):
            await trio.lowlevel.checkpoint()

    async def in_thread(self, function, *arguments, **_):
        await trio.lowlevel.checkpoint_if_cancelled()
        with trio.CancelScope(shield=True):
            if self.random.random() < 0.3:
                await self.pause(*self._disk_ticks)
            try:
                return function(*arguments)
            finally:
                await self.pause(*self._disk_ticks)

    async def run(self):
        async with open_plain_nursery() as self.watchers:
            for _ in range(self.random.choice((1, 2, 2, 3))):
                await self._troubled_life()
            self.is_calm = True
            with _Disk(self, fatal_step=None):
                await self._live(self._settle)
        self.judge.read_transcripts(self.state)

    async def _troubled_life(self):
        crashes = self.random.random() < 0.6
        self._is_over = trio.CancelScope(relative_deadline=self.random.choice((2, 30, 100, 200)) * TICK_S)
        with _Disk(self, self.random.randrange(1, 120) if crashes else None) as disk:
            await self._live(lambda: self._act(disk))
        self.disk_is_full = False
        disk.leave_wreck()
        self.judge.life_ended()

    async def _live(self, work):
        options = {"model": self.model, "config": self.config, "clock": self.clock, "tools": [tool_for(self)]}
        self.judge.life_began()
        with ExitStack() as listening:
            async with clawtrio.open_engine(self.state, paused=True, **options) as self.engine:
                self.judge.engine = self.engine
                listening.enter_context(self.engine.listen(self.judge.hear))
                self.engine.add_channel("chat", courier_for(self))
                await work()

    async def _act(self, disk):
        with self._is_over:
            async with trio.open_nursery() as nursery:
                for actor in self.actors:
                    nursery.start_soon(self._repeat, actor, nursery)
                await self.pause(0, 0, 0, 20)
                self.engine.start()
                await trio.sleep_forever()
        if self.random.random() < 0.7:
            disk.crash("at rest")  # Otherwise it may come during the shutdown.

    async def _repeat(self, actor, nursery):
        async def attempt():
            try:
                await actor(self)
            except ClawtrioError as error:
                self.judge.note("refusal", actor.__name__, type(error).__name__)

        while True:
            await self.pause(0, actor.ticks_apart // 2, actor.ticks_apart, 2 * actor.ticks_apart)
            nursery.start_soon(attempt)

    async def _settle(self):
        self.engine.start()
        with trio.move_on_after(SETTLING_S):
            while self.judge.leaks():
                await trio.sleep(0.25)
        await self.judge.all_has_ended()

    def die(self):
        self._is_over.cancel()
        self.judge.crashed()

    def _random_config(self):
        choose = self.random.choice
        queue = {
            "mode": choose(("steer", "steer", "followup", "collect", "interrupt")),
            "debounceMs": choose((0, 125, 500)),
            "cap": choose((1, 3, 20)),
            "drop": choose(("summarize", "old", "new")),
        }
        compaction = {"keepRecentTokens": choose((1, 200)), "timeoutSeconds": 2}
        return {
            "messages": {"queue": queue},
            "agents": {"defaults": {"maxConcurrent": self.widths["main"], "compaction": compaction}},
            "clawtrio": {"contextCacheMb": choose((0, 32)), "maxSteps": choose((3, 100))},
        }


class _Disk(CrashingDisk):
    """After a crash the engine winds down unobserved, and then what the crash left takes the directory's place."""

    def __init__(self, simulation, fatal_step):
        self._simulation, self._steps_left, self._wreck = simulation, fatal_step, None
        self._full = FullDisk()
        if fatal_step is not None:
            super().__init__(simulation.state)

    def around(self, step, call, *args):
        if self._wreck:
            return call(*args)
        if step == "write":
            self._simulation.judge.writing(args[1])
        if self._simulation.disk_is_full and self._full.needs_room(step, *args):
            self._simulation.judge.note("disk full", step)
            return self._full.around(step, call, *args)
        return call(*args) if self._steps_left is None else super().around(step, call, *args)

    def crash_here(self, moment):
        self._steps_left -= 1
        if not self._steps_left:
            self.crash(moment)

    def crash(self, moment):
        if self._steps_left is not None and not self._wreck:
            super().crash_here(moment)
            damage = self._simulation.random.choice(("power cut", "torn", "killed"))
            # A kind of damage that would leave the same as an earlier one is not listed.
            self._wreck = [crash for crash in self._crashes if crash.damage in ("power cut", damage)][-1]
            self._simulation.judge.note("crash", moment, damage)
            self._simulation.die()

    def leave_wreck(self):
        if self._wreck:
            self._crashes = [self._wreck]
            next(self.crashes())


@contextmanager
def _logging_to(judge):
    class Handler(logging.Handler):
        def emit(self, record):
            if record.exc_info:
                judge.raised(record.exc_info[1])

    logger = logging.getLogger("clawtrio")
    with mock.patch.multiple(logger, handlers=[Handler()], propagate=False):
        yield
