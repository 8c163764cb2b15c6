"""The simulation with cron jobs, heartbeats and subagents in it, beside all that happens in the plain one."""

from collections import Counter, defaultdict

import trio

from clawtrio import events
from clawtrio.automation.opening import open_automation
from clawtrio.clock import iso_time
from clawtrio.testing import call
from tests.support.simulation import SETTLING_S, Simulation
from tests.support.simulation_actors import RandomModel, actor
from tests.support.simulation_judge import Judge, stored_messages, while_alive

ACTORS = []


@actor(ticks_apart=30, share_of_seeds=0.8, to=ACTORS)
async def add_job(sim):
    choose = sim.random.choice
    once = {"at": iso_time(sim.clock() + choose((0, 250, 1000)))}
    spec = {"schedule": choose((once, once, {"everyMs": 1000})), "deleteAfterRun": choose((True, False))}
    spec |= {"payload": {choose(("message", "text")): "a job"}, "delivery": {"channel": "chat", "to": "B"}}
    sim.judge.job_added(await sim.automation.jobs.add(spec))


@actor(ticks_apart=60, to=ACTORS)
async def change_job(sim):
    if jobs := list(sim.automation.jobs.by_id):
        job_id = sim.random.choice(jobs)
        sim.judge.meddled_with.add(job_id)
        await sim.random.choice((sim.automation.cron.run_now, sim.automation.jobs.remove))(job_id)


@actor(ticks_apart=60, to=ACTORS)
async def cancel_task(sim):
    if tasks := list(sim.automation.tasks.open):
        task_id = sim.random.choice(tasks)
        sim.judge.meddled_with |= {task_id, sim.automation.tasks.open[task_id].task.source_id}
        if await sim.automation.tasks.cancel(task_id):
            sim.judge.note("task cancelled")
            sim.judge.require(not sim.engine.turns.handle(task_id), f"{task_id} was cancelled and goes on")


class DelegatingModel(RandomModel):
    def _reply(self):
        sim = self._sim
        if sim.is_calm or sim.random.random() > 0.3:
            return super()._reply()
        target, wait_s = sim.random.choice(sim.keys), sim.random.choice((0, 0.25, 5))
        spawn = call("sessions_spawn", task="an errand")
        return sim.random.choice(
            (spawn, spawn, call("sessions_send", sessionKey=target, message="a question", timeoutSeconds=wait_s))
        )


class BackgroundSimulation(Simulation):
    def __init__(self, seed, state, actors):
        super().__init__(seed, state, [*actors, *ACTORS])
        cron, subagent = self.random.choice((1, 2)), self.random.choice((1, 3))
        self.widths |= {"cron-nested": cron, "subagent": subagent, "nested": 1}
        self.judge, self.model = BackgroundJudge(self.widths, self.time.current_time), DelegatingModel(self)
        self.config["cron"] = {"maxConcurrentRuns": cron, "retry": {"maxAttempts": 0}}
        self.config["tools"] = {"sessions": {"visibility": "agent"}}
        self.config["agents"]["defaults"] |= {
            "subagents": {"maxConcurrent": subagent, "maxSpawnDepth": 2},
            "heartbeat": {"every": "1s", "prompt": "a heartbeat", "target": "last"},
        }

    async def _live(self, work):
        if self.is_calm:
            self.config["agents"]["defaults"]["heartbeat"]["every"] = "0m"

        async def with_automation():
            for state in self.engine.turns.pending():
                self.judge.learn_of(self.engine.turns.handle(state.run_id).message)
            async with open_automation(self.engine) as self.automation:
                self.judge.automation = self.automation
                with self.engine.listen(self._answer_approval):
                    await work()

        await super()._live(with_automation)

    def _answer_approval(self, event):
        """Sessions that the guest has written in ask before they delegate."""
        if isinstance(event, events.ApprovalAsked):
            self.engine.approvals.answer(event.approval_id, self.random.random() < 0.8)

    async def _settle(self):
        self.engine.start()
        jobs = self.automation.jobs
        for job in list(jobs.by_id.values()):
            if job.schedule.kind == "every":
                await jobs.update(job.id, {"enabled": False})
        with trio.move_on_after(SETTLING_S):
            while self.judge.leaks():
                await trio.sleep(0.25)
        await self.judge.all_has_ended()


class BackgroundJudge(Judge):
    def __init__(self, widths, now):
        super().__init__(widths, now)
        self.automation, self.meddled_with = None, set()
        self._own, self._one_shots = set(), set()
        self._unwanted = set()

    def learn_of(self, message):
        if message.run_id not in self.sent:
            self._own.add(message.run_id)
            self.sent[message.run_id] = message
            self.note(kind_of(message))
        self._touch(message.session_key)

    @while_alive
    def job_added(self, job):
        if job.schedule.kind == "at":
            self._one_shots.add(job.id)

    def life_began(self):
        super().life_began()
        self.automation, self._unwanted = None, set()

    @while_alive
    def hear(self, event):
        if isinstance(event, events.Accepted) and event.message.options.background:
            self.learn_of(event.message)
            self.require(event.run_id not in self._unwanted, f"{event.run_id} came after its session was stopped")
        elif isinstance(event, events.ApprovalAsked) or (
            isinstance(event, events.ToolStarted) and event.name == "sessions_send"
        ):
            self.lending[event.run_id] += 1
        elif isinstance(event, events.SessionStopped) and event.by.admin and self.automation:
            for entry in self.automation.tasks.asked_by(event.session_key):
                if not self.engine.turns.handle(news := f"announce:{entry.task.id}"):
                    self._unwanted.add(news)
        self._note_excuses(event)
        super().hear(event)

    def _note_excuses(self, event):
        """Once anything has been stopped, the results of the tasks that were open may rightly never come."""
        was_aborted = isinstance(event, events.Ended) and event.outcome.reason in ("user", "reset")
        if self.automation and (was_aborted or isinstance(event, events.SessionStopped)):
            for entry in self.automation.tasks.open.values():
                task, asker = entry.task, entry.task.asker
                while asker and asker.session_key != event.session_key:
                    asker = asker.above
                if asker or (task.is_announcement and task.session_key == event.session_key):
                    self.meddled_with.add(task.id)

    def writing(self, data):
        if b'"asker":' not in data:  # A task's record names the run that began it, and is no entry of that run.
            super().writing(data)

    def _check_memory(self, key, request):
        self.lending[self._running.get(key)] = 0  # A run that is stopped while it waits never takes its place back.
        if self._running.get(key) not in self._own:
            super()._check_memory(key, request)

    def leaks(self):
        jobs = [job.id for job in self.automation.jobs.by_id.values() if job.enabled]
        held = {"open tasks": list(self.automation.tasks.open), "jobs": jobs}
        return super().leaks() | {name: what for name, what in held.items() if what}

    async def all_has_ended(self):
        await super().all_has_ended()
        self.require(not await self.engine.records.all("task"), "A task is still stored as open")
        self._own_outcomes = {run_id: self._stored.pop(run_id) for run_id in sorted(self._own)}
        runs = defaultdict(list)
        for run_id, outcome in self._own_outcomes.items():
            kind, news = kind_of(self.sent[run_id]), f"announce:{run_id}"
            self.require(outcome, f"{run_id} was accepted and has no outcome")
            if kind == "cron":
                runs[run_id.split(":")[1]].append(run_id)
            if (
                kind == "subagent"
                and outcome
                and outcome.reason != "user"
                and self.meddled_with.isdisjoint((run_id, news))
            ):
                self.require(news in self._own, f"The result of {run_id} was never announced")
        for job_id in sorted(self._one_shots - self.meddled_with):
            self.require(len(runs[job_id]) == 1, f"The job {job_id} was to run once, and ran as {runs[job_id]}")
        for run_ids in runs.values():
            for part in (2, 3):
                numbers = [run_id.split(":")[part] for run_id in run_ids]
                is_plain = part == 2 or run_ids[0].split(":")[1] not in self.meddled_with
                self.require(not is_plain or len(set(numbers)) == len(numbers), f"One firing ran twice: {run_ids}")

    def read_transcripts(self, state):
        super().read_transcripts(state)
        paths = [path for path in state.glob("agents/main/sessions/*.jsonl*") if ".bak." not in path.name]
        stored = Counter(each.get("idempotencyKey") for path in paths for each in stored_messages(path))
        for run_id, outcome in self._own_outcomes.items():
            count = stored[f"{run_id}:user"]
            self.require(count <= 1, f"{run_id} is stored {count} times")
            self.require(count or not self._was_answered(outcome), f"{run_id} was answered and is in no transcript")


def kind_of(message):
    by_text = {"an errand": "subagent", "a heartbeat": "heartbeat"}
    prefix = message.run_id.partition(":")[0]
    return prefix if prefix in ("cron", "announce") else by_text.get(message.text, "send")
