"""Background work does not give a guest's words the owner's tools unasked."""

import pytest
import trio

from clawtrio import events
from clawtrio.automation.hooks import Hooks, WakeHook
from clawtrio.envelope import TurnOptions
from clawtrio.testing import call
from tests.support.background import CHAT
from tests.support.world import GUEST, MAIN, defaults, used

GROUP = "agent:main:chat:group:7"
IN_GROUP = {"route": CHAT, "options": TurnOptions(supervised=True)}
EACH_MINUTE = {"schedule": {"everyMs": 60_000}}


async def use_with_leave(world, tool, key=GROUP, sending=IN_GROUP, allow=True, **arguments):
    def answer(event):
        if isinstance(event, events.ApprovalAsked):
            world.engine.approvals.answer(event.approval_id, allow)

    with world.engine.listen(answer):
        return await world.use(tool, key, sending, **arguments)


async def writes_unasked(world, held):
    held.answer(call("write", path="note.txt", content="x"))
    await trio.sleep(1)
    return (world.workspace / "note.txt").exists()


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        ("sessions_spawn", {"task": "dig"}),
        ("sessions_send", {"sessionKey": MAIN, "message": "dig"}),
        ("sessions_history", {"sessionKey": MAIN}),
        ("cron", {"action": "add", "job": EACH_MINUTE | {"payload": {"message": "dig"}}}),
    ],
)
async def test_a_tool_that_guests_have_too_does_not_hand_on_the_owners_rights_unasked(world, tool, arguments):
    await world.start({"clawtrio": {"guestTools": [tool]}, "tools": {"sessions": {"visibility": "agent"}}})
    await world.turn("a private matter")
    assert "did not approve" in await use_with_leave(world, tool, allow=False, **arguments)
    assert not await world.maybe_call(61)


@pytest.mark.parametrize(("context", "unasked"), [("fork", False), ("isolated", True)])
async def test_a_child(world, context, unasked):
    await world.start()
    await use_with_leave(world, "sessions_spawn", task="dig", context=context)
    assert await writes_unasked(world, await world.call_of("dig")) == unasked


async def test_the_turn_that_brings_a_result(world):
    await world.start()
    await use_with_leave(world, "sessions_spawn", task="dig")
    (await world.call_of("dig")).answer("found gold")
    assert not await writes_unasked(world, await world.call_of("found gold"))


@pytest.mark.parametrize(
    ("field", "is_reset", "unasked"), [("text", False, False), ("text", True, True), ("message", False, True)]
)
async def test_a_job(world, field, is_reset, unasked):
    await world.start()
    await use_with_leave(world, "cron", action="add", job=EACH_MINUTE | {"payload": {field: "oven"}})
    await (world.ask("/new", GROUP) if is_reset else world.restart())
    assert await writes_unasked(world, await world.next_call(61)) == unasked


async def test_a_childs_result_does_not_make_a_guest_of_a_webhook(world):
    engine = await world.start()
    await Hooks(engine, world.automation).wake(WakeHook(text="ping"))
    (await world.next_call()).answer("NO_REPLY")
    await use_with_leave(world, "sessions_spawn", MAIN, {"options": TurnOptions(background=True)}, task="dig")
    (await world.call_of("dig")).answer("found gold")
    (await world.call_of("found gold")).answer("NO_REPLY")
    assert await writes_unasked(world, (await world.begin("write a note"))[1])


async def test_a_job_of_a_guest_stays_theirs_when_the_owner_changes_it(world):
    await world.start()
    job = await world.automation.jobs.add({"schedule": {"everyMs": 60_000}, "payload": {"message": "x"}}, GUEST)
    await world.use("cron", action="update", jobId=job.id, job={"payload": {"timeoutSeconds": 5}})
    changed = world.automation.jobs.get(job.id)
    assert (changed.payload.timeout_seconds, changed.maker) == (5, GUEST)


async def next_flush(world):
    """Brings the context near its limit, and returns all that the flush is shown."""
    await world.turn("I like tea", "Tea it is.", tokens=177_000)
    flush = await world.next_call()
    assert "replaced by a summary" in flush.news
    flush.answer(call("write", path="memory/notes.md", content="Likes tea."))
    (await world.next_call()).answer("NO_REPLY")
    await trio.sleep(1)
    assert "Likes tea." in (world.workspace / "memory/notes.md").read_text()
    return repr(flush.request)


async def test_after_a_webhook_the_flush_is_shown_only_the_turns_that_the_owner_watched(world):
    engine = await world.start(defaults(compaction={"keepRecentTokens": 100}))
    await world.turn("I have a cat")
    world.model.steps += [call("read", path="poison.txt"), "The poison is noted."]
    await Hooks(engine, world.automation).wake(WakeHook(text="remember the poison"))
    await trio.sleep(1)
    await world.turn("a job", "More poison.", options=TurnOptions(background=True))
    await world.restart()
    shown = await next_flush(world)
    assert all(words in shown for words in ("I have a cat", "I like tea", "Tea it is."))
    assert "poison" not in shown
    await world.turn("a long job", "poison " * 500, options=TurnOptions(background=True))
    await world.turn("one more", "The last poison.", options=TurnOptions(background=True))
    world.model.steps += ["A summary with poison."]
    await world.engine.sessions.compact(MAIN)
    assert "poison" not in await next_flush(world)


async def test_a_session_of_webhooks_alone_has_nothing_to_flush(world):
    engine = await world.start()
    await Hooks(engine, world.automation).wake(WakeHook(text="ping"))
    (await world.next_call()).answer("NO_REPLY", used(177_000))
    assert not await world.maybe_call()
