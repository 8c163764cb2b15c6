"""An event with an odd field may be passed over, but holds up nothing behind it, not even after a restart."""

import pytest

from tests.channels.scene import on, until
from tests.channels.services import Discord, IMessage, Matrix, Signal, Slack, Telegram, WhatsApp
from tests.channels.test_downtime import IN_THREAD, echoing, miss, serve
from tests.support.odd import with_one_odd_field

FEW = (None, "a\0\ud83d b", 10**30, [[]])


def odd_copies(event):
    return list(with_one_odd_field(event, FEW))


def add_numbered(events, field):
    """In place of the last event. Each copy gets the next number, unless that is its odd field."""
    for event in odd_copies(events.pop()):
        events.append(event | ({field: len(events) + 1} if event.get(field) in range(1000) else {}))


async def send_odd_copies(fake):
    """Of a message that the fake has not passed on yet."""
    said = fake.say(
        "ann",
        "odd",
        file=("a.txt", "text/plain", b"a"),
        **({"mention": True, "group": True} if fake.has_groups else {}),
    )
    match fake:
        case Telegram():
            for message in odd_copies(fake.updates.pop()["message"]):
                fake.inject(message)
        case Slack():
            _, payload = fake.unacknowledged.popitem()[1]
            fake.forget_events()
            for number, each in enumerate(odd_copies(payload)):
                fake.unacknowledged[f"odd-{number}"] = None, each
        case Discord():
            add_numbered(fake.events, "s")
        case WhatsApp():
            fake.unposted.pop()
            for news in odd_copies(fake.news_of(said)):
                assert await fake.notify(news) == 200
        case Signal():
            fake.envelopes += odd_copies(fake.envelopes.pop())
        case IMessage():
            fake.PAGE = 1000
            add_numbered(fake.rows, "id")
        case Matrix():
            fake.PAGE, message = 1000, fake.events.pop()
            change = {"type": "m.room.member", "state_key": fake.BOT, "content": {"membership": "leave"}}
            place = {name: message.pop(name) for name in ("room_id", "event_id")}
            events = odd_copies(message) + odd_copies(change | {"unsigned": {"prev_content": {}}})
            fake.events += (event | place for event in events)


@on()
async def test_live_events(scene):
    fake = scene.fake
    known = fake.name_of
    fake.name_of = lambda chat: known(chat) if chat in fake.chats.values() else "nowhere"
    await serve(scene, "ann", **({"mention": True, "group": True} if fake.has_groups else {}))
    for texts in (["one"], ["one", "two"]):
        async with echoing(scene):
            if texts == ["one"]:
                await send_odd_copies(fake)
            fake.say("bob", texts[-1])
            await scene.shows("bob", *texts)
    fake.violations.clear()  # Some answers had nowhere to go.


@on(Slack, Discord)
async def test_history(scene):
    fake = scene.fake
    await serve(scene, "ann", **IN_THREAD)
    miss(fake, "ann", "first", "odd", "last", **IN_THREAD)
    first, odd, last = fake.history[-3:]
    page = [first, *odd_copies(odd), None, last]
    answer = fake.answer

    async def with_odd_history(request):
        if request.path.endswith("conversations.replies"):
            return 200, {"ok": True, "messages": page}
        return (200, page) if request.path.endswith("/messages") and request.method == "GET" else await answer(request)

    fake.answer = with_odd_history
    async with echoing(scene):
        await until(lambda: "last" in fake.texts("group"))
    fake.violations.clear()


@pytest.mark.parametrize(
    ("service", "events", "field"), [(Discord, "events", "s"), (IMessage, "rows", "id")], ids=["discord", "imessage"]
)
async def test_an_odd_position_is_not_stored(scene, events, field):
    fake = scene.fake
    await serve(scene, "ann")
    async with echoing(scene):
        fake.say("ann", "NO_REPLY")
        getattr(fake, events)[-1][field] = "seven"
        await until(lambda: scene.model.requests)
        await scene.settled()
    async with echoing(scene):
        fake.say("bob", "next")
        await scene.shows("bob", "next")


@on(Signal)
async def test_an_id_that_fits_no_header_is_not_sent_back(scene):
    scene.fake.run = "a\0é"
    for _ in range(2):
        await serve(scene, "ann")


@on(WhatsApp)
async def test_an_odd_name_costs_no_message(scene):
    fake = scene.fake
    async with echoing(scene):
        news = fake.news_of(fake.say("ann", "hello"))
        fake.unposted.pop()
        await fake.notify(news | {"contacts": [{"profile": None}]})
        await scene.shows("ann", "hello")
