"""One bad job, record or step ends neither the process nor the rest of the background work."""

import json

import pytest
import trio

from clawtrio.automation.cron import delivery, scheduler
from clawtrio.errors import InvalidRequest, ModelError, TranscriptError
from tests.support.background import MINUTE_MS

FAULTS = pytest.mark.parametrize("error", [KeyError("a fault"), TranscriptError("Not a transcript.")])


def failing(error):
    def fail(*_, **__):
        raise error

    return fail


async def statuses(world, job):
    return [run.status for run in await world.automation.cron.runs(job.id)]


@FAULTS
@pytest.mark.parametrize(
    ("step", "reply", "status"),
    [
        ("task_for", "ok", "error"),
        ("post", "ok", "error"),
        ("deliver", "ok", "ok"),
        ("inject", "ok", "ok"),
        ("inject", ModelError("No credit.", "bad_request"), "error"),
    ],
)
async def test_a_job_goes_on_after_a_fault_in_any_step(world, monkeypatch, error, step, reply, status):
    world.model.otherwise = reply
    await world.start({"cron": {"retry": {"backoffMs": []}}})
    owners = {"task_for": scheduler, "post": world.engine, "deliver": delivery, "inject": world.engine.sessions}
    monkeypatch.setattr(owners[step], step, failing(error))
    job = await world.add_job(failureAlert={"after": 1})
    await trio.sleep(150)
    assert await statuses(world, job) == [status] * 2
    assert not await world.engine.records.all("task")


async def test_a_heartbeat_with_a_fault_has_failed(world, monkeypatch):
    world.model.otherwise = "HEARTBEAT_OK"
    await world.start({"agents": {"defaults": {"heartbeat": {"every": "1m", "prompt": "look"}}}})
    with monkeypatch.context() as patch:
        patch.setattr(world.engine, "post", failing(KeyError("a fault")))
        await trio.sleep(61)
    assert world.automation.heartbeats.last.status == "failed"
    await trio.sleep(61)
    assert world.automation.heartbeats.last.status == "ok-token"


async def test_a_watcher_with_a_fault_stops_nothing(world):
    world.model.otherwise = "HEARTBEAT_OK"
    await world.start({"agents": {"defaults": {"heartbeat": {"every": "1m", "prompt": "look"}}}})
    for part in (world.automation.jobs, world.automation.tasks, world.automation.heartbeats):
        part.watchers.insert(0, failing(KeyError("a fault")))
    job = await world.add_job()
    await trio.sleep(150)
    assert await statuses(world, job) == ["ok"] * 2
    assert world.automation.heartbeats.last


@pytest.mark.parametrize("kind", ["cron-job", "task", "task-ended", "cron-run:{}"])
async def test_a_record_that_cannot_be_read_is_kept_and_hides_no_other(world, caplog, kind):
    world.model.otherwise = "ok"
    await world.start()
    job = await world.add_job()
    await world.engine.records.put(kind.format(job.id), "odd", {"id": 7})
    await world.restart()
    await trio.sleep(90)
    assert await statuses(world, job) == ["ok"]
    assert await world.statuses() == [("cron", "completed")]
    assert "odd" in await world.engine.records.all(kind.format(job.id))
    assert "'odd' cannot be read" in caplog.text


@pytest.mark.parametrize("patch", [{"sessionKey": "a\0"}, {"sessionKey": "agent:"}, {"sessionTarget": "session:a\n."}])
async def test_a_job_that_is_off_takes_no_key_that_would_break_the_list(world, patch):
    await world.start()
    job = await world.add_job(enabled=False)
    with pytest.raises(InvalidRequest, match="session key"):
        await world.automation.jobs.update(job.id, patch)
    assert [each["id"] for each in await world.use("cron", action="list")] == [job.id]


async def test_nothing_that_may_be_too_deep_to_read_back_is_stored(world):
    await world.start()
    job = await world.add_job(enabled=False)
    await world.automation.jobs.update(job.id, {"trigger": json.loads("[" * 200 + "]" * 200)})
    assert (await world.engine.records.all("cron-job"))[job.id]["trigger"] is True
    with pytest.raises(InvalidRequest, match="Trigger"):
        await world.automation.jobs.update(job.id, {"enabled": True})


async def test_a_job_of_openclaws_that_is_due_beyond_any_float_is_waited_for(world):
    written = {"id": "far", "schedule": {"everyMs": MINUTE_MS}, "payload": {"text": "x"}}
    (world.state / "cron").mkdir()
    (world.state / "cron/jobs.json").write_text(json.dumps([written | {"state": {"nextRunAtMs": 10**400}}]))
    world.model.otherwise = "ok"
    await world.start()
    await trio.sleep(1)
    job = await world.add_job()
    await trio.sleep(90)
    assert await statuses(world, job) == ["ok"]
