"""What is particular to one service."""

import trio

from tests.channels.fake import Said
from tests.channels.scene import on, until
from tests.channels.services import Discord, Matrix, Signal, Telegram, WhatsApp


@on(Discord)
async def test_discord_resumes_when_heartbeats_go_unanswered_and_after_a_restart(scene):
    fake = scene.fake
    async with scene.running():
        await trio.sleep(3 * fake.HEARTBEAT_S)
        assert (fake.heartbeats, fake.resumes) == (3, 0)
        fake.answers_heartbeats = False
        await until(lambda: fake.resumes)
    async with scene.running():
        assert (fake.identifies, fake.resumes) == (1, 2)


@on(Discord)
async def test_discord_reads_what_it_missed_when_its_session_has_expired(scene):
    fake = scene.fake
    async with scene.running():
        await scene.turn("owner", "Hello", group=True, mention=True)
    for number in range(120):
        fake.say("ann", f"Chatter {number}", group=True, mention=number == 110)
    fake.session = None
    async with scene.running():
        assert (await scene.next_call()).news.endswith("> Chatter 110")
        assert (fake.identifies, len(scene.engine.turns)) == (2, 1)


@on(WhatsApp)
async def test_whatsapp_takes_only_signed_webhooks(scene):
    fake = scene.fake
    async with scene.running():
        path = "/channels/whatsapp/default?hub.mode=subscribe&hub.challenge=42&hub.verify_token="
        assert (await scene.served.http("GET", f"{path}verify-0123456789", token=None)).body == b"42"
        assert (await scene.served.http("GET", f"{path}%C3%A9", token=None)).status == 403
        assert (await scene.served.http("POST", "/channels/whatsapp", {}, token=None)).status == 403
        assert await fake.notify(fake.news_of(Said(1, "owner", "Forged")), secret="other") == 403
        assert len(scene.engine.turns) == 0


@on(WhatsApp)
async def test_whatsapp_shows_a_failure_that_is_reported_later(scene):
    failed = {"status": "failed", "recipient_id": "15550100001", "errors": [{"code": 131047, "title": "Re-engagement"}]}
    async with scene.running():
        await scene.fake.notify({"statuses": [{"status": "sent", "recipient_id": "1"}, failed]})
        assert (await scene.status())["lastError"] == "Not delivered to +15550100001: Re-engagement (131047)"


@on(Matrix)
async def test_matrix_skips_history_malformed_events_and_encryption(scene):
    fake, text = scene.fake, {"msgtype": "m.text", "body": "Hi"}
    fake.say("owner", "From before the first start")
    odd = [{}, text | {"body": 7}, text | {"m.relates_to": {"rel_type": "m.thread", "event_id": {}}}]
    odd += [text | {"m.mentions": 1}, text | {"msgtype": "m.notice"}, text | {"msgtype": "m.file", "info": []}]
    async with scene.running():
        for number, content in enumerate(odd):
            fake.inject(fake.chats["owner"], fake.users["owner"], content, number)
        fake.inject(fake.chats["ann"], fake.users["ann"], {}, 9, "m.room.encrypted")
        assert (await scene.turn("owner", "Now")).text.endswith("] Now")
        assert len(scene.model.requests) == 1
        assert "encrypted" in (await scene.status())["lastError"]


@on(Telegram)
async def test_a_forwarded_message_is_no_command(scene):
    message = {"message_id": 1, "chat": {"id": 1001, "type": "private"}, "from": {"id": 1001}}
    async with scene.running():
        scene.fake.inject({**message, "text": "/elevated full", "forward_origin": {"type": "hidden_user"}})
        assert (await scene.next_call()).news.endswith("[Forwarded]\n> /elevated full")


@on(WhatsApp)
async def test_whatsapp_answers_someone_whose_number_is_hidden(scene):
    bob = scene.fake.users["bob"]
    notice = {"from": "15550100001", "id": "wamid.1", "type": "system", "system": {"body": "User changed number"}}
    async with scene.running(dmPolicy="allowlist", allowFrom=[bob, scene.fake.users["owner"]]):
        await scene.fake.notify({"messages": [notice]})
        assert len(scene.engine.turns) == 0
        await scene.turn("bob", "Hello", "Hello, Bob")
        assert scene.fake.texts("bob") == ["Hello, Bob"]
        await scene.fake.notify({"statuses": [{"recipient_user_id": bob, "errors": [{"code": 1, "title": "Lost"}]}]})
        assert (await scene.status())["lastError"] == f"Not delivered to {bob}: Lost (1)"


@on(Signal)
async def test_signal_keeps_a_reply_while_the_daemon_lacks_the_account(scene):
    async with scene.running():
        scene.fake.faults.append("no account")
        await scene.turn("owner", "Hello", "Kept")
        assert scene.fake.texts("owner") == ["Kept"]


@on(Discord)
async def test_discord_names_a_close_that_reconnecting_cannot_mend(scene):
    scene.fake.closes_with = 4011
    async with scene.running(connected=False):
        assert "too many servers" in (await scene.status(lambda status: status.get("lastError")))["lastError"]
