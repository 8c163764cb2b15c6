"""The gateway is killed at each step of a piece of background work, and its result still reaches the chat."""

import trio

from clawtrio.automation import command
from clawtrio.events import Started
from clawtrio.testing import call
from tests.support.background import CHAT, TO_CHAT
from tests.support.crashing_disk import CrashingDisk
from tests.support.world import MAIN, defaults

HOUR_MS = 3_600_000


async def after_each_kill(world, disk):
    """Yields each crash once the gateway has been started on it and has come to rest."""
    for crash in disk.crashes():
        if crash.damage == "killed":
            world.delivered.clear()
            await world.restart()
            await trio.sleep(20)
            assert not world.automation.tasks.open, crash.moment
            yield crash
            await world.stop()


def heard(world):
    return [text for _, text in world.delivered]


async def test_a_command_runs_once_and_a_run_that_was_heard_of_is_a_good_one(world, monkeypatch):
    async def run_command(*_):
        runs.append(True)
        return "answered", "the report"

    runs, endings = [], []
    monkeypatch.setattr(command, "run_command", run_command)  # A real process cannot keep to virtual time.
    with CrashingDisk(world.state, lambda: (len(runs), heard(world))) as disk:
        await world.start()
        job = await world.add_job(HOUR_MS, payload={"argv": ["report"]}, delivery=TO_CHAT)
        await world.automation.cron.run_now(job.id)
        await trio.sleep(1)
        await world.stop()
    runs.clear()
    async for crash in after_each_kill(world, disk):
        (ran, said), ran_again = crash.note, runs and runs.pop()
        if history := await world.automation.jobs.history(job.id):
            [run] = history
            assert ran + bool(ran_again) <= 1
            assert ("the report" in said + heard(world)) == (run.status == "ok"), crash.moment
            assert len(heard(world)) <= 1
            endings.append((run.status, bool(ran_again), len(said + heard(world))))
    assert endings[0] == ("ok", True, 1)  # One that had not begun is not given up.
    assert endings.count(("ok", False, 2)) <= 1  # Only between the chat's answer and the note of it, as with a reply.


async def test_a_subagents_result_is_announced_once(world):
    def reply(request):
        news = str(request.messages[-1].content)
        by_news = {"found gold": "We are rich.", "accepted": "NO_REPLY", "dig": "found gold", "interrupted": "NO_REPLY"}
        return next((text for words, text in by_news.items() if words in news), call("sessions_spawn", task="dig"))

    world.model.otherwise = reply
    with CrashingDisk(world.state, lambda: (bool(world.seen(Started)[1:]), heard(world))) as disk:
        await world.start()
        await world.ask("go", route=CHAT)
        await trio.sleep(1)
        await world.stop()
    async for crash in after_each_kill(world, disk):
        if crash.note[0]:
            assert set(crash.note[1] + heard(world)) == {"We are rich."}, crash.moment
            assert [each["message"].get("content") for each in await world.entries() if "message" in each].count(
                [{"type": "text", "text": "We are rich."}]
            ) == 1


async def test_a_heartbeats_alert_is_delivered_if_the_model_will_remember_giving_it(world):
    world.model.otherwise = "An alert."
    with CrashingDisk(world.state, lambda: heard(world)) as disk:
        await world.start(defaults(heartbeat={"every": "1h", "prompt": "look", "target": "chat", "to": "5"}))
        await trio.sleep(3601)
        await world.stop()
    delivered_late = 0
    async for crash in after_each_kill(world, disk):
        history = await world.engine.sessions.history(MAIN)
        assert ("An alert." in str(history.rows)) == ("An alert." in crash.note + heard(world)), crash.moment
        assert not world.model.requests
        delivered_late += bool(world.delivered)
    assert delivered_late
