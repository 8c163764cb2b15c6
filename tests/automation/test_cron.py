import json
import sqlite3

import pytest
import trio

from clawtrio.clock import iso_time
from clawtrio.envelope import Sender, TurnOptions
from clawtrio.errors import InvalidRequest, ModelError
from clawtrio.events import Started
from clawtrio.testing import call
from tests.support.background import CHAT, MINUTE_MS, TO_CHAT, tool_names
from tests.support.world import GUEST, MAIN, NOON_MS

HOUR_MS = 60 * MINUTE_MS


async def history(world, job):
    await trio.sleep(0.1)
    return [run.status for run in reversed(await world.automation.cron.runs(job.id))]


def lanes(world):
    return {lane.name: lane.running for lane in world.engine.lanes() if lane.running}


async def test_an_isolated_job_runs_on_time_in_a_fresh_session_and_answers_its_chat(world):
    await world.start({"cron": {"runLog": {"keepLines": 2}}})
    job = await world.add_job(10_000, delivery=TO_CHAT)
    for number, reply in enumerate(["one", "NO_REPLY", "three"], 1):
        held = await world.next_call()
        assert (world.clock(), len(held.request.messages)) == (NOON_MS + number * 10_000, 1)
        assert lanes(world) == {"cron": 1, "cron-nested": 1}
        held.answer(reply)
    assert await history(world, job) == ["ok", "ok"]
    assert world.delivered == [(CHAT, "one"), (CHAT, "three")]
    assert {event.session_key for event in world.seen(Started)} == {f"agent:main:cron:{job.id}"}


async def test_a_result_with_no_chat_is_shown_in_the_main_session_and_a_used_job_goes(world):
    await world.start()
    job = await world.add_job(schedule={"at": iso_time(NOON_MS + 5000)})
    (await world.next_call()).answer("the report")
    assert await history(world, job) == ["ok"]
    assert not world.automation.jobs.by_id
    [row] = (await world.engine.sessions.history(MAIN)).rows
    assert row.message["content"][0]["text"] == "the report"


async def test_width_one_holds_across_a_restart_and_each_job_runs_once(world):
    await world.start({"cron": {"maxConcurrentRuns": 1}})
    jobs = [await world.add_job(HOUR_MS, name=f"job{number}", delivery=TO_CHAT) for number in range(3)]
    await world.automation.cron.run_now(jobs[2].id)
    await world.next_call()
    await world.automation.cron.run_now(jobs[0].id)
    assert await world.automation.cron.run_now(jobs[0].id) is None
    await world.restart()
    for name in ("job2", "job0"):
        held = await world.next_call()
        assert not await world.maybe_call()
        assert name in held.news
        assert lanes(world) == {"cron": 1, "cron-nested": 1}
        held.answer(name)
    assert not await world.maybe_call()
    assert [text for _, text in world.delivered] == ["job2", "job0"]
    assert {job.state.next_run_at_ms for job in world.automation.jobs.by_id.values()} == {NOON_MS + HOUR_MS}


@pytest.mark.parametrize(("missed", "expected"), [("run", ["ok"]), ("skip", ["skipped"])])
@pytest.mark.parametrize("how", ["downtime", "suspend"])
async def test_missed_runs(world, missed, expected, how):
    await world.start()
    job, later = await world.add_job(HOUR_MS, missed=missed), await world.add_job(24 * HOUR_MS)
    if how == "downtime":
        await world.stop()
    world.skipped_ms += 5 * HOUR_MS + 10 * MINUTE_MS
    await (world.restart() if how == "downtime" else trio.sleep(30))
    assert len(await world.drain()) == expected.count("ok")
    assert (await history(world, job), await history(world, later)) == (expected, [])
    assert world.automation.jobs.get(job.id).state.next_run_at_ms == NOON_MS + 6 * HOUR_MS


async def test_a_clock_that_is_set_back_repeats_no_run(world):
    await world.start()
    job = await world.add_job(schedule={"expr": "* * * * *", "tz": "UTC"})
    held = await world.next_call(61)
    world.skipped_ms -= 30_000
    held.answer("ok")
    assert not await world.maybe_call(80)
    assert await history(world, job) == ["ok"]


@pytest.mark.parametrize(("uses_a_tool", "expected"), [(False, ["error", "error", "ok"]), (True, ["error"])])
async def test_a_failed_run_is_retried_unless_it_has_acted(world, uses_a_tool, expected):
    await world.start({"cron": {"retry": {"backoffMs": [1000]}}})
    fault = ModelError("No.", "bad_request")
    world.model.steps += [call("sessions_list"), fault] if uses_a_tool else [fault, fault, "fine"]
    job = await world.add_job(schedule={"at": iso_time(NOON_MS + 1000)}, deleteAfterRun=False)
    await trio.sleep(20)
    assert await history(world, job) == expected
    assert not world.automation.jobs.get(job.id).enabled


async def test_a_person_waits_behind_one_reminder_and_not_a_crowd(world):
    await world.start()
    for number in range(30):
        await world.add_job(10_000, f"reminder {number}")
    first = await world.next_call()
    await world.send("hello")
    asked_at = trio.current_time()
    first.answer("ok")
    assert "hello" in (await world.next_call()).news
    assert trio.current_time() == asked_at


async def test_a_job_that_is_changed_while_it_runs_keeps_its_new_time(world):
    await world.start()
    job = await world.add_job(schedule={"at": iso_time(NOON_MS + 1000)})
    held = await world.next_call()
    await world.automation.jobs.update(job.id, {"schedule": {"at": iso_time(NOON_MS + 20_000)}})
    held.answer("ok")
    await world.next_call()
    assert world.clock() == NOON_MS + 20_000


async def test_runs_can_be_cancelled_running_or_waiting_and_can_time_out(world):
    await world.start({"cron": {"maxConcurrentRuns": 1}})
    jobs = [await world.add_job(HOUR_MS, payload={"message": "x", "timeoutSeconds": 5}) for _ in range(3)]
    running, waiting, _ = [await world.automation.cron.run_now(job.id) for job in jobs]
    held, tasks = await world.next_call(), world.automation.tasks
    assert not await tasks.cancel(running, GUEST)
    assert [await tasks.cancel(each) for each in (waiting, running, running)] == [True, True, False]
    assert held.hung_up.is_set()
    await trio.sleep(6)
    assert [status for _, status in await world.statuses()] == ["cancelled", "cancelled", "timed_out"]
    assert (lanes(world), len(world.model.requests)) == ({}, 2)


@pytest.mark.parametrize(
    ("spec", "complaint"),
    [
        ({"schedule": {"at": "2020-01-01T00:00Z"}}, "no time in the future"),
        ({"payload": {"kind": "command", "argv": []}}, "A payload is"),
        ({"payload": {"message": " "}}, "A payload is"),
        ({"payload": "hello"}, "invalid cron job"),
        ({"agentId": "nobody"}, "no agent"),
        ({"payload": {"argv": ["ls"]}, "sessionTarget": "main"}, "is isolated"),
        ({"delivery": {"mode": "mail"}}, "delivery.mode"),
        ({"delivery": {"mode": "webhook"}}, "an http:// or https:// URL"),
        ({"delivery": {"mode": "webhook", "to": "http://me:secret@127.0.0.1/"}}, "without a password"),
        ({"trigger": {"script": "x"}}, "Trigger"),
    ],
)
async def test_a_job_that_could_never_run_is_refused(world, spec, complaint):
    await world.start()
    with pytest.raises(InvalidRequest, match=complaint):
        await world.add_job(**spec)
    assert not world.automation.jobs.by_id


async def test_the_tool_hands_on_the_route_and_the_tools_of_its_turn(world):
    await world.start()
    sending = {"route": CHAT, "options": TurnOptions(tools=("cron", "read"))}
    spec = {"schedule": {"everyMs": 10_000}, "payload": {"message": "look", "toolsAllow": ["read", "exec"]}}
    added = await world.use("cron", sending=sending, action="add", job=spec)
    await world.turn("elsewhere", "NO_REPLY", route=type(CHAT)(channel="chat", to="other"))
    held = await world.next_call()
    assert tool_names(held) == {"read"}
    held.answer("seen")
    await trio.sleep(1)
    await world.engine.sessions.patch(MAIN, {"sendPolicy": "deny"})
    (await world.next_call()).answer("muted")
    await trio.sleep(1)
    assert world.delivered == [(CHAT, "seen")]
    assert [run["summary"] for run in await world.use("cron", action="runs", jobId=added["id"])] == ["muted", "seen"]
    assert (await world.use("cron", action="update", id=added["id"], patch={"enabled": False}))["next"] == "off"
    assert await world.use("cron", action="remove", jobId=added["id"]) == {"removed": True}


async def test_a_guest_has_no_tools_for_background_work(world):
    await world.start()
    names = tool_names(await world.turn("hi", key="guest", sender=GUEST))
    assert not [name for name in names if name.startswith(("cron", "sessions_"))]


async def test_a_guest_who_is_given_cron_stays_a_guest_in_their_own_chat(world):
    await world.start({"clawtrio": {"guestTools": ["cron"]}})
    owners = await world.add_job(HOUR_MS)

    async def use(**arguments):
        return await world.use("cron", "guest", {"sender": GUEST, "route": CHAT}, **arguments)

    spec = {"schedule": {"everyMs": 10_000}, "payload": {"message": "look"}, "maker": {"id": "x", "owner": True}}
    assert "answers here" in await use(action="add", job={**spec, "delivery": {"to": "other"}})
    assert "another session" in await use(action="add", job={**spec, "sessionTarget": "session:main"})
    assert "must be the id" in await use(action="remove", jobId=owners.id)
    added = await use(action="add", job=spec)
    assert "another session" in await use(action="update", jobId=added["id"], patch={"sessionTarget": "session:main"})
    assert "answers here" in await use(action="update", jobId=added["id"], patch={"sessionKey": "main"})
    assert await use(action="list") == [added]
    held = await world.next_call()
    assert "exec" not in tool_names(held)
    assert "other than your owner" in held.request.system


async def test_a_job_stops_running_when_its_maker_is_no_longer_the_owner(world):
    await world.start()
    spec = {"schedule": {"everyMs": 10_000}, "payload": {"message": "look"}}
    job = await world.automation.jobs.add(spec, Sender(id=GUEST.id, owner=True))
    (await world.next_call()).answer("ok")
    world.engine.check_rights("chat", lambda _: GUEST)
    assert not await world.maybe_call(15)
    assert await history(world, job) == ["ok", "error"]


def theirs(job_id, **more):
    spec = {"schedule": {"kind": "every", "everyMs": HOUR_MS}, "payload": {"kind": "agentTurn", "message": "x"}}
    return {"id": job_id, "name": job_id, "createdAtMs": NOON_MS - 5000, **spec, **more}


async def test_openclaws_jobs_are_taken_over_once_and_its_files_stay(world):
    (folder := world.state / "state").mkdir()
    db = sqlite3.connect(folder / "openclaw.sqlite", isolation_level=None)
    db.execute("PRAGMA journal_mode=WAL")
    db.execute("CREATE TABLE cron_jobs (job_json, enabled, next_run_at_ms, last_run_at_ms, sort_order)")

    def store(job):
        db.execute("INSERT INTO cron_jobs VALUES (?, 1, ?, NULL, 0)", (json.dumps(job), NOON_MS + HOUR_MS))

    for job in (theirs("a"), theirs("b"), theirs("shell", payload={"kind": "command"}), theirs("bad", schedule=7)):
        store(job)
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    await world.start()
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before
    await world.automation.jobs.remove("a")
    store(theirs("c"))
    db.close()
    await world.restart()
    jobs = world.automation.jobs.by_id
    assert {name: job.enabled for name, job in jobs.items()} == {"b": True, "c": True, "shell": False}
    assert "A payload is" in jobs["shell"].state.last_error
    assert not await world.maybe_call()


@pytest.mark.parametrize(("ending", "count"), [("]}", 1), ("", 0)])
async def test_the_file_of_older_versions(world, caplog, ending, count):
    (world.state / "cron").mkdir()
    job = theirs("old", schedule={"kind": "at", "atMs": NOON_MS - HOUR_MS})
    (world.state / "cron/jobs.json").write_text(f"\ufeff// Mine\r\n{{jobs: [{json.dumps(job)},{ending}")
    await world.start()
    assert len(await world.drain()) == count
    assert ("cannot be read" in caplog.text) == (not count)
