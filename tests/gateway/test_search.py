"""Searching inside the conversations."""

import pytest

from clawtrio.gateway import searching
from clawtrio.gateway.methods import search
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
    await client.call("sessions.reset", key="doomed")
    await client.call("sessions.delete", key="doomed")
    await client.call("sessions.reset", key=MAIN)
    await client.ask("A new cat")
    assert await found(reader, 'CAT "') == [(MAIN, "A new cat", False), (MAIN, "My cat is Çakıl", True)]

    answer = await reader.call("sessions.search", query="cakil")
    [hit], [session] = answer["results"], answer["sessions"]
    around = await reader.call("sessions.excerpt", sessionId=hit["sessionId"], messageId=hit["messageId"])
    assert (session["key"], list(map(shown, around["messages"]))) == (MAIN, ["My cat is Çakıl", "Noted."])
    with pytest.raises(Refused, match="no longer"):
        await reader.call("sessions.excerpt", sessionId="../x", messageId=hit["messageId"])


async def test_a_long_past_is_indexed_over_several_calls(serve, monkeypatch):
    monkeypatch.setattr(search, "INDEXING_S", 0)
    monkeypatch.setattr(search, "_ROWS_A_STEP", 2)
    monkeypatch.setattr(searching, "_FILES_A_STEP", 1)
    client = await (await serve(model=ScriptedModel(otherwise="ok"))).connect()
    for key in "abc":
        await client.ask("cat", key)
    answers = [await client.call("sessions.search", query="cat") for _ in range(3)]
    assert [(len(each["results"]), each["indexing"]) for each in answers] == [(1, True), (2, True), (3, False)]
