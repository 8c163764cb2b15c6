"""A chat service's connection moves between gateway processes, on a real Synapse."""

import re
import signal
from contextlib import AsyncExitStack

import pytest

from clawtrio.http import HttpClient
from tests.peers.test_synapse import Person, synapse, until  # noqa: F401 (a fixture)
from tests.support.gateway import merged, open_process
from tests.support.model_servers import open_model_server

pytestmark = [pytest.mark.peers, pytest.mark.timeout(900)]


async def echo(call):
    await call.say("re " + re.findall(r"\bm\d+", call.news)[-1])


async def test_each_message_is_answered_once_while_nodes_are_lost(synapse, database_url, tmp_path):  # noqa: F811
    async with HttpClient({}) as http, open_model_server(echo) as model, AsyncExitStack() as stack:
        bot, owner = [await Person(http, synapse).register(name) for name in ("claw", "owner")]
        matrix = {"homeserver": synapse, "accessToken": bot.token, "autoJoin": "always"}
        settings = {
            "channels": {"matrix": {**matrix, "dm": {"allowFrom": [owner.id]}}},
            "messages": {"queue": {"mode": "followup", "debounceMs": 0}},
            "clawtrio": {"database": {"url": database_url, "leaseSeconds": 3}},
        }
        replies = []

        async def start(name):
            (tmp_path / name).mkdir()
            return await stack.enter_async_context(open_process(tmp_path / name, merged(model.config(), settings)))

        async def talk(meanwhile=lambda: None):
            for number in range(len(replies), len(replies) + 4):
                await owner.say(room, f"m{number}")
                replies.append(f"re m{number}")
                if number % 4 == 1:
                    meanwhile()
            await owner.sees(room, bot, replies)

        async def is_connected():
            return (await client.call("channels.status"))["channels"]["matrix"]["connected"]

        first, second = await start("first"), await start("second")
        client = await second.connect()
        await until(is_connected)
        room = await owner.open_room(bot, is_direct=True)
        await talk()
        await talk(first.process.kill)
        third = await start("third")
        await talk(lambda: second.process.send_signal(signal.SIGSTOP))
        await talk(lambda: second.process.send_signal(signal.SIGCONT))
        await talk(third.process.terminate)
    assert not [log for log in tmp_path.glob("*/gateway.log") if "Traceback" in log.read_text()]
