import shutil

import pytest
import trio

from clawtrio.envelope import TurnOptions
from clawtrio.errors import ModelError
from clawtrio.testing import call
from tests.support.background import CHAT, tool_names
from tests.support.world import GUEST, MAIN, defaults

SEES_AGENT = {"tools": {"sessions": {"visibility": "agent"}}}


async def spawn(world, task="dig", **arguments):
    result = await world.use("sessions_spawn", sending={"route": CHAT}, task=task, **arguments)
    return result, await world.call_of(task)


@pytest.mark.parametrize("restart_in", [None, "child", "announcement"])
async def test_the_result_is_announced_once_where_it_was_asked_for(world, restart_in):
    await world.start()
    result, child = await spawn(world)
    assert [lane.name for lane in world.engine.lanes() if lane.running] == ["subagent"]
    if restart_in == "child":
        await world.restart()
        child = await world.next_call()
    child.answer("found gold")
    parent = await world.next_call()
    if restart_in == "announcement":
        await world.restart()
        parent = await world.next_call()
    assert parent.text.count("found gold") == 1
    parent.answer("We are rich.")
    assert await world.statuses() == [("subagent", "completed"), ("announce", "completed")]
    await world.restart()
    assert not await world.maybe_call()
    assert world.delivered == [(CHAT, "We are rich.")]
    assert "assistant: found gold" in await world.use("sessions_history", sessionKey=result["childSessionKey"])


@pytest.mark.parametrize(
    ("reply", "told"), [(ModelError("No.", "bad_request"), "failed"), (None, "timed out"), ("ANNOUNCE_SKIP", None)]
)
async def test_other_endings(world, reply, told):
    await world.start(defaults(subagents={"runTimeoutSeconds": 3}))
    result, child = await spawn(world, cleanup="delete")
    if reply:
        child.answer(reply)
    parent = await world.maybe_call()
    assert told in parent.news if told else parent is None
    await trio.sleep(1)
    assert not await world.engine.sessions.get(result["childSessionKey"])


async def test_a_child_has_no_more_tools_than_its_parent(world):
    agents = [{"id": "main", "tools": {"deny": ["write"]}}, {"id": "wide", "tools": {"exec": {"security": "full"}}}]
    config = {"agents": {"list": agents, "defaults": {"subagents": {"allowAgents": ["wide"]}}}}
    await world.start({**config, "tools": {"subagents": {"tools": {"deny": ["group:memory"]}}}})
    assert tool_names((await spawn(world, "same"))[1]) == {"read", "edit", "exec", "process"}
    assert tool_names((await spawn(world, "other", agentId="wide"))[1]) == {"read", "edit"}
    await world.use("sessions_spawn", sending={"options": TurnOptions(tools=("sessions_spawn",))}, task="bare")
    assert not tool_names(await world.call_of("bare"))
    await world.engine.sessions.patch(MAIN, {"execAsk": "always"})
    assert "exec" not in tool_names((await spawn(world, "careful"))[1])


async def test_limits(world):
    agents = {"list": [{"id": "main"}, {"id": "b"}], "defaults": {"subagents": {"maxChildrenPerAgent": 1}}}
    await world.start({"agents": agents})
    assert "allowAgents" in await world.use("sessions_spawn", task="x", agentId="b")
    result, child = await spawn(world)
    assert "maxChildrenPerAgent" in await world.use("sessions_spawn", task="x")
    child.answer("ANNOUNCE_SKIP")
    assert "maxSpawnDepth" in await world.use("sessions_spawn", result["childSessionKey"], task="x")


async def test_a_fork_sees_the_conversation_and_others_do_not(world):
    await world.start(defaults(subagents={"model": "embedded/small"}))
    await world.turn("the code is 4711")
    assert "4711" in (await spawn(world, "one", context="fork"))[1].text
    _, child = await spawn(world, "two")
    assert ("4711" in child.text, child.request.model.id) == (False, "small")


async def two_deep(world):
    await world.start(defaults(subagents={"maxSpawnDepth": 2, "maxConcurrent": 1}))
    _, child = await spawn(world)
    child.answer(asked := call("sessions_spawn", task="deeper"))
    (await world.result_of(asked)).answer("ANNOUNCE_SKIP")
    return await world.call_of("deeper")


async def test_a_grandchilds_result_comes_all_the_way_up(world):
    (await two_deep(world)).answer("ore")
    (await world.call_of("ore")).answer("metal")
    (await world.call_of("metal")).answer("a ring")
    await trio.sleep(1)
    assert world.delivered == [(CHAT, "a ring")]


@pytest.mark.parametrize("how", ["/stop", "/new", "abort", "reset", "delete"])
async def test_stopping_a_session_stops_its_descendants(world, how):
    grandchild = await two_deep(world)
    await world.use("sessions_spawn", task="waits for its lane")
    await world.engine.abort(MAIN, by=GUEST)
    assert not await world.maybe_call(1)
    assert not grandchild.hung_up.is_set()
    sessions = world.engine.sessions
    acts = {"abort": world.engine.abort, "reset": sessions.reset, "delete": sessions.delete}
    await (acts[how](MAIN) if how in acts else world.ask(how))
    assert [status for _, status in await world.statuses()] == ["completed", "cancelled", "cancelled"]
    assert grandchild.hung_up.is_set()
    await world.restart()
    assert not await world.maybe_call()


@pytest.mark.parametrize("how", ["/stop", "/new", "one turn", "one turn, with no note"])
async def test_a_child_stays_stopped_after_a_crash_while_it_was_being_stopped(
    world, tmp_path_factory, monkeypatch, how
):
    async def slow():
        """Takes its time to stop."""
        with trio.CancelScope(shield=True):
            await trio.sleep(1.5)

    await world.start(tools=[slow])
    turn, held = await world.begin("delegate")
    held.answer(asked := call("sessions_spawn", task="dig"))
    held = await world.result_of(asked)
    (await world.call_of("dig")).answer(call("slow"))
    if how.startswith("/"):
        held.answer("NO_REPLY")
    await trio.sleep(0.1)
    put = world.engine.records.put

    async def put_slowly(*record):
        await trio.sleep(0.1)
        await put(*record)

    monkeypatch.setattr(world.engine.records, "put", put_slowly)
    await (world.ask(how) if how.startswith("/") else world.engine.abort(MAIN, turn.run_id))
    if how == "one turn, with no note":
        for task_id in await world.engine.records.all("task-unwanted"):
            await world.engine.records.put("task-unwanted", task_id, None)
    at_the_crash = shutil.copytree(world.state, tmp_path_factory.mktemp("crash") / "state")
    await world.stop()
    shutil.rmtree(world.state)
    shutil.move(at_the_crash, world.state)
    await world.restart()
    assert not await world.maybe_call()
    assert await world.statuses() == [("subagent", "cancelled")]
    assert not await world.engine.records.all("task-unwanted")


async def test_aborting_one_turn_stops_only_the_children_that_it_began(world):
    await world.start()
    _, older = await spawn(world)
    turn, held = await world.begin("more")
    held.answer(call("sessions_spawn", task="newer"))
    newer = await world.call_of("newer")
    await world.engine.abort(MAIN, turn.run_id)
    await trio.sleep(1)
    assert (older.hung_up.is_set(), newer.hung_up.is_set()) == (False, True)


async def test_a_cycle_of_sends_waits_for_nobody(world):
    await world.start({**SEES_AGENT, **defaults(maxConcurrent=1)})
    await world.turn("hi", key="b")
    assert "this session" in await world.use("sessions_send", sessionKey="main", message="x")
    began = trio.current_time()
    _, held = await world.begin("ask b")
    held.answer(first := call("sessions_send", sessionKey="b", message="ping"))
    in_b = await world.call_of("ping")
    assert [lane.name for lane in world.engine.lanes() if lane.running] == ["nested"]
    in_b.answer(back := call("sessions_send", sessionKey="main", message="question"))
    (await world.result_of(back)).answer("pong")
    held = await world.result_of(first)
    assert ("pong" in held.news, trio.current_time()) == (True, began)
    held.answer("done")
    (await world.call_of("question")).answer("NO_REPLY")
    assert not await world.maybe_call()


async def test_a_late_reply_comes_as_a_message_and_an_endless_exchange_is_ended(world):
    await world.start(SEES_AGENT)
    await world.turn("hi", key="b")
    _, held = await world.begin("ask b")
    for _ in range(5):
        held.answer(asked := call("sessions_send", sessionKey="b", message="ping", timeoutSeconds=1))
        (await world.result_of(asked)).answer("NO_REPLY")
        (await world.call_of("which gets your reply")).answer("pong")
        held = await world.call_of("pong")
    held.answer(asked := call("sessions_send", sessionKey="b", message="ping"))
    assert "Stop here" in (await world.result_of(asked)).news


async def test_a_send_that_waits_for_its_lane_does_not_hold_up_the_person_there(world):
    await world.start(SEES_AGENT)
    for key in ("b", "c"):
        await world.turn("hi", key=key)
    for key in ("b", "c"):
        await world.use("sessions_send", sessionKey=key, message=f"ping {key}", timeoutSeconds=0)
    await world.send("from a person", "c")
    await world.call_of("from a person")


@pytest.mark.parametrize(
    ("tools", "seen"),
    [
        ({"sessions": {"visibility": "self"}}, "main"),
        ({}, "main child"),
        ({"sessions": {"visibility": "agent"}, "agentToAgent": {"enabled": True}}, "main child peer"),
        ({"sessions": {"visibility": "all"}}, "main child peer"),
        ({"sessions": {"visibility": "all"}, "agentToAgent": {"enabled": True, "allow": ["b"]}}, "main child peer"),
        ({"sessions": {"visibility": "all"}, "agentToAgent": {"enabled": True}}, "main child peer foreign"),
    ],
)
async def test_visibility(world, tools, seen):
    await world.start({"agents": {"list": [{"id": "main"}, {"id": "b"}]}, "tools": tools})
    keys = {"main": MAIN, "peer": "agent:main:peer", "foreign": "agent:b:main"}
    for key in keys.values():
        await world.turn("hi", key=key)
    keys["child"] = (await spawn(world))[0]["childSessionKey"]
    assert {row["key"] for row in await world.use("sessions_list")} == {keys[name] for name in seen.split()}
    for name, key in keys.items():
        assert ("may see no" not in await world.use("sessions_history", sessionKey=key)) == (name in seen)


async def test_an_unknown_restriction_switches_its_tools_off(world):
    await world.start({"tools": {"agentToAgent": {"deny": ["x"]}, "subagents": {"future": 1}}})
    assert not [name for name in tool_names(await world.turn("hi")) if name.startswith("sessions_")]


@pytest.mark.parametrize(("from_session", "kind"), [(False, "internal_system"), (True, "inter_session")])
async def test_a_background_messages_origin_is_what_its_sender_says(world, from_session, kind):
    await world.start()
    options = TurnOptions(background=True, lane="main" if from_session else "nested", from_session=from_session)
    await world.turn("news", options=options, run_id="mine" if from_session else "announce:mine")
    assert (await world.entries())[1]["message"]["provenance"] == {"kind": kind}


async def test_what_a_job_without_a_chat_makes_of_its_subagents_result_is_shown_in_the_main_history(world):
    await world.start()
    await world.automation.cron.run_now((await world.add_job(enabled=False)).id)
    (await world.call_of("report")).answer(asked := call("sessions_spawn", task="dig"))
    (await world.result_of(asked)).answer("NO_REPLY")
    (await world.call_of("dig")).answer("found gold")
    (await world.call_of("found gold")).answer("We are rich.")
    await trio.sleep(1)
    assert "We are rich." in str((await world.engine.sessions.history(MAIN)).rows)
