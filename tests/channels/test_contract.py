"""What every chat service must do."""

import re
from importlib import import_module

import trio

from clawtrio.errors import ModelError, StorageError
from clawtrio.messages import Image
from clawtrio.testing import call as tool_call
from tests.channels.scene import on, until
from tests.channels.services import SERVICES, Discord, IMessage, Matrix, Slack, Telegram, WhatsApp

PNG = b"\x89PNG\r\n\x1a\n" + bytes(40)
CODE = "\n".join(f"print({number}, '<&>😀')" for number in range(500))


@on()
async def test_a_message_is_answered_once_in_the_services_format(scene):
    fake = scene.fake
    async with scene.running():
        call = await scene.begin("owner", "Is 1 < 2 & so on?")
        assert call.news.endswith("] Is 1 < 2 & so on?")
        await until(lambda: fake.typing == ["owner"] or not fake.has_typing)
        fake.deliver(fake.said[0])
        call.answer("😀 **Yes** @everyone @room <!channel> [x](tg://user?id=1) [y](!here) <b>")
        await scene.settled()
        fake.deliver(fake.said[0])
        await scene.turn("owner", "Thanks")
        assert len(scene.model.requests) == 2
        assert [message.chat for message in fake.shown] == ["owner", "owner"]
        assert fake.shown[0].bold == ["Yes"] or fake.shown[0].text.startswith("😀 Yes @everyone")
        row = await scene.engine.sessions.get("main")
        assert (row.stored["origin"]["provider"], row.stored["lastChannel"]) == (fake.name, fake.name)


@on()
async def test_a_long_reply_is_split_and_no_part_repeats_after_refusals(scene):
    fake = scene.fake
    fake.faults += [None, "down", None, "down" if isinstance(fake, IMessage) else "limited"]
    async with scene.running():
        await scene.turn("owner", "Code, please", f"Here:\n\n```python\n{CODE}\n```\n\nDone.")
        assert not fake.faults
        assert re.findall(r"print\((\d+)", "".join(fake.texts("owner"))) == list(map(str, range(500)))
        if not isinstance(fake, IMessage):
            blocks = "\n".join(block for message in fake.shown for block in message.code)
            assert blocks == (CODE.replace("<&>", "&lt;&amp;&gt;") if isinstance(fake, Slack) else CODE)
        assert "lastError" not in await scene.status()


@on()
async def test_a_restart_sends_only_the_parts_that_are_missing(scene):
    fake, paragraphs = scene.fake, [f"{letter}" * 150 for letter in "abc"]
    fake.faults += [None, *["down"] * 100]
    async with scene.running(textChunkLimit=200):
        (await scene.begin("owner", "Go")).answer("\n\n".join(paragraphs))
        assert "Not delivered" in (await scene.status(lambda status: status["failingChats"]))["lastError"]
    fake.faults.clear()
    async with scene.running(textChunkLimit=200):
        await scene.settled()
        assert (fake.texts("owner"), scene.model.requests) == (paragraphs, [])
        await trio.sleep(61)
        assert await scene.engine.records.all("channel-reply") == {}


@on()
async def test_a_chat_that_is_gone_shows_in_the_status_and_holds_up_no_other(scene):
    async with scene.open_to_all():
        scene.fake.faults.append("gone")
        await scene.turn("ann", "Hello")
        await scene.turn("bob", "Hello")
        status = await scene.status()
        assert (status["undelivered"], len(status["failingChats"]), status["connected"]) == (1, 1, True)
        assert [message.chat for message in scene.fake.shown] == ["bob"]


@on()
async def test_nothing_is_lost_or_doubled_by_an_outage_or_a_restart(scene):
    fake, config = scene.fake, {"messages": {"queue": {"mode": "followup"}}}

    def echo(request):
        return request.messages[-1].content.rpartition(" ")[2]

    async with scene.running(config):
        scene.model.otherwise = echo
        fake.say("owner", "m0")
        await scene.shows("owner", "m0")
        await scene.settled()
        fake.is_down = True
        fake.cut_connections()
        for number in range(1, 9):  # More than a page.
            fake.say("owner", f"m{number}")
        await scene.status(lambda status: not status["connected"] and status["lastError"])
        fake.is_down = False
        await scene.shows("owner", *(f"m{number}" for number in range(9)))
        await scene.settled()
        scene.model.otherwise = None
        await scene.begin("owner", "m9")
    fake.say("owner", "m10")
    async with scene.running(config):
        for _ in range(2):
            call = await scene.next_call()
            call.answer(echo(call.request))
        await scene.shows("owner", *(f"m{number}" for number in range(11)))


@on()
async def test_a_message_is_not_acknowledged_until_it_is_on_disk(scene, monkeypatch):
    refused = []

    async def refuse(message):
        refused.append(message)
        raise StorageError("The disk is full.")

    async with scene.running():
        await scene.turn("owner", "First")
        with monkeypatch.context() as patch:
            patch.setattr(scene.engine._core.storage, "accept", refuse)
            said = scene.fake.say("owner", "Keep this")
            await until(lambda: len(refused) > 1)
            assert said.number not in scene.fake.acknowledged
        assert "Keep this" in (await scene.next_call()).news
        await until(lambda: said.number in scene.fake.acknowledged or not scene.fake.has_acks)


@on()
async def test_two_strangers_and_the_owner_are_kept_apart(scene):
    fake, people = scene.fake, ("ann", "owner", "bob")
    async with scene.open_to_all():
        for _ in range(2):
            for who in people:
                fake.say(who, f"secret of {who}")
            for call in [await scene.next_call() for _ in people]:
                (who,) = set(re.findall(r"(?:secret of|for) (\w+)", call.text))
                assert ("write" in [tool.name for tool in call.request.tools]) == (who == "owner")
                call.answer(f"for {who}")
            await scene.settled()
        assert {who: fake.texts(who) for who in people} == {who: [f"for {who}"] * 2 for who in people}
        (await scene.begin("ann", "Write a file")).answer(tool_call("write", path="a.txt", content="x"))
        (await scene.next_call()).answer("I may not.")
        await scene.settled()
        assert not (scene.state / "workspace" / "a.txt").exists()
        assert await scene.engine.sessions.get(f"{fake.name}:direct:{fake.users['bob']}")


@on()
async def test_a_stranger_is_paired_and_stays_so(scene):
    fake = scene.fake
    async with scene.running():
        fake.say("ann", "Hello")
        fake.say("ann", "Hello?")
        await scene.turn("owner", "Who was that?")
        (offer,) = fake.texts("ann")
        code = re.search(rf"clawtrio pairing approve {fake.name} (\w{{8}})", offer)[1]
        await scene.client.call("channels.pairing.approve", channel=fake.name, code=code.lower(), notify=True)
        await scene.settled()
        assert len(fake.texts("ann")) == 2
    async with scene.running():
        call = await scene.turn("ann", "Again")
        assert "Hello" not in call.text
        assert "write" not in [tool.name for tool in call.request.tools]


@on(having="has_groups")
async def test_a_group_is_answered_when_the_bot_is_mentioned(scene):
    fake = scene.fake
    async with scene.running():
        fake.say("ann", "Just chatting", group=True, thread=fake.has_threads)
        call = await scene.turn("ann", "Water today?", group=True, mention=True)
        assert f"From a guest, {fake.name}:{fake.users['ann']}" in call.news
        assert (await scene.engine.sessions.get(fake.group_key)).subject == "Garden"
        if fake.has_threads:
            call = await scene.turn("bob", "And roses?", "in thread", group=True, mention=True, thread=True)
            assert "Water" not in call.text
            assert "-topic-" in (await scene.engine.sessions.get(fake.thread_key)).session_file
        expected = [("group", False), ("group", True)][: 1 + fake.has_threads]
        assert [(message.chat, message.thread) for message in fake.shown] == expected
        assert len(scene.model.requests) == len(expected)


@on()
async def test_images_reach_the_model_and_other_files_the_workspace(scene):
    async with scene.running(mediaMaxMb=0.01):
        call = await scene.turn("owner", "Look", file=("cat.png", "image/png", PNG))
        assert [type(block) for block in call.request.messages[-1].content][1:] == [Image]
        call = await scene.turn("owner", "Read", file=("../../AGENTS.md", "text/plain", b"notes"))
        (saved,) = (scene.state / "workspace" / "media" / "inbound").iterdir()
        assert (saved.read_bytes(), f"media/inbound/{saved.name}" in call.news) == (b"notes", True)
        call = await scene.turn("owner", "Big", file=("big.bin", "application/zip", bytes(20_000)))
        assert "Big\n[The attached file big.bin was left out: it is larger than 0.01 MB" in call.news


@on()
async def test_a_slow_file_holds_up_only_its_own_chat_and_outlives_a_restart(scene, monkeypatch):
    fake, config = scene.fake, {"messages": {"queue": {"mode": "followup"}}}
    async with scene.running(config, allowFrom=["*", fake.users["owner"]]):
        channel = import_module(f"clawtrio.channels.{fake.name}").CHANNEL
        with monkeypatch.context() as patch:
            patch.setattr(channel, "fetch", lambda *_: trio.sleep_forever())
            slow = fake.say("owner", "Slow", file=("a.txt", "text/plain", b"x"))
            fake.say("owner", "Behind it")
            assert "Elsewhere" in (await scene.turn("ann", "Elsewhere")).news
            await until(lambda: slow.number in fake.acknowledged or not fake.has_acks)
            assert len(scene.model.requests) == 1
    async with scene.running(config):
        for expected in ("a.txt was saved", "Behind it"):
            call = await scene.next_call()
            assert expected in call.news
            call.answer("ok")
        await scene.settled()
        assert await scene.engine.records.all(f"channel-inbox:{fake.name}:default") == {}


@on()
async def test_the_message_tool_sends_files_to_the_chat_and_thread(scene):
    fake, files = scene.fake, {"çat.png": PNG, "no image.png": b"\r\n--", "a.pdf": bytes(range(256)) * 4000}
    (scene.state / "workspace").mkdir(exist_ok=True)
    where = {"group": True, "mention": True, "thread": True} if fake.has_threads else {}
    async with scene.running(groupPolicy="allowlist", groupAllowFrom=[fake.users["owner"]], groups={"*": {}}):
        call = await scene.begin("owner", "Send them", **where)
        for name, data in files.items():
            (scene.state / "workspace" / name).write_bytes(data)
            call.answer(tool_call("message", media=name, caption=name[0]))
            call = await scene.next_call()
            assert "has been sent" in call.news
        chat = "group" if where else "owner"
        await scene.shows(chat, "ç", "n", "a")
        sent = [(to, name.replace("_", " "), data, thread) for to, name, data, thread in fake.uploads]
        assert sent == [(chat, name, data, bool(where)) for name, data in files.items()]
        fake.faults.append("gone")
        call.answer(tool_call("message", media="a.pdf"))
        assert "Nothing was sent" in (await scene.next_call()).news


@on()
async def test_text_outside_ascii_keeps_to_the_limit_in_the_services_unit(scene):
    fake = scene.fake
    async with scene.running():
        call = await scene.begin("owner", "Tell me")
        for _ in range(3):
            call.stream("漢字😀" * 400)
            await trio.sleep(6)
        call.answer()
        await scene.settled()
        assert ("".join(fake.texts("owner")), fake.sends) == ("漢字😀" * 1200, len(fake.shown))


@on(Slack, Discord, WhatsApp, IMessage, Matrix)
async def test_a_file_is_fetched_only_from_the_service(scene, nursery):
    elsewhere = Telegram()
    await elsewhere.start(nursery)
    async with scene.running():
        call = await scene.turn("owner", "Read", file=("a.txt", "text/plain", b"x"), file_url=f"{elsewhere.url}/a")
        assert re.search("a.txt was left out: it is (not on the service's own|outside)", call.news)
        assert not elsewhere._connections


@on(having="can_edit")
async def test_a_draft_becomes_the_reply(scene):
    fake = scene.fake
    async with scene.running():
        call = await scene.begin("owner", "Tell me")
        call.stream("Once")
        await scene.shows("owner", "Once")
        fake.faults.append("limited")
        call.stream(" upon")
        await until(lambda: not fake.faults)
        call.answer(" a time.")
        await scene.settled()
        assert (fake.texts("owner"), fake.sends) == (["Once upon a time."], 1)


@on(having="can_edit")
async def test_the_draft_of_an_answer_that_starts_over_in_silence_is_removed(scene):
    async with scene.running():
        call = await scene.begin("owner", "Tell me")
        call.stream("Once")
        await scene.shows("owner", "Once")
        call.answer(ModelError("It broke off.", "network"))
        (await scene.next_call()).answer("NO_REPLY")
        await scene.shows("owner")


@on()
async def test_blocks_go_out_as_they_are_complete(scene):
    first, second = "a" * 450, "b" * 450
    async with scene.running(streaming={"mode": "block"}):
        call = await scene.begin("owner", "Tell me")
        call.stream(f"{first}\n\n{second}")
        await scene.shows("owner", first)
        call.answer(" end")
        await scene.settled()
        assert scene.fake.texts("owner") == [first, f"{second} end"]
        assert not any(message.edits for message in scene.fake.shown)


@on(*(service for service in SERVICES if service.name not in ("signal", "imessage")))
async def test_a_refused_token_shows_in_the_status_but_is_not_shown(scene, caplog):
    right, scene.fake.token = scene.fake.token, "4242:wrong-token-0123456789"
    settings = scene.fake.settings()
    scene.fake.token = right
    async with scene.running(connected=False, **settings):
        status = await scene.status(lambda status: status["reconnectAttempts"] > 3)
        assert re.search("(?i)unauthorized|invalid", status["lastError"])
        assert "wrong-token" not in str(status) + caplog.text
        assert 5 < scene.engine.uptime_s < 30
