"""What a release stored opens, whole, in every later one."""

import tarfile
from pathlib import Path

import pytest
import trio

from clawtrio.testing import ScriptedModel
from tests.releases.sample import GUEST, IMAGE, ROUTE, open_gateway
from tests.support.gateway import MAIN, READ, shown

SAMPLES = {path.name: path for path in Path(__file__).parent.glob("*.tar.xz")}


@pytest.mark.parametrize("name", sorted({"0.1.0.tar.xz", *SAMPLES}))
async def test_the_state_directory_of_a_release(name, tmp_path, caplog):
    with tarfile.open(SAMPLES[name]) as archive:
        archive.extractall(tmp_path, filter="data")
    async with open_gateway(tmp_path, model := ScriptedModel()) as served:
        engine, client = served.engine, await served.connect()
        with trio.fail_after(20):
            resumed, message = await model.next_call(), engine.turns.handle("running").message
            assert (message.sender, message.images, resumed.text.count("Cut short.")) == (GUEST, (IMAGE,), 1)
            resumed.answer("Carried on.")
            behind = await model.next_call()
            assert behind.news.endswith("Behind it.")
            assert "Be brief." in behind.request.system

            deliver, delivered = trio.open_memory_channel(1)
            engine.add_channel("pigeon", deliver.send)
            reply = await delivered.receive()
            assert (reply.route, reply.text) == (ROUTE, "Sent.")

            await engine.submit(MAIN, "And now?")
            context = (await model.next_call()).text
        assert [text in context for text in ("A summary.", "In Izmir.", "The first thing.")] == [True, True, False]
        assert shown((await client.call("chat.history", sessionKey=MAIN))["messages"][0]) == "The first thing."
        assert (await engine.sessions.get(MAIN)).label == "Home"
        assert (await engine.turns.get("answered")).outcome.text == "It is in Izmir."
        assert [device["scopes"] for device in (await client.call("device.pair.list"))["paired"]] == [[READ]]
        [job] = (await client.call("cron.list"))["jobs"]
        assert (job["name"], job["schedule"]["expr"]) == ("Brief", "0 7 1 1 *")
        assert [run["summary"] for run in (await client.call("cron.runs", id=job["id"]))["entries"]] == ["All well."]
        assert [task["status"] for task in (await client.call("tasks.list"))["tasks"]] == ["completed"]
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
