"""Two gateways behind one door: a client of either has the whole service."""

from datetime import UTC, datetime

import pytest
import trio
from msgspec import structs

from clawtrio.channels.api import Channel, Incoming
from clawtrio.channels.opening import open_channels
from clawtrio.events import Ended
from clawtrio.messages import Usage
from clawtrio.testing import ScriptedModel, call
from tests.support.gateway import PROXIED, Device, Refused, merged, open_served, shown
from tests.support.postgres import LONG_LEASE_S, PASSWORD, said, sql, until
from tests.support.world import MAIN


@pytest.fixture
def serve(tmp_path, database_url):
    def serve(name, config=None, model=None):
        config = merged({"clawtrio": {"database": {"leaseSeconds": LONG_LEASE_S}}}, config or {})
        return open_served(tmp_path / name, config, model, environ={"CLAWTRIO_DATABASE_URL": database_url})

    return serve


async def test_a_client_sees_what_another_node_runs(serve):
    async with serve("one") as one, serve("two") as two:
        sender, watcher = await one.connect(), await two.connect()
        run_id = await sender.send("What is the time?")
        held = await one.model.next_call()
        held.stream("It is")
        await watcher.event("chat", lambda event: event["state"] == "delta")
        history = await watcher.call("chat.history", sessionKey=MAIN)
        assert ([*map(shown, history["messages"])], history["inFlightRun"]["text"]) == (["What is the time?"], "It is")
        held.answer(" noon.", Usage(input=5, output=2))
        assert shown(await watcher.end_of(run_id)) == "It is noon."
        [listed] = (await watcher.call("sessions.list", includeDerivedTitles=True))["sessions"]
        assert listed["derivedTitle"] == "What is the time?"
        assert len((await watcher.call("sessions.tree", key=MAIN))["entries"]) == 2
        assert (await watcher.call("status"))["sessions"]["count"] == 1
        assert (await watcher.call("usage.summary"))["input"] == 5
        await sender.send("again")
        (await one.model.next_call()).answer("ok", Usage(input=6))
        await watcher.frame(lambda frame: frame.get("payload", {}).get("state") == "final", 2)
        assert (await sender.call("usage.summary"))["input"] == 11


@pytest.fixture
async def unanswered_send(serve, monkeypatch):
    """A send that the database has yet to answer, so that word of its run id from another node can come first."""
    async with serve("one") as one:
        client = await one.connect()
        monkeypatch.setattr(one.engine._core.storage.leases, "take", lambda *_: trio.sleep_forever())
        request = await client.request("chat.send", sessionKey=MAIN, message="hello", idempotencyKey="run")
        await until(lambda: one.engine.turns.handle("run"))
        yield client, request, one.engine._ledger


async def test_a_send_that_is_refused_just_before_word_of_it_comes_has_one_response(unanswered_send):
    client, request, ledger = unanswered_send
    message = ledger.open["run"].message
    ledger.let_go()
    ledger.follow(message)
    with pytest.raises(Refused, match="Send the message again"):
        await client.response(request)
    await client.call("sessions.list")
    assert [frame["ok"] for frame in client.frames if frame.get("id") == request] == [False]


@pytest.mark.parametrize("word", ["taken", "ended"])
async def test_word_of_the_same_run_id_in_another_session_does_not_accept_a_send(unanswered_send, word):
    client, request, ledger = unanswered_send
    other = structs.replace(ledger.open["run"].message, session_key="agent:main:other")
    if word == "taken":
        ledger.follow(other)
    else:
        ledger._take_in(Ended(other.session_key, "run", ledger.outcome(other, "answered")))
    with pytest.raises(Refused, match="has been used in another session"):
        await client.response(request)


async def test_a_token_that_is_made_up_is_the_same_everywhere(serve, tmp_path):
    unset = {"gateway": {"auth": {"token": None}}}
    async with serve("one", unset) as one, serve("two", unset) as two:
        token = one.gateway.access.secret.value
        await two.connect(auth={"token": token})
    assert (tmp_path / "two/clawtrio/token").read_text().strip() == token


async def test_a_device_is_paired_and_removed_for_all_nodes(serve):
    async with serve("one") as one, serve("two") as two:
        device, admin = Device(), await two.connect()
        with pytest.raises(Refused, match="pairing required"):
            await one.connect(PROXIED, device=device)
        await admin.call("device.pair.approve", requestId=(await admin.event("device.pair.requested"))["requestId"])
        await until(lambda: one.gateway.devices.paired(device.id) and not one.gateway.devices.requests())
        paired = await one.connect(PROXIED, device=device)
        await admin.call("device.pair.remove", deviceId=device.id)
        assert await paired.close_code() == 1008


async def test_a_job_fires_once_and_outlives_the_node_that_keeps_time(serve, nursery):
    def job(name, in_s):
        at = datetime.fromtimestamp(two.engine.clock() / 1000 + in_s, UTC).isoformat()
        return {"name": name, "schedule": {"kind": "at", "at": at}, "payload": {"kind": "agentTurn", "message": name}}

    def runs():
        return [said(request.messages[-1].content) for node in (one, two) for request in node.model.requests]

    async def first_node(task_status):
        async with serve("one") as one:
            task_status.started(one)
            await leave.wait()

    leave = trio.Event()
    one = await nursery.start(first_node)
    async with serve("two") as two:
        one.model.otherwise = two.model.otherwise = "done"
        client = await two.connect()
        await client.call("cron.add", **job("early", 0.1))
        late = await client.call("cron.add", **job("late", 3600))
        await client.event("task", lambda event: event["task"]["status"] == "completed")
        assert (len(one.model.requests), two.model.requests) == (1, [])
        leave.set()
        await until(lambda: not two.engine._node.peers)
        assert [each["name"] for each in (await client.call("cron.list"))["jobs"]] == ["late"]
        await client.call("cron.update", id=late["id"], patch={"schedule": job("late", 0.1)["schedule"]})
        await client.event(
            "task", lambda event: event["task"]["status"] == "completed" and event["task"]["title"] == "late"
        )
    assert ["early" in runs()[0], "late" in runs()[1], len(runs())] == [True, True, 2]


async def test_a_heartbeat_fires_once(serve):
    beating = {"agents": {"defaults": {"heartbeat": {"every": "1s", "prompt": "Look around"}}}}
    model = ScriptedModel(otherwise="HEARTBEAT_OK")
    async with serve("one", beating, model), serve("two", beating, model) as two:
        client = await two.connect()
        await client.frame(lambda frame: frame.get("event") == "heartbeat", 2)
        assert (await client.call("last-heartbeat"))["status"] == "ok-token"
        seconds = [state.run_id[:-3] for state in await two.engine.turns.ended()]
    assert len(seconds) == len(set(seconds)) > 1


async def test_tools_and_hooks_reach_the_node_that_has_the_background_work(serve):
    hooks = {"hooks": {"enabled": True, "token": "a-token-for-hooks"}}
    async with serve("one", hooks) as one, serve("two", hooks) as two:
        client = await two.connect()
        await client.send("Delegate it")
        (await two.model.next_call()).answer(call("sessions_spawn", task="Count the geese"))
        child, parent = await one.model.next_call(), await two.model.next_call()
        assert ("Count the geese" in child.news, "accepted" in parent.news) == (True, True)
        child.answer("Seven geese")
        await client.event("task", lambda event: event["task"]["status"] == "completed")
        await until(lambda: len(two.engine.turns) == 2)
        parent.answer("It is on its way")
        assert "Seven geese" in (await two.model.next_call()).news
        reply = await two.http("POST", "/hooks/agent", {"message": "From outside"}, token="a-token-for-hooks")
        assert (reply.status, "From outside" in (await one.model.next_call()).news) == (200, True)


async def test_no_command_is_given_the_password(serve):
    async with serve("one", {"tools": {"exec": {"security": "full", "ask": "off"}}}) as one:
        await (await one.connect()).send("Look around")
        (await one.model.next_call()).answer(call("exec", command="env"))
        printed = (await one.model.next_call()).news
    assert ("PATH=" in printed, PASSWORD in printed, "CLAWTRIO_DATABASE_URL" in printed) == (True, False, False)


async def test_one_node_holds_a_channel_and_another_takes_it_over(cluster, nursery):
    links, sent = [], []

    class Radio(Channel):
        name = "radio"

        async def listen(self):
            links.append(self.link)
            self.link.connected()
            try:
                await trio.sleep_forever()
            finally:
                links.remove(self.link)

        async def send(self, route, part, key):
            sent.append(part.text)
            return key

    async def connect(node, scope, task_status):
        with scope:
            async with open_channels(node.engine, {Radio: {"allowFrom": ["ann"]}}) as channels:
                task_status.started(channels)
                await trio.sleep_forever()
        await node.stop()

    one, two = await cluster.pair()
    one.model.otherwise, two.model.otherwise = "from one", "from two"
    scopes = [trio.CancelScope(), trio.CancelScope()]
    _, channels = [await nursery.start(connect, node, scope) for node, scope in zip((one, two), scopes, strict=True)]
    [link] = await until(lambda: links)
    assert (await channels.live_status())["radio"][0]["connected"]
    await link.receive(Incoming(id="1", chat="bob", sender="bob", text="Let me in"))
    [request] = await until(lambda: channels.accounts()[0].pairing.requests)
    await channels.approve(None, request.code)
    await until(lambda: "bob" in link.pairing.approved)
    await link.receive(Incoming(id="2", chat="bob", sender="bob", text="Hello"))
    await until(lambda: len(sent) == 2 and not sql(cluster.url, "SELECT FROM outbox"))
    scopes[0].cancel()
    await until(lambda: links == channels.accounts() and not two.engine._node.peers)
    await links[0].receive(Incoming(id="3", chat="ann", sender="ann", text="Hello"))
    await until(lambda: len(sent) == 3)
    assert sent[1:] == ["from one", "from two"]
    scopes[1].cancel()
