"""What is particular to one service."""

import base64
import shutil
import ssl
import subprocess

import pytest
import trio

from clawtrio.envelope import Route
from clawtrio.testing import call as tool_call
from tests.channels.fake import Said
from tests.channels.scene import on, until
from tests.channels.services import Discord, IMessage, Matrix, Signal, Slack, Telegram, WhatsApp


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
async def test_discord_waits_when_a_rate_limit_is_used_up(scene):
    scene.fake.has_small_bucket = True
    async with scene.running():
        await scene.turn("owner", "Hello", "word " * 1000)
        assert scene.fake.sends == 3


@on(Slack)
async def test_slack_sends_a_file_to_a_users_id(scene):
    async with scene.running():
        call = await scene.begin("owner", "Send it")
        (scene.state / "workspace").mkdir(exist_ok=True)
        (scene.state / "workspace" / "a.txt").write_text("x")
        call.answer(tool_call("message", target="user:U0ANN", media="a.txt", filename='b"\r\n.txt'))
        await scene.next_call()
        assert scene.fake.uploads == [("ann", "b_.txt", b"x", False)]


class NoNames(trio.abc.HostnameResolver):
    async def getaddrinfo(self, *_, **__):
        raise OSError("Only the proxy knows names.")

    getnameinfo = getaddrinfo


@on(Slack, Discord)
async def test_a_websocket_goes_through_the_proxy_with_the_configured_certificates(scene, tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("openssl makes the certificate")
    fake, pem, heads = scene.fake, tmp_path / "server.pem", []
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=test -addext"
    names = "subjectAltName=DNS:socket.example.test"
    subprocess.run([*command.split(), names, "-keyout", pem, "-out", pem], check=True, capture_output=True)
    (context := ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)).load_cert_chain(pem)

    async def proxy(stream):
        heads.append(await stream.receive_some())
        await stream.send_all(b"HTTP/1.1 200 OK\r\n\r\n" if heads[1:] else b"HTTP/1.1 407 Who?\r\n\r\n")
        if heads[1:]:
            await fake.serve_websocket(trio.SSLStream(stream, context, server_side=True, https_compatible=True))

    trio.socket.set_custom_hostname_resolver(NoNames())
    fake.socket_url = "wss://socket.example.test"
    environ = {"HTTPS_PROXY": f"http://me:p%40ss@127.0.0.1:{await fake.listen(proxy)}", "SSL_CERT_FILE": str(pem)}
    async with scene.running(connected=False, environ=environ):
        assert "407" in (await scene.status(lambda status: status.get("lastError")))["lastError"]
        await scene.status(lambda status: status["connected"])
        await scene.turn("owner", "Hello")
    assert heads[1].startswith(b"CONNECT socket.example.test:443 ")
    assert base64.b64encode(b"me:p@ss") in heads[1]


@on(Telegram)
async def test_telegram_keeps_every_link(scene):
    async with scene.running():
        await scene.turn("owner", "Hello", "[dev](http://localhost:3000) " + "[a](https://b.c) " * 150)
        assert scene.fake.shown[0].text.startswith("dev (http://localhost:3000)")
        assert sum(len(message.links) for message in scene.fake.shown) == 150


@on(Telegram)
async def test_telegram_follows_a_group_that_has_become_a_supergroup(scene):
    async with scene.running():
        await scene.engine.delivery.send("agent:main:main", Route(channel="telegram", to=Telegram.FORMER_GROUP), "Hi")
        await scene.shows("group", "Hi")


@on(Telegram)
async def test_telegram_writes_in_a_group_at_most_twenty_times_a_minute(scene):
    async with scene.running():
        call = await scene.begin("owner", "Tell us", group=True, mention=True)
        for _ in range(120):
            call.stream("word ")
            await trio.sleep(0.5)
        assert 10 < scene.fake.shown[0].edits < 20


@on(Telegram)
async def test_telegram_passes_on_what_is_not_in_the_text(scene):
    message = {"chat": {"id": 1001, "type": "private"}, "from": {"id": 1001}}
    link = {"text": "this", "entities": [{"type": "text_link", "offset": 0, "length": 4, "url": "https://b.c/d"}]}
    async with scene.running():
        for number, (content, news) in enumerate(
            [(link, "https://b.c/d"), ({"contact": {"phone_number": "77"}}, "77")]
        ):
            scene.fake.inject({**message, "message_id": number, **content})
            call = await scene.next_call()
            assert news in call.news
            call.answer("ok")
            await scene.settled()


@on(Discord, WhatsApp)
async def test_a_forward_is_quoted_on_other_services_too(scene):
    fake = scene.fake
    async with scene.running():
        if isinstance(fake, Discord):
            fake.say("owner", "")
            fake.events[-1]["d"]["message_snapshots"] = [{"message": {"content": "/new", "attachments": []}}]
        else:
            news = fake.news_of(Said(1, "owner", "/new"))
            news["messages"][0]["context"] = {"forwarded": True}
            await fake.notify(news)
        assert (await scene.next_call()).news.endswith("[Forwarded]\n> /new")


@on(WhatsApp)
async def test_whatsapp_keeps_a_reply_through_what_passes_or_the_owner_can_mend(scene):
    async with scene.running():
        for code in (131057, 133004, 131048, "transient", 10, 200, 131005, 131042, 368):
            scene.fake.faults.append(code)
            await scene.turn("owner", "Hello", f"Kept {code}")
            assert scene.fake.texts("owner")[-1:] == [f"Kept {code}"]


@on(WhatsApp)
async def test_whatsapp_sends_each_file_as_a_type_that_it_takes(scene):
    files = {"a.md": b"# A", "a.ts": b"let a", "a.json": b"{}", "a.mp3": b"\0", "a.mp4": b"\0", "a.zip": b"PK\0"}
    (scene.state / "workspace").mkdir(exist_ok=True)
    async with scene.running():
        call = await scene.begin("owner", "Send them")
        for name, data in files.items():
            (scene.state / "workspace" / name).write_bytes(data)
            call.answer(tool_call("message", media=name))
            call = await scene.next_call()
        assert "Nothing was sent" in call.news
        assert [name for _, name, _, _ in scene.fake.uploads] == list(files)[:-1]


@on(WhatsApp)
async def test_whatsapp_passes_on_a_contact_and_the_name_of_a_place(scene):
    card = {"name": {"formatted_name": "Ada"}, "phones": [{"phone": "+1 555"}]}
    place = {"latitude": 1.5, "longitude": 2, "name": "Cafe", "address": "Main St"}
    async with scene.running():
        for kind, content, news in [
            ("contacts", [card], "[A contact: Ada, +1 555]"),
            ("location", place, "[A location: 1.5, 2, Cafe, Main St]"),
        ]:
            await scene.fake.notify({"messages": [{"from": "15550100001", "id": kind, "type": kind, kind: content}]})
            call = await scene.next_call()
            assert call.news.endswith(news)
            call.answer("ok")
            await scene.settled()


@on(Matrix)
async def test_matrix_follows_its_server_to_a_file_but_keeps_the_token(scene, nursery):
    fake, store, usual = scene.fake, Matrix(), scene.fake.answer

    async def serve_file(request):
        assert "authorization" not in request.headers
        return 200, b"stored"

    async def redirect(request):
        return (307, b"", ("location", f"{store.url}/a")) if "/download/" in request.path else await usual(request)

    store.answer, fake.answer = serve_file, redirect
    await store.start(nursery)
    async with scene.running():
        await scene.turn("owner", "Read", file=("a.txt", "text/plain", b"x"))
        assert [path.read_bytes() for path in (scene.state / "workspace").glob("media/inbound/*")] == [b"stored"]


@on(IMessage)
async def test_imessage_does_not_repeat_a_send_that_hangs_and_sends_again_after_it(scene):
    async with scene.running(textChunkLimit=200):
        scene.fake.faults.append("in flight")
        await scene.turn("owner", "Hello", f"{'a' * 150}\n\n{'b' * 150}")
        assert scene.fake.texts("owner") == ["a" * 150, "b" * 150]


@on(Signal)
async def test_signal_stores_all_that_it_has_read_when_the_gateway_stops(scene):
    config, scene.fake.run = {"messages": {"queue": {"mode": "followup"}}}, None
    async with scene.running(config):
        submit = scene.engine.submit

        async def on_a_slow_disk(*arguments, **options):
            await trio.sleep(0.1)
            return await submit(*arguments, **options)

        scene.engine.submit = on_a_slow_disk
        for number in range(15):
            scene.fake.say("owner", f"m{number}")
        await scene.next_call()
        assert len(scene.engine.turns) < 15
    async with scene.running(config):
        assert len(scene.engine.turns) == 15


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
