"""Searching inside the conversations."""

import pytest

from clawtrio.gateway.methods import search
from clawtrio.storage.search import index
from clawtrio.testing import ScriptedModel
from tests.support.gateway import MAIN, READ, Refused, shown


@pytest.fixture(params=["files", "postgres"])
def storage(request):
    return (
        {"clawtrio": {"database": {"url": request.getfixturevalue("database_url")}}}
        if request.param == "postgres"
        else {}
    )


async def found(client, query):
    results = (await client.call("sessions.search", query=query))["results"]
    return sorted((each["sessionKey"], each["snippet"], each["archived"]) for each in results)


async def test_what_was_said_is_found_after_a_reset_and_not_after_a_deletion(serve, storage):
    served = await serve(storage, ScriptedModel("Noted.", "NO_REPLY about the cat", otherwise="Fine."))
    client, reader = await served.connect(), await served.connect(scopes=[READ])
    assert await found(reader, "cat") == []
    await client.ask("My cat is Çakıl")
    await client.ask("the other cat", "doomed")
    assert await found(reader, "cat") == [
        ("agent:main:doomed", "the other cat", False),
        (MAIN, "My cat is Çakıl", False),
    ]
    [doomed] = (await reader.call("sessions.search", query="other"))["results"]
    await client.call("sessions.reset", key="doomed")
    await client.call("sessions.delete", key="doomed")
    await client.call("sessions.reset", key=MAIN)
    await client.ask("A new cat")
    assert await found(reader, 'CAT "') == [(MAIN, "A new cat", False), (MAIN, "My cat is Çakıl", True)]

    answer = await reader.call("sessions.search", query="cakil")
    [hit], [session] = answer["results"], answer["sessions"]
    around = await reader.call("sessions.excerpt", sessionId=hit["sessionId"], messageId=hit["messageId"])
    assert (session["key"], list(map(shown, around["messages"]))) == (MAIN, ["My cat is Çakıl", "Noted."])
    for session_id, message_id in (("../x", hit["messageId"]), (doomed["sessionId"], doomed["messageId"])):
        with pytest.raises(Refused, match="no longer"):
            await reader.call("sessions.excerpt", sessionId=session_id, messageId=message_id)


async def test_a_long_past_is_indexed_over_several_calls(serve, monkeypatch):
    monkeypatch.setattr(search, "INDEXING_S", 0)
    monkeypatch.setattr(index, "_FILE_BYTES", index._STEP_BYTES)
    client = await (await serve(model=ScriptedModel(otherwise="ok"))).connect()
    for key in "abc":
        await client.ask("cat", key)
    answers = [await client.call("sessions.search", query="cat") for _ in range(3)]
    assert [(len(each["results"]), each["indexing"]) for each in answers] == [(1, True), (2, True), (3, False)]


async def test_a_deleted_session_takes_no_place_among_the_hits_and_leaves_no_word_in_the_cache(serve, storage):
    served = await serve(storage, ScriptedModel(otherwise="Fine."))
    client, sessions = await served.connect(), served.engine.sessions

    def cached():
        return b"".join(path.read_bytes() for path in (served.engine.config.own_dir / "cache").rglob("*.*"))

    await client.ask("A cat, among a good many other words")
    await client.ask("cat xylograph", "doomed")
    await sessions.reset("doomed")
    await client.ask("cat xylograph", "doomed")
    assert [hit.archived for hit in (await sessions.search("cat", key="doomed")).hits] in ([True, False], [False, True])
    assert b"xylograph" in cached()
    await sessions.delete("doomed")
    assert [hit.key for hit in (await sessions.search("cat", limit=1)).hits] == [MAIN]
    assert b"ylograph" not in cached()
