"""What a stop in the middle of things leaves, and what the next start makes of it."""

import pytest
import trio

from clawtrio import Route, Sender, events
from clawtrio.errors import DeliveryError, ModelError, StorageError, Unavailable
from clawtrio.testing import call as tool_call
from tests.support.crashing_disk import FullDisk
from tests.support.world import GUEST, MAIN, ended, queue

CHAT = Route(channel="chat", to="Ab/Cd+E=")


async def outcome_of(world, turn):
    await trio.sleep(1)
    return (await world.engine.turns.get(turn.run_id)).outcome


def user_texts(entries):
    return [e["message"]["content"] for e in entries if e["type"] == "message" and e["message"]["role"] == "user"]


async def test_pending_turns_run_once_and_in_order_after_a_restart(world):
    await world.start(queue(mode="followup"))
    first, _ = await world.begin("in-flight")
    await world.send_all("queued-0", "queued-1")
    await world.restart()
    with pytest.raises(Unavailable):
        await first.outcome()
    await world.send("newer")
    assert [call.news.split()[-1] for call in await world.drain()] == ["in-flight", "queued-0", "queued-1", "newer"]
    assert user_texts(await world.entries()) == ["in-flight", "queued-0", "queued-1", "newer"]
    assert (await outcome_of(world, first)).text == "ok"


async def test_a_run_resumes_with_its_steering_and_repeats_no_tool(world):
    runs = []

    async def pay(bill: int) -> str:
        """Pay a bill."""
        runs.append(bill)
        await trio.sleep(bill)
        return f"paid-{bill}"

    await world.start(tools=[pay])
    first, call = await world.begin("start")
    steer = await world.send("steer")
    call.answer(["Paying.", tool_call("pay", bill=0)])
    (await world.next_call()).answer([tool_call("pay", bill=1), tool_call("pay", bill=100)])
    await trio.sleep(5)
    await world.restart()
    call = await world.next_call()
    assert "paid-1" in call.news
    assert "interrupted" in call.news
    call.answer("Done.")
    assert (await outcome_of(world, first)).text == "Paying.\n\nDone."
    assert (await outcome_of(world, steer)).answered_by == first.run_id
    assert (sorted(runs), user_texts(await world.entries())) == ([0, 1, 100], ["start", "steer"])


async def test_orderly_restarts_do_not_use_up_a_turns_resumes(world):
    await world.start()
    turn, _ = await world.begin("patient")
    for _ in range(5):
        await world.restart()
        call = await world.next_call()
    call.answer("ok")
    assert (await outcome_of(world, turn)).status == "answered"


@pytest.mark.parametrize("now", [None, Sender(id="device:a")])
async def test_a_senders_rights_are_checked_again(world, now):
    await world.start(paused=True)
    turn = await world.send("do it", sender=Sender(id="device:a", owner=True))
    engine = await world.restart()
    engine.check_rights("device", lambda _: now)
    engine.start()
    assert "rights" in (await outcome_of(world, turn)).reason
    assert not world.model.requests


async def test_a_turn_for_an_agent_that_has_left_the_config_fails(world):
    await world.start({"agents": {"list": [{"id": "main"}, {"id": "work"}]}})
    turn, _ = await world.begin("hi", "agent:work:main")
    await world.stop()
    await world.start()
    assert "no agent 'work'" in (await outcome_of(world, turn)).reason


def fail_writes(monkeypatch, target, *names):
    async def refuse(*_, **__):
        raise StorageError("No space left on device")

    for name in names:
        monkeypatch.setattr(target, name, refuse)


async def test_a_full_disk_is_never_an_acknowledgement(world):
    engine = await world.start()
    with pytest.MonkeyPatch.context() as patch:
        fail_writes(patch, type(engine._core.storage), "accept")
        with pytest.raises(StorageError):
            await world.send("lost", run_id="r")
    assert "again" in (await world.turn("again", run_id="r")).news


async def test_a_reply_that_cannot_be_stored_is_a_failure_that_stands(world):
    engine = await world.start()
    turn, call = await world.begin("hello")
    with pytest.MonkeyPatch.context() as patch:
        fail_writes(patch, type(engine._busy.by_key[MAIN].run.conversation.claim), "commit")
        fail_writes(patch, type(engine._core.storage), "settle")
        call.answer("ok")
        assert "No space" in (await ended(turn)).reason
        assert (await world.ask("hello", run_id=turn.run_id)).status == "failed"
    await trio.sleep(60)
    await world.restart()
    assert (await outcome_of(world, turn)).status == "failed"
    assert not await world.drain()


async def test_a_message_aborted_on_a_full_disk_does_not_run_after_a_restart(world):
    engine = await world.start()
    turn, _ = await world.begin("hello")
    with FullDisk():
        assert await engine.abort(MAIN) == [turn.run_id]
        told = await turn.outcome()
        await world.stop()
    assert (told.status, told.reason) == ("aborted", "user")
    await world.restart()
    assert await outcome_of(world, turn) == told
    assert not await world.drain()


async def test_a_refused_outcome_is_written_once_however_many_wait_for_it(world, monkeypatch):
    engine = await world.start()
    turn, _ = await world.begin("hello")
    with FullDisk():
        await engine.abort(MAIN)
    written, settle = [], engine._core.storage.settle

    async def noting(outcomes):
        written.extend(outcome.run_id for outcome in outcomes)
        await settle(outcomes)

    monkeypatch.setattr(engine._core.storage, "settle", noting)
    async with trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(engine._core.ledger.require_stored, MAIN)
    assert written == [turn.run_id]


async def test_turns_say_what_they_wait_behind(world):
    engine = await world.start(queue(mode="followup"))
    first, call = await world.begin("one")
    call.stream("So far")
    second, third = await world.send_all("two", "three")
    states = [(s.phase, s.position, s.behind, s.reply) for s in engine.turns.pending()]
    assert states == [
        ("running", None, None, "So far"),
        ("queued", 1, first.run_id, None),
        ("queued", 2, second.run_id, None),
    ]
    await engine.abort(MAIN, third.run_id)
    assert [state.outcome.status for state in await engine.turns.ended(MAIN)] == ["aborted"]
    assert await engine.turns.get("never-sent") is None


def courier_into(sent, failures=()):
    failures = list(failures)

    async def courier(outgoing):
        if failures:
            raise failures.pop(0)
        sent.append((outgoing.route.to, outgoing.text))

    return courier


async def test_a_reply_waits_on_disk_for_its_channel_and_goes_out_once(world):
    sent = []
    await world.start()
    await world.turn("from the chat", "to the chat", route=CHAT)
    await world.turn("from the terminal", "to the terminal")
    for _ in range(2):
        (await world.restart()).add_channel("chat", courier_into(sent))
        await trio.sleep(1)
    assert sent == [("Ab/Cd+E=", "to the chat")]
    assert (await world.engine.sessions.get(MAIN)).stored["lastTo"] == "Ab/Cd+E="


async def test_replies_keep_their_order_through_a_rate_limit(world):
    sent = []
    engine = await world.start()
    engine.add_channel(
        "chat", courier_into(sent, [DeliveryError("429", retry_after_s=30), DeliveryError("gone", permanent=True)])
    )
    for reply in ("refused", "second", "NO_REPLY", "third"):
        await world.turn("hi", reply, route=CHAT)
    await trio.sleep(29)
    assert not sent
    await trio.sleep(2)
    assert [text for _, text in sent] == ["second", "third"]


async def test_a_chat_is_told_of_a_drop_and_a_guest_is_not_told_why_a_turn_failed(world):
    sent = []
    engine = await world.start(queue(mode="followup", cap=1, drop="new"))
    engine.add_channel("chat", courier_into(sent))
    _, call = await world.begin("start", route=CHAT, sender=GUEST)
    await world.send_all("fits", "does not fit", route=CHAT, sender=GUEST)
    call.answer(ModelError("account 42 is overdrawn", "bad_request"))
    await world.drain()
    dropped, failed, _ = (text for _, text in sent)
    assert "does not fit" in dropped
    assert "No answer" in failed
    assert "account" not in failed
    assert len(world.seen(events.Ended)) == 3


@pytest.mark.parametrize(
    ("policy", "command", "delivered"),
    [
        ({"default": "deny"}, None, False),
        ({"default": "deny"}, "/send on", True),
        ({}, "/send off", False),
        ({"default": "deny", "rules": [{"action": "allow", "match": {"channel": "Chat"}}]}, None, True),
        ({"rules": [{"action": "allow"}, {"action": "deny", "match": {"chatType": "group"}}]}, None, False),
        ({"rules": [{"action": "deny", "match": {"keyPrefix": "chat:group:"}}]}, None, False),
        ({"rules": [{"action": "deny", "match": {"rawKeyPrefix": "agent:work:"}}]}, None, True),
    ],
)
async def test_the_send_policy(world, policy, command, delivered):
    sent = []
    engine = await world.start({"session": {"sendPolicy": policy}})
    engine.add_channel("chat", courier_into(sent))
    if command:
        await world.ask(command, "chat:group:1")
    await world.turn("hi", key="chat:group:1", route=CHAT)
    await trio.sleep(1)
    assert bool(sent) == delivered


async def test_a_session_is_not_deleted_before_the_outcomes_of_its_turns_are_stored(world):
    """Or a crash would run such a turn again, and bring the session back."""
    engine = await world.start()
    await world.begin("hello")
    with pytest.MonkeyPatch.context() as patch:
        fail_writes(patch, type(engine._busy.by_key[MAIN].run.conversation.claim), "commit")
        fail_writes(patch, type(engine._core.storage), "settle")
        with pytest.raises(StorageError):
            await engine.sessions.delete(MAIN)
    assert await engine.sessions.delete(MAIN) is not None
    assert not await engine._core.storage.pending()
