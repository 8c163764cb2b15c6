"""Moments at which two things meet in the engine. The simulation finds such moments, and these tests pin them."""

import json
from contextlib import suppress
from pathlib import Path

import pytest
import trio

from clawtrio.envelope import Sender
from clawtrio.errors import Unavailable
from clawtrio.storage.local.disk import make_folder
from clawtrio.testing import call as tool_call
from tests.support.crashing_disk import CrashingDisk, FailingDisk
from tests.support.world import MAIN, ended, queue, run_inline


async def stored_outcome(world, turn):
    await trio.sleep(5)
    return (await world.engine.turns.get(turn.run_id)).outcome


async def users_words(world):
    messages = [entry["message"] for entry in await world.entries() if entry["type"] == "message"]
    return " ".join(message["content"] for message in messages if message["role"] == "user")


def slow_down_the_disk(monkeypatch):
    async def run_slowly(function, *arguments, **_):
        await trio.lowlevel.checkpoint_if_cancelled()
        with trio.CancelScope(shield=True):
            await trio.sleep(0.01)
            return await run_inline(function, *arguments)

    monkeypatch.setattr(trio.to_thread, "run_sync", run_slowly)


@pytest.mark.parametrize("wait_s", [0, 0.005, 0.015, 0.025])
async def test_a_message_runs_if_and_only_if_it_was_accepted_before_a_shutdown(world, monkeypatch, wait_s):
    engine = await world.start()
    slow_down_the_disk(monkeypatch)
    turns, accepted = [engine.post(MAIN, text) for text in ("one", "two")], []

    async def listen(turn):
        with suppress(Unavailable):
            await turn.accepted()
            accepted.append(turn)

    async with trio.open_nursery() as nursery:
        for turn in turns:
            nursery.start_soon(listen, turn)
        await trio.sleep(wait_s)
        await world.restart()
    assert set(accepted) == {turn for turn in turns if world.engine.turns.handle(turn.run_id)}


async def abort_on_a_full_disk(world):
    await world.start(queue(mode="followup"))
    _, call = await world.begin("first")
    unwanted = await world.send("unwanted")
    with FailingDisk(count=100):
        assert await world.engine.abort(MAIN, unwanted.run_id) == [unwanted.run_id]
    assert not world.engine.turns.are_stored
    return call, unwanted


async def test_an_outcome_that_the_disk_refused_is_stored_at_shutdown(world):
    _, unwanted = await abort_on_a_full_disk(world)
    await world.restart()
    assert (await stored_outcome(world, unwanted)).status == "aborted"


async def test_an_outcome_that_the_disk_refused_is_stored_before_the_next_run(world):
    call, _ = await abort_on_a_full_disk(world)
    call.answer("ok")
    await world.begin("next")
    assert world.engine.turns.are_stored


async def restart_without_the_lead(world, mode, *later):
    """The run had taken in "steer", and its first message is aborted before it can resume."""
    engine = await world.start(queue(mode=mode), paused=True)
    engine.start()
    lead, call = await world.begin("lead")
    for text in later:
        await world.send(text)
    call.answer("ok")
    await world.next_call()
    engine = await world.restart()
    await engine.abort(MAIN, lead.run_id)
    engine.start()
    await world.drain()


async def test_a_recovered_message_is_not_stored_again_when_it_steers(world):
    await restart_without_the_lead(world, "followup", "waits", "/steer overtook")
    assert await users_words(world) == "lead overtook waits"
    assert not world.engine.turns


async def test_messages_collected_with_a_recovered_one_reach_the_model(world):
    engine = await world.start(paused=True)
    engine.start()
    lead, call = await world.begin("lead")
    await world.send("stored")
    call.answer("ok")
    await world.next_call()
    await world.ask("/queue collect")
    await world.send("unstored")
    engine = await world.restart()
    await engine.abort(MAIN, lead.run_id)
    engine.start()
    await world.drain()
    assert await users_words(world) == "lead stored unstored"


async def test_a_sender_who_lost_their_rights_does_not_steer_after_a_restart(world):
    await world.start(paused=True)
    await world.send("allowed")
    revoked = await world.send("revoked", sender=Sender(id="device:a", owner=True))
    engine = await world.restart()
    engine.check_rights("device", lambda _: None)
    engine.start()
    assert [call.news.split()[-1] for call in await world.drain()] == ["allowed"]
    assert "rights" in (await stored_outcome(world, revoked)).reason


async def test_an_abort_at_the_end_of_a_model_call_spares_the_message_that_waits_to_steer(world):
    engine = await world.start()
    first, call = await world.begin("first")
    waiting = await world.send("waiting")
    call.answer("ok")
    assert await engine.abort(MAIN, first.run_id) == [first.run_id]
    await world.drain()
    assert (await ended(waiting)).status == "answered"


@pytest.mark.parametrize("shutdown_first", [False, True])
async def test_an_abort_that_is_reported_during_a_shutdown_stands(world, shutdown_first):
    async def linger() -> str:
        """Take a while to stop."""
        try:
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(1)

    async def abort():
        with suppress(Unavailable):
            reported.extend(await engine.abort(MAIN))

    engine, reported = await world.start(tools=[linger]), []
    turn, call = await world.begin("go")
    call.answer(tool_call("linger"))
    async with trio.open_nursery() as nursery:
        for step in (world.stop, abort) if shutdown_first else (abort, world.stop):
            await trio.sleep(0.1)
            nursery.start_soon(step)
    await world.restart()
    assert reported == ([] if shutdown_first else [turn.run_id])
    assert len(await world.drain()) == shutdown_first


@pytest.mark.parametrize("wait_s", [0.005, 0.015])
async def test_a_compaction_that_meets_a_delete_does_not_bring_the_session_back(world, monkeypatch, wait_s):
    engine = await world.start()
    await world.turn("hello")
    slow_down_the_disk(monkeypatch)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(engine.sessions.delete, MAIN)
        await trio.sleep(wait_s)
        with suppress(Unavailable):
            await engine.sessions.compact(MAIN)
    assert await engine.sessions.get(MAIN) is None


async def test_a_flush_that_ends_at_a_delete_does_not_bring_the_session_back(world):
    engine = await world.start()
    await world.turn("hello", tokens=177_000)
    (await world.next_call()).answer("NO_REPLY")
    await engine.sessions.delete(MAIN)
    await trio.sleep(1)
    assert await engine.sessions.get(MAIN) is None


async def test_a_run_is_found_after_a_restart_although_a_compaction_came_after_its_last_entry(world):
    engine = await world.start({"agents": {"defaults": {"compaction": {"keepRecentTokens": 1}}}}, paused=True)
    engine.start()
    await world.turn("earlier")
    await world.begin("unfinished")
    engine = await world.restart()
    await engine.sessions.add_custom_message(MAIN, "note", "A note.")
    world.model.otherwise = "Words."
    assert await engine.sessions.compact(MAIN)
    engine.start()
    await trio.sleep(5)
    assert await users_words(world) == "earlier unfinished"


async def test_a_message_that_steered_before_a_restart_is_not_dropped_after_it(world):
    engine = await world.start(queue(cap=1, drop="old"), paused=True)
    engine.start()
    lead, call = await world.begin("lead")
    steer = await world.send("steer")
    call.answer("ok")
    await world.next_call()
    engine = await world.restart()
    await world.send("newer")
    engine.start()
    await world.drain()
    assert (await stored_outcome(world, steer)).answered_by == lead.run_id


@pytest.mark.parametrize("step", [tool_call("read", path="none"), "ok"])
async def test_a_message_is_stored_only_after_the_drop_of_the_one_that_it_pushed_out(world, monkeypatch, step):
    """Or a crash between the two would bring the older one back, to run after the newer."""
    engine = await world.start(queue(cap=1, drop="old"))
    _, call = await world.begin("lead")
    await world.send("older")
    storage, may_settle = engine._core.storage, trio.Event()

    async def settle_late(*arguments, settle=storage.settle):
        await may_settle.wait()
        await settle(*arguments)

    monkeypatch.setattr(storage, "settle", settle_late)
    await world.send("newer")
    world.model.otherwise = "ok"
    call.answer(step)
    await trio.sleep(1)
    stored_early = any("newer" in path.read_text() for path in world.state.glob("agents/main/sessions/*.jsonl"))
    may_settle.set()
    await trio.sleep(1)
    assert (stored_early, await users_words(world)) == (False, "lead newer")


async def test_a_transcript_whose_first_write_failed_survives_a_power_cut_after_its_second(world):
    class FullAtFirst(CrashingDisk):
        failing = FailingDisk(count=2)  # The write, and the attempt to take it back.

        def around(self, step, call, *args):
            around = self.failing.around if step in ("write", "truncate") else super().around
            return around(step, call, *args)

    world.state, world.model.otherwise = world.state / "state", "ok"
    with FullAtFirst(world.state) as disk:
        await world.start()
        assert [(await world.ask(text)).status for text in ("one", "two")] == ["failed", "answered"]
        disk._crashes.clear()
        disk.crash_here("after the answer")
        crashes = disk._crashes.copy()
        await world.stop()
    for crash in crashes:
        assert any(b'"two"' in file[1] for path, file in crash.files.items() if path.suffix == ".jsonl"), crash


@pytest.mark.parametrize(("full_for_s", "status"), [(3, "answered"), (20, "failed")])
async def test_a_run_waits_a_while_for_the_disk_to_take_the_outcome_before_it(world, full_for_s, status):
    await world.start(queue(mode="followup"))
    _, call = await world.begin("first")
    second = await world.send("second")
    with FailingDisk(count=1000):
        call.answer("ok")
        assert not await world.maybe_call(full_for_s)
    await world.drain()
    assert (await ended(second)).status == status


async def test_a_transcript_without_a_readable_line_is_reported(world, caplog):
    engine = await world.start()
    await world.turn("hello")
    path = Path((await engine.sessions.get(MAIN)).session_file)
    path.write_text(json.dumps(await world.entries(), indent=2))
    await world.restart()
    await world.turn("again")
    assert "one JSON object a line" in caplog.text
    assert any("hello" in backup.read_text() for backup in path.parent.glob("*.bak.*"))


def test_a_folder_whose_first_sync_failed_is_synced_when_it_is_next_needed(tmp_path):
    with FailingDisk() as steps:
        with pytest.raises(OSError, match="No space"):
            make_folder(tmp_path / "sessions")
        make_folder(tmp_path / "sessions")
    assert steps.steps == ["sync_folder", "sync_folder"]
