"""The methods that list and change sessions, and those that describe the gateway."""

import json
import os

import pytest

from clawtrio.envelope import TurnOptions
from clawtrio.errors import ModelError
from clawtrio.messages import Usage, text_of
from clawtrio.testing import ScriptedModel
from tests.support.gateway import MAIN, WRITE, Refused, shown
from tests.support.model_servers import open_model_server
from tests.support.postgres import until


async def test_the_list_pages_searches_and_previews(serve):
    served = await serve(model=ScriptedModel(otherwise="The  last\nwords"))
    client = await served.connect()
    for name in ("a", "b", "telegram:group:1"):
        await client.ask(f"about {name}", name)
    await served.engine.sessions.annotate("a", {"systemPromptReport": "x" * 30_000})
    first = await client.call("sessions.list", limit=2)
    rest = await client.call("sessions.list", offset=first["nextOffset"])
    assert (first["totalCount"], first["hasMore"], rest["count"], rest["hasMore"]) == (3, True, 1, False)
    assert len(str(first) + str(rest)) < 5000
    found = await client.call("sessions.list", search="GROUP", includeDerivedTitles=True, includeLastMessage=True)
    [row] = found["sessions"]
    assert (row["kind"], row["model"], row["modelProvider"]) == ("group", "model", "scripted")
    assert (row["derivedTitle"], row["lastMessagePreview"]) == ("about telegram:group:1", "The last words")
    previews = (await client.call("sessions.preview", keys=["a", "nobody"]))["previews"]
    assert [(each["status"], len(each["items"])) for each in previews] == [("ok", 2), ("missing", 0)]


async def test_a_preview_follows_another_programs_edit(serve):
    served = await serve(model=ScriptedModel(otherwise="Monday"))
    client = await served.connect()
    await client.ask("When?")
    row = await served.engine.sessions.get(MAIN)
    path = served.engine.config.agent("main").sessions_dir / f"{row.session_id}.jsonl"

    async def listed():
        [view] = (await client.call("sessions.list", includeDerivedTitles=True, includeLastMessage=True))["sessions"]
        return view.get("derivedTitle"), view.get("lastMessagePreview")

    await until(lambda: not served.engine.turns.is_running(MAIN))
    assert await listed() == ("When?", "Monday")
    path.write_text(path.read_text().replace("Monday", "Tuesday"))
    assert await listed() == ("When?", "Tuesday")
    path.write_text(path.read_text().replace("When?", "What?"))
    os.utime(path, (1, 1))  # The size is the same, and the clock may not have ticked.
    assert await listed() == ("What?", "Tuesday")
    path.unlink()
    assert await listed() == (None, None)


async def test_a_session_is_created_patched_reset_and_deleted(serve):
    served = await serve(model=ScriptedModel(otherwise="ok"))
    admin, writer = await served.connect(), await served.connect(scopes=[WRITE])
    await admin.call("sessions.subscribe")
    created = await writer.call("sessions.create", key="tui-1", parentSessionKey="main", message="hello")
    key = created["key"]
    assert shown(await writer.end_of(created["runId"])) == "ok"
    await writer.call("sessions.patch", key=key, label="Plans", somethingNewer=1)
    with pytest.raises(Refused, match=r"missing scope: operator\.admin"):
        await writer.call("sessions.patch", key=key, label="Other", execSecurity="full")
    with pytest.raises(Refused, match=r"missing scope: operator\.admin"):
        await writer.call("sessions.create", key=key, model="scripted/model")
    with pytest.raises(Refused, match="choices"):
        await admin.call("sessions.patch", key=key, thinkingLevel="enormous")
    assert (await admin.call("sessions.patch", key=key, verboseLevel="on"))["entry"]["verboseLevel"] == "on"
    assert (await writer.call("sessions.resolve", label="Plans"))["key"] == "agent:main:tui-1"

    reset = await admin.call("sessions.reset", key=key)
    assert reset["sessionId"] != created["sessionId"]
    told = await admin.event("sessions.changed", lambda event: event.get("reason") == "reset")
    assert told["sessionId"] == reset["sessionId"]
    await admin.call("chat.inject", sessionKey=key, message="A note")
    assert shown(admin.events("chat")[-1]) == "A note"
    assert list(map(shown, (await admin.call("chat.history", sessionKey=key))["messages"])) == ["A note"]
    assert (await admin.call("sessions.delete", key=key))["archived"]
    assert not (await admin.call("sessions.delete", key=key))["deleted"]
    assert await admin.call("sessions.describe", key=key) == {"session": None}


async def test_branches_forks_and_appended_entries(serve):
    served = await serve(model=ScriptedModel("one", "two", otherwise="three"))
    client = await served.connect()
    await client.ask("first")
    await client.ask("abandoned")
    fork_at = (await client.call("chat.history", sessionKey=MAIN))["messages"][1]["__openclaw"]["id"]
    await client.call("sessions.branch", key=MAIN, entryId=fork_at, summary="tried something")
    await client.call("sessions.append", key=MAIN, type="custom", customType="x", data={"hidden": "state"})
    last = await client.call("sessions.append", key=MAIN, type="custom_message", customType="x", content="a hint")
    tree = await client.call("sessions.tree", key=MAIN)
    assert tree["leafId"] == last["entryId"]
    assert [entry["preview"] for entry in tree["entries"] if not entry["active"]] == ["abandoned", "two"]
    assert sum(entry.get("parentId") == fork_at for entry in tree["entries"]) == 2
    assert (await client.call("sessions.tree", key=MAIN, limit=2))["hasMore"]

    await client.ask("go on", (await client.call("sessions.fork", key=MAIN))["key"])
    seen = " ".join(text_of(message.content) for message in served.model.requests[-1].messages)
    assert [word in seen for word in ("first", "a hint", "abandoned", "hidden")] == [True, True, False, False]


async def test_a_failed_turn_stands_in_the_tree_with_its_reason(serve):
    client = await (await serve(model=ScriptedModel(ModelError("No such luck", "bad_request")))).connect()
    await client.ask("hello")
    assert "No such luck" in (await client.call("sessions.tree", key=MAIN))["entries"][-1]["preview"]


async def test_compaction_is_reported(serve):
    config = {"agents": {"defaults": {"compaction": {"keepRecentTokens": 10, "memoryFlush": {"enabled": False}}}}}
    client = await (await serve(config, ScriptedModel(*["word " * 500] * 3, "The summary."))).connect()
    await client.call("sessions.subscribe")
    assert not (await client.call("sessions.compact", key=MAIN))["compacted"]
    for _ in range(3):
        await client.ask("word " * 500)
    assert "The summary." in (await client.call("sessions.compact", key=MAIN))["result"]["summary"]
    assert [event["phase"] for event in client.events("session.operation")] == ["start", "end"]


async def test_usage_is_summed_over_agents(serve):
    served = await serve({"agents": {"list": [{"id": "main"}, {"id": "ops"}, {"id": "idle"}]}})
    client = await served.connect()
    for key, tokens in [(MAIN, 100), ("agent:ops:main", 20)]:
        run = await client.send("hello", key)
        (await served.model.next_call()).answer("ok", Usage(input=tokens, output=1))
        await client.end_of(run)
    usage = await client.call("usage.summary")
    [day] = usage["byDay"].values()
    assert usage["input"] == usage["byModel"]["scripted/model"]["input"] == day["scripted/model"]["input"] == 120
    assert usage["byAgent"]["ops"]["input"] == 20


async def test_the_gateway_describes_itself(serve):
    client = await (await serve(model=ScriptedModel("ok"))).connect()
    await client.ask("hello")
    assert (await client.call("health"))["sessions"]["recent"][0]["key"] == MAIN
    assert (await client.call("status"))["sessions"]["count"] == 1
    assert [agent["id"] for agent in (await client.call("agents.list"))["agents"]] == ["main"]
    assert [model["provider"] for model in (await client.call("models.list"))["models"]] == ["scripted"]
    assert ["/new", "/reset"] in [each["textAliases"] for each in (await client.call("commands.list"))["commands"]]
    assert [each["mode"] for each in await client.call("system-presence")] == ["cli"]


async def test_a_summary_uses_the_sessions_key_and_is_asked_for_again_if_it_was_cut_off(serve, tmp_path):
    (folder := tmp_path / "agents/main/agent").mkdir(parents=True)
    profiles = {"fake:work": {"type": "api_key", "provider": "fake", "key": "sk-work-0123456789"}}
    (folder / "auth-profiles.json").write_text(json.dumps({"profiles": profiles}))

    def script(call):
        is_cut = not call.tools and "Write at most" not in call.news
        return call.say("Goal: to" if is_cut else "Whole.", cut_short=is_cut)

    async with open_model_server(script) as server:
        client = await (await serve(server.config())).connect()
        await client.call("sessions.patch", key="main", authProfileOverride="fake:work")
        await client.ask("one")
        await client.ask("two")
        assert (await client.call("sessions.compact", key="main"))["result"]["summary"] == "Whole."
    assert [call.key for call in server.calls] == ["sk-work-0123456789"] * 4


async def test_a_heartbeat_gives_no_session_its_title(serve):
    served = await serve(model=ScriptedModel(otherwise="ok"))
    await (await served.engine.submit(MAIN, "Read HEARTBEAT.md.", run_id="heartbeat:main:1")).outcome()
    await (client := await served.connect()).ask("First")
    [row] = (await client.call("sessions.list", includeDerivedTitles=True))["sessions"]
    assert row["derivedTitle"] == "First"


async def test_a_list_rereads_only_the_transcripts_that_have_changed(serve, monkeypatch):
    served = await serve()
    client, sessions = await served.connect(), served.engine.sessions

    async def listed():
        [row] = (await client.call("sessions.list", includeDerivedTitles=True, includeLastMessage=True))["sessions"]
        return row.get("derivedTitle"), row.get("lastMessagePreview")

    run_id = await client.send("First")
    held = await served.model.next_call()
    assert (await listed())[1] == "First"
    held.answer("One")
    await client.end_of(run_id)
    assert await listed() == ("First", "One")
    with monkeypatch.context() as patch:
        patch.setattr(sessions, "read", None)
        patch.setattr(sessions, "history", None)
        assert await listed() == ("First", "One")
    await sessions.inject(MAIN, "Two")
    assert await listed() == ("First", "Two")
    served.model.otherwise = "An alert"
    await (await served.engine.submit(MAIN, "?", run_id="heartbeat:1", options=TurnOptions(background=True))).outcome()
    assert await listed() == ("First", "An alert")
    await sessions.branch(MAIN, (await sessions.history(MAIN)).rows[1].entry_id, summary="")
    assert await listed() == ("First", "One")
    await sessions.reset(MAIN)
    assert await listed() == (None, None)
