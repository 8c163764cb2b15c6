"""The Matrix channel against a real Synapse, which is installed once into a venv under the temporary directory."""

import base64
import json
import re
import socket
import subprocess
import sys
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import pytest
import trio

from clawtrio.http import HttpClient, HttpError
from tests.support.gateway import open_process
from tests.support.model_servers import API_KEY, open_model_server

pytestmark = [pytest.mark.peers, pytest.mark.timeout(900)]

VENV = Path(tempfile.gettempdir()) / "clawtrio-synapse"
PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)
AMPLE = {"per_second": 1000, "burst_count": 1000}


@pytest.fixture(scope="module")
def synapse(tmp_path_factory):
    python, installed = VENV / "bin" / "python", VENV / "installed"
    if not (installed.exists() and python.exists()):
        subprocess.run([sys.executable, "-m", "venv", "--clear", VENV], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", "matrix-synapse"], check=True)
        installed.touch()
    home = tmp_path_factory.mktemp("synapse")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    listener = {"port": port, "bind_addresses": ["127.0.0.1"], "type": "http", "resources": [{"names": ["client"]}]}
    settings = {"server_name": "localhost", "report_stats": False, "listeners": [listener]}
    settings |= {"database": {"name": "sqlite3", "args": {"database": str(home / "db")}}, "bcrypt_rounds": 4}
    settings |= {"enable_registration": True, "enable_registration_without_verification": True}
    settings |= {"trusted_key_servers": [], "federation_domain_whitelist": [], "macaroon_secret_key": "for tests"}
    settings |= {"rc_message": AMPLE, "rc_registration": AMPLE, "rc_room_creation": AMPLE, "rc_joins": {"local": AMPLE}}
    settings |= {"signing_key_path": str(home / "key"), "media_store_path": str(home / "media")}
    (home / "hs.yaml").write_text(json.dumps(settings))
    command = [python, "-m", "synapse.app.homeserver", "-c", "hs.yaml"]
    subprocess.run([*command, "--generate-keys"], cwd=home, check=True, capture_output=True)
    with (home / "log").open("wb") as log:
        server = subprocess.Popen(command, cwd=home, stdout=log, stderr=log)
    yield f"http://127.0.0.1:{port}"
    server.kill()
    server.wait()


async def until(check):
    with trio.fail_after(120):
        while not (result := await check()):
            await trio.sleep(0.2)
    return result


class Person:
    def __init__(self, http, url):
        self.http, self.url, self.token = http, url, None

    async def register(self, name):
        async def attempt():
            with suppress(HttpError):
                form = {"username": name, "password": uuid.uuid4().hex, "auth": {"type": "m.login.dummy"}}
                return await self.call("POST", "register", form)

        account = await until(attempt)
        self.id, self.token = account["user_id"], account["access_token"]
        return self

    async def call(self, verb, path, body=None, api="client", content_type="application/json"):
        headers = {"content-type": content_type} | ({"authorization": f"Bearer {self.token}"} if self.token else {})
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        answer = await self.http.request(verb, f"{self.url}/_matrix/{api}/v3/{path}", headers=headers, body=data)
        assert answer.status == 200, answer.body
        return json.loads(answer.body)

    async def open_room(self, *others, **options):
        return quote((await self.call("POST", "createRoom", {"invite": [p.id for p in others], **options}))["room_id"])

    async def say(self, room, text, **more):
        path = f"rooms/{room}/send/m.room.message/{uuid.uuid4().hex}"
        return (await self.call("PUT", path, {"msgtype": "m.text", "body": text, **more}))["event_id"]

    async def read(self, room, author):
        """The author's messages, with their edits applied."""
        shown = {}
        for event in (await self.call("GET", f"rooms/{room}/messages?dir=f&limit=1000"))["chunk"]:
            content = event["content"]
            if event["type"] == "m.room.message" and event["sender"] == author.id:
                edited = content["m.relates_to"]["event_id"] if "m.new_content" in content else event["event_id"]
                shown[edited] = content.get("m.new_content", content)
        return list(shown.values())

    async def sees(self, room, author, texts):
        async def bodies():
            return [content["body"] for content in await self.read(room, author)]

        async def has_all():
            return (await bodies())[-1:] == texts[-1:]

        await until(has_all)
        assert await bodies() == texts


async def test_a_conversation_survives_kill_9(synapse, tmp_path):
    async with HttpClient({}) as http, open_model_server() as model:
        bot, owner, guest = [await Person(http, synapse).register(name) for name in ("claw", "owner", "guest")]
        matrix = {"homeserver": synapse, "accessToken": bot.token, "autoJoin": "always", "groupPolicy": "open"}
        provider = {"baseUrl": f"{model.url}/v1", "apiKey": API_KEY, "api": "openai-completions"}
        config = {
            "channels": {"matrix": {**matrix, "dm": {"allowFrom": [owner.id]}}},
            "models": {"providers": {"fake": {**provider, "models": [{"id": "m", "input": ["text", "image"]}]}}},
            "agents": {"defaults": {"model": "fake/m"}},
            "messages": {"queue": {"mode": "followup", "debounceMs": 0, "cap": 100}},
        }
        async with open_process(tmp_path, config) as gateway:
            client = await gateway.connect()

            async def is_connected():
                return (await client.call("channels.status"))["channels"]["matrix"]["connected"]

            await until(is_connected)
            room = await owner.open_room(bot, is_direct=True)
            await owner.say(room, "m0")
            await (await model.next_call()).say("re m0")
            await owner.sees(room, bot, ["re m0"])
            for number in range(1, 4):
                await owner.say(room, f"m{number}")
            await (await model.next_call()).part("A draft")
            await owner.sees(room, bot, ["re m0", "A draft"])
            gateway.process.kill()

        for number in range(4, 64):  # More than one sync holds.
            await owner.say(room, f"m{number}")

        async def echo(call):
            await call.say(
                "re " + re.findall(r"\bm\d+", call.news)[-1] + " with an image" * ("image_url" in str(call.body))
            )

        model.script = echo
        async with open_process(tmp_path):
            replies = [f"re m{number}" for number in range(64)]
            await owner.sees(room, bot, replies)

            uploaded = await owner.call("POST", "upload", PNG, api="media", content_type="image/png")
            image = {"msgtype": "m.image", "url": uploaded["content_uri"], "info": {"mimetype": "image/png"}}
            await owner.say(room, "m64", filename="dot.png", **image)
            await owner.sees(room, bot, [*replies, "re m64 with an image"])

            (tmp_path / "workspace" / "dot.png").write_bytes(PNG)
            model.script = None
            await owner.say(room, "Send me the dot")
            await (await model.next_call()).use("message", media="dot.png")
            await (await model.next_call()).say("NO_REPLY")
            model.script = echo
            (sent,) = [content for content in await owner.read(room, bot) if content["msgtype"] == "m.image"]
            address = f"{synapse}/_matrix/client/v1/media/download/{sent['url'].removeprefix('mxc://')}"
            assert (await http.request("GET", address, headers={"authorization": f"Bearer {owner.token}"})).body == PNG

            group, mention = await owner.open_room(guest, name="Garden"), {"m.mentions": {"user_ids": [bot.id]}}
            await guest.call("POST", f"rooms/{group}/join", {})
            root = await guest.say(group, "m100, from before the invitation", **mention)
            await owner.call("POST", f"rooms/{group}/invite", {"user_id": bot.id})
            await guest.say(group, "m101, for nobody")
            await guest.say(group, "m102", **mention, **{"m.relates_to": {"rel_type": "m.thread", "event_id": root}})
            await guest.sees(group, bot, ["re m102"])
            assert (await guest.read(group, bot))[0]["m.relates_to"]["event_id"] == root

            private = await guest.open_room(bot, is_direct=True)
            await guest.say(private, "m200")
            (offer,) = await until(lambda: guest.read(private, bot))
            assert "<code>clawtrio pairing approve matrix" in offer["formatted_body"]
        assert "Traceback" not in (tmp_path / "gateway.log").read_text()
