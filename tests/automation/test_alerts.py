"""Who hears that a job has failed."""

import json

import pytest
import trio

from clawtrio.envelope import Route
from clawtrio.errors import InvalidRequest, ModelError
from tests.support.background import CHAT, MINUTE_MS, TO_CHAT
from tests.support.world import GUEST, MAIN

HOUR_MS = 60 * MINUTE_MS
OPS, LAST = Route(channel="chat", to="ops"), Route(channel="chat", to="last")
TO_OPS = {"channel": "chat", "to": "ops"}
ON = {"failureAlert": {"enabled": True}}
QUIET = {"delivery": {"mode": "none"}}


async def start(world, cron):
    world.model.otherwise = ModelError("No credit.", "bad_request")
    await world.start({"cron": cron})
    await world.engine.sessions.annotate(MAIN, {"lastChannel": "chat", "lastTo": "last"})


async def run(world, job, times):
    """Returns the chats that each run was told in."""
    told = []
    for _ in range(times):
        world.delivered.clear()
        await world.automation.cron.run_now(job.id)
        await trio.sleep(10)
        told.append([route for route, _ in world.delivered])
    return told


@pytest.mark.parametrize(
    ("cron", "spec", "told"),
    [
        ({}, QUIET, [[], [], []]),
        (ON, QUIET, [[], [LAST], []]),
        (ON, {"delivery": TO_CHAT}, [[CHAT], [CHAT], []]),
        (ON, QUIET | {"failureAlert": False}, [[], [], []]),
        (ON, {"delivery": {"mode": "none", "bestEffort": True}}, [[], [], []]),
        ({}, QUIET | {"failureAlert": {}}, [[], [LAST], []]),
        ({}, {"delivery": TO_CHAT, "failureAlert": {"to": "ops", "after": 3}}, [[CHAT], [], [OPS]]),
        ({"failureAlert": {"after": 1, **TO_OPS}}, QUIET | {"failureAlert": {"cooldownMs": 0}}, [[OPS]] * 3),
        ({"failureDestination": TO_OPS}, {"delivery": TO_CHAT}, [[OPS]] * 3),
        ({"failureDestination": TO_OPS, "failureAlert": {"enabled": True, **TO_OPS}}, QUIET, [[OPS]] * 3),
        ({"failureDestination": TO_OPS}, {"delivery": {"failureDestination": {"channel": "last"}}}, [[LAST]] * 3),
        (
            {"failureDestination": {"mode": "webhook", "to": "not a URL"}},
            {"delivery": {"failureDestination": {"mode": "announce"}}},
            [[LAST]] * 3,
        ),
        ({"failureDestination": {"mode": "webhook", "to": "not a URL"}}, QUIET, [[], [], []]),
    ],
)
async def test_who_is_told_of_three_failures(world, cron, spec, told):
    await start(world, cron)
    job = await world.add_job(HOUR_MS, enabled=False, **spec)
    assert await run(world, job, 3) == told
    assert world.automation.jobs.get(job.id).state.consecutive_errors == 3


async def test_the_pause_between_alerts_outlasts_a_restart_and_ends_with_a_good_run(world):
    await start(world, ON)
    job = await world.add_job(HOUR_MS, name="Orders", enabled=False, **QUIET)
    await run(world, job, 2)
    [(_, text)] = world.delivered
    assert text.startswith("⚠️ The job 'Orders' failed 2 times in a row.")
    assert "No credit." in text
    await world.restart()
    assert await run(world, job, 1) == [[]]
    await trio.sleep(3600)
    assert await run(world, job, 1) == [[LAST]]
    world.model.steps += ["fine"]
    assert await run(world, job, 3) == [[], [], [LAST]]


async def test_a_job_of_openclaws_whose_agent_is_gone_is_reported_in_the_main_history(world):
    job = {"id": "old", "agentId": "work", "schedule": {"everyMs": HOUR_MS}, "payload": {"message": "report"}}
    (world.state / "cron").mkdir()
    (world.state / "cron/jobs.json").write_text(json.dumps({"jobs": [job | {"failureAlert": {"after": 1}}]}))
    await world.start({"agents": {"list": [{"id": "main"}, {"id": "work"}]}})
    await world.stop()
    await world.start()
    await trio.sleep(3601)
    assert "There is no agent 'work'" in str((await world.engine.sessions.history(MAIN)).rows)


async def test_a_guest_neither_chooses_nor_reads_an_alert(world):
    await start(world, ON)
    key = "agent:main:chat:direct:guest"
    spec = {"schedule": {"everyMs": HOUR_MS}, "payload": {"message": "report"}, "enabled": False}
    job = await world.automation.jobs.add(spec | {"sessionKey": key, "delivery": TO_CHAT}, GUEST)
    assert await run(world, job, 2) == [[CHAT], [LAST]]
    await world.stop()
    world.model.otherwise = None
    await world.start({"clawtrio": {"guestTools": ["cron"]}})
    for more in ({"failureAlert": TO_OPS}, {"delivery": {"failureDestination": TO_OPS}}):
        answer = await world.use("cron", key, {"sender": GUEST, "route": CHAT}, action="add", job=spec | more)
        assert "A guest's job" in answer


async def test_a_patch_keeps_what_it_does_not_name_and_is_checked(world):
    await world.start()
    jobs = world.automation.jobs
    job = await world.add_job(failureAlert=False, delivery={"failureDestination": TO_OPS})
    await jobs.update(job.id, {"failureAlert": {"after": 5}, "delivery": {"mode": "webhook", "to": "http://127.0.0.1"}})
    job = await jobs.update(job.id, {"failureAlert": TO_OPS})
    assert (job.failure_alert.after, job.failure_alert.to, job.delivery.failure_destination.to) == (5, "ops", "ops")
    for alert, complaint in (
        ({"mode": "webhook"}, "URL"),
        ({"channel": "tpyo"}, "not configured"),
        ({"after": 0}, ">="),
    ):
        with pytest.raises(InvalidRequest, match=complaint):
            await jobs.update(job.id, {"failureAlert": alert})
