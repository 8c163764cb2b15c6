"""What was said while the gateway was down, on the services that do not simply keep it."""

import random
from contextlib import asynccontextmanager

import pytest
import trio

from clawtrio.channels import bookmarks, slack
from clawtrio.engine.engine import Engine
from tests.channels.scene import on, until
from tests.channels.services import Discord, Signal, Slack

IN_GROUP = {"group": True, "mention": True}
IN_THREAD = {**IN_GROUP, "thread": True}


def last_word(request):
    return request.messages[-1].content.split()[-1]


@asynccontextmanager
async def echoing(scene, **settings):
    config = {"messages": {"queue": {"mode": "followup"}}}
    async with scene.running(config, connected=False, allowFrom=["*"], dmPolicy="open", **settings):
        scene.model.otherwise = last_word
        while scene.model.held_calls:  # Catching up has begun already.
            call = await scene.next_call()
            call.answer(last_word(call.request))
        await scene.status(lambda status: status["connected"])
        yield


async def serve(scene, *people, **where):
    """These talk to the bot, in this order, and then it goes down."""
    async with echoing(scene):
        for who in people:
            scene.fake.say(who, "hello", **where)
        await until(lambda: len(scene.fake.shown) == len(people))
        await scene.settled()
    scene.fake.shown.clear()


def miss(fake, who, *texts, **where):
    for text in texts:
        fake.say(who, text, **where)
    fake.forget_events()


async def stored_bookmarks(scene):
    return await scene.engine.records.all(f"channel-bookmarks:{scene.fake.name}:default")


def forget_run_ids(monkeypatch):
    """As after a week: whatever is handed to the engine from now on runs, even if it has run before."""
    submit = Engine.submit

    async def submit_as_new(engine, *arguments, run_id, **options):
        return await submit(engine, *arguments, run_id=f"{run_id}-later", **options)

    monkeypatch.setattr(Engine, "submit", submit_as_new)


@on(Slack, Discord)
async def test_every_chat_is_read_the_latest_first_and_a_live_one_does_not_wait_its_turn(scene):
    fake, people = scene.fake, scene.fake.add_people(55)
    await serve(scene, *people)
    miss(fake, "p0", "missed")
    miss(fake, "p1", "missed")
    async with echoing(scene):
        fake.say("p1", "live")
        await scene.shows("p1", "missed", "live")
        await scene.shows("p0", "missed")
    chats = [chat for _, chat in fake.reads]
    assert chats.index("p1") < 40
    assert [chat for chat in chats if chat != "p1"] == [who for who in reversed(people) if who != "p1"]


@on(Slack, Discord)
@pytest.mark.parametrize("is_long", [False, True], ids=["short", "long"])
async def test_a_slow_chat_holds_up_no_other_and_a_second_downtime_loses_nothing(scene, is_long):
    fake = scene.fake
    await serve(scene, "bob", "ann")
    miss(fake, "ann", "a1", "a2")
    miss(fake, "bob", "b1")
    fake.unreadable["ann"] = "slow"
    async with echoing(scene):
        held = fake.say("ann", "a3")
        fake.say("owner", "o1")
        fake.say("bob", "b2")
        await scene.shows("owner", "o1")
        await scene.shows("bob", "b1", "b2")
        await scene.settled()
        assert (fake.texts("ann"), held.number in fake.acknowledged) == ([], False)
    fake.unreadable.clear()
    fake.say("owner", "o2")
    if is_long:
        fake.forget_events()
    async with echoing(scene):
        await scene.shows("ann", "a1", "a2", "a3")
        await scene.shows("owner", "o1", "o2")
        await scene.settled()
        assert fake.texts("bob") == ["b1", "b2"]


@on(Slack, Discord)
async def test_a_message_that_waited_for_history_is_delivered_again_after_a_restart(scene):
    fake = scene.fake
    await serve(scene, "ann")
    fake.forget_events()
    fake.unreadable["ann"] = "slow"
    async with echoing(scene):
        fake.say("ann", "held")
        fake.say("bob", "later")
        await scene.shows("bob", "later")
        await scene.settled()
    fake.unreadable["ann"] = "gone"
    async with echoing(scene):
        await scene.shows("ann", "held")


@on(Slack, Discord)
async def test_history_that_fails_costs_no_live_message_and_is_read_later(scene):
    fake = scene.fake
    await serve(scene, "owner", "bob", "ann")
    for who in ("owner", "ann"):
        miss(fake, who, "missed")
    fake.unreadable |= {"ann": "down", "bob": "gone"}
    async with echoing(scene):
        for who in ("ann", "bob"):
            fake.say(who, "live")
            await scene.shows(who, "live")
        await scene.shows("owner", "missed")
        del fake.unreadable["ann"]
        await scene.shows("ann", "live", "missed")
    assert [chat for _, chat in fake.reads].count("bob") == 1


@on(Slack, Discord)
async def test_more_live_messages_than_may_be_held_keep_their_order(scene, monkeypatch):
    monkeypatch.setattr(bookmarks, "MAX_HELD", 2)
    fake = scene.fake
    await serve(scene, "ann")
    miss(fake, "ann", "m0")
    fake.read_faults.append("limited")
    async with echoing(scene):
        for number in range(1, 6):
            fake.say("ann", f"m{number}")
        await scene.shows("ann", *(f"m{number}" for number in range(6)))


@on(Slack, Discord)
async def test_chatter_that_came_live_is_not_read_again(scene):
    async with echoing(scene):
        scene.fake.say("ann", "hello", **IN_GROUP)
        chatter = scene.fake.say("ann", "chatter", group=True)
        await trio.sleep(2 * bookmarks.SAVE_EVERY_S)
        (stored,) = (await stored_bookmarks(scene)).values()
        assert stored.endswith(str(chatter.number))


@on(Slack, Discord)
async def test_what_was_answered_ahead_of_a_bookmark_is_not_answered_again_a_week_later(scene, monkeypatch):
    fake = scene.fake
    await serve(scene, "ann")
    miss(fake, "ann", "missed")
    fake.unreadable["ann"] = "down"
    async with echoing(scene):
        fake.say("ann", "live")
        await scene.shows("ann", "live")
        await scene.settled()
    fake.unreadable.clear()
    miss(fake, "ann", "last")
    forget_run_ids(monkeypatch)
    async with echoing(scene):
        await scene.shows("ann", "live", "missed", "last")


@on(Slack)
async def test_a_reply_that_was_also_sent_to_the_channel_is_not_answered_again_a_week_later(scene, monkeypatch):
    fake = scene.fake
    await serve(scene, "ann", **IN_GROUP)
    await serve(scene, "ann", **IN_THREAD)
    fake.history[-1]["subtype"] = "thread_broadcast"
    miss(fake, "ann", "last", **IN_GROUP)
    forget_run_ids(monkeypatch)
    async with echoing(scene):
        await until(lambda: "last" in fake.texts("group"))
        await scene.settled()
        assert fake.texts("group") == ["last"]


@on(Slack, Discord)
async def test_chats_that_are_gone_or_beyond_the_limit_are_forgotten(scene, monkeypatch):
    monkeypatch.setattr(bookmarks, "MAX_BOOKMARKS", 2)
    fake = scene.fake
    await serve(scene, "owner", "ann", "bob")
    fake.unreadable["bob"] = "gone"
    for _ in range(2):
        fake.forget_events()
        async with echoing(scene):
            await trio.sleep(60)
            assert [place.split()[-1] for place in await stored_bookmarks(scene)] == [fake.chats["ann"]]
    assert [chat for _, chat in fake.reads] == ["bob", "ann", "ann"]


@on(Slack, Discord)
async def test_a_long_rate_limit_on_history_holds_no_live_message(scene, monkeypatch):
    for module in ("fake", "services"):
        monkeypatch.setattr(f"tests.channels.{module}.RETRY_AFTER_S", 900)
    fake = scene.fake
    await serve(scene, "bob", "ann")
    miss(fake, "bob", "missed")
    fake.read_faults.append("limited")
    async with echoing(scene):
        await until(lambda: fake.reads)
        for who in ("ann", "bob"):
            fake.say(who, "live")
            await until(lambda: fake.texts(who), within_s=60)  # noqa: B023
        await until(lambda: fake.texts("bob") == ["live", "missed"], within_s=2000)


@on(Slack, Discord, Signal)
@pytest.mark.parametrize("seed", range(2))
async def test_any_run_of_stops_and_broken_connections_loses_nothing_and_keeps_the_order(scene, seed, monkeypatch):
    monkeypatch.setattr(bookmarks, "MAX_ATTEMPTS", 20)  # Past them the order is given up.
    fake, chance, said = scene.fake, random.Random(seed), {"owner": [], "ann": [], "bob": []}
    await serve(scene, *said)

    def talk():
        for who in chance.choices(list(said), k=chance.randrange(3)):
            said[who].append(f"m{len(said[who])}")
            fake.say(who, said[who][-1])

    def lose_events():
        if chance.random() < 0.6:
            fake.receive() if isinstance(fake, Signal) else fake.forget_events()

    for _ in range(4):
        talk()
        lose_events()
        async with echoing(scene):
            for _ in range(chance.randrange(4)):
                fake.read_faults += [chance.choice([None, None, None, "down"]), None]
                talk()
                await trio.sleep(chance.choice([0, 0.1, 1, 3]))
                if chance.random() < 0.4:
                    fake.cut_connections()
                    talk()
                    lose_events()
    async with echoing(scene):
        await until(lambda: all(set(texts) <= set(fake.texts(who)) for who, texts in said.items()))
    # A reply that is cut off on its way may be sent twice.
    assert {who: list(dict.fromkeys(fake.texts(who))) for who in said} == said


@on(Slack)
async def test_slack_reads_chats_and_threads_of_any_length_in_order(scene, monkeypatch):
    monkeypatch.setattr(slack, "MAX_BATCH", 4)
    fake = scene.fake
    await serve(scene, "ann", **IN_THREAD)
    await serve(scene, "ann", **IN_GROUP)
    for number in range(7):  # More than a page, and than a batch.
        miss(fake, "ann", f"top{number}", **IN_GROUP)
        miss(fake, "ann", f"thread{number}", **IN_THREAD)
    fake.history[-1]["subtype"] = "thread_broadcast"
    miss(fake, "ann", "chatter", group=True)
    fake.read_faults += [None, "limited", None, "down"]
    for _ in range(2):
        async with echoing(scene):
            await trio.sleep(120)
            await scene.settled()
            for name, in_thread in (("top", False), ("thread", True)):
                assert [each.text for each in fake.shown if each.thread == in_thread] == [
                    f"{name}{n}" for n in range(7)
                ]


@on(Discord)
async def test_discord_reads_page_after_page_and_then_resumes_without_reading(scene):
    fake = scene.fake
    await serve(scene, "ann", **IN_GROUP)
    miss(fake, "ann", *["chatter"] * 1010, group=True)
    miss(fake, "ann", "missed", **IN_GROUP)
    for _ in range(2):
        async with echoing(scene):
            await scene.shows("group", "missed")
            await trio.sleep(10)
    assert (fake.identifies, len(fake.reads)) == (2, 11)


@pytest.mark.parametrize(
    ("service", "position"),
    [
        (Discord, {"session": None, "last_message": 1, "recent_chats": ["8777"]}),
        (Discord, {"bookmarks": {"8777": "1"}}),
        (Slack, {"channel C0GARDEN": "1600000000.000001"}),
    ],
)
async def test_the_bookmarks_of_earlier_versions_hold_and_a_missed_sender_has_their_roles(scene, position):
    fake = scene.fake
    async with scene.running(connected=False, enabled=False):
        await scene.engine.records.put("channel-position", f"{fake.name}:default", position)
    for texts in (["one"], ["one", "two"]):
        miss(fake, "ann", texts[-1], **IN_GROUP)
        async with echoing(scene, **({"guilds": {"7000": {"roles": ["55"]}}} if isinstance(fake, Discord) else {})):
            await scene.shows("group", *texts)
            await scene.settled()


@on(Signal)
async def test_signal_asks_for_what_the_daemon_took_while_nobody_listened(scene):
    fake = scene.fake
    fake.say("ann", "answered by another program")
    fake.receive()
    await serve(scene, "ann")
    for texts in (["one"], ["one", "two"]):
        fake.say("ann", texts[-1])
        fake.receive()
        async with echoing(scene):
            await scene.shows("ann", *texts)
            await scene.settled()
        fake.received, fake.run = [], 2  # The daemon is restarted.
