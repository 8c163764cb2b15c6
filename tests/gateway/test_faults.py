"""A fault in telling clients of something ends neither the gateway nor the telling."""

import pytest
import trio

from clawtrio.config.load import load_config
from clawtrio.gateway import relay, subscriptions
from clawtrio.gateway.opening import open_gateway
from clawtrio.testing import ScriptedModel
from tests.support.gateway import shown


def fail_once(monkeypatch, owner, name):
    """Returns an event that is set when it has failed."""
    real, has_failed = getattr(owner, name), trio.Event()

    def fail(*_, **__):
        monkeypatch.setattr(owner, name, real)
        has_failed.set()
        raise KeyError("a fault")

    monkeypatch.setattr(owner, name, fail)
    return has_failed


def expect_one_fault(serve):
    assert "a fault" in serve.crashes.pop()


@pytest.mark.parametrize(("name", "caps"), [("RowViewer", ["lean-events"]), ("stored_message_view", [])])
async def test_subscribers_hear_of_what_follows_a_fault(serve, monkeypatch, name, caps):
    served = await serve(None, ScriptedModel(otherwise="ok"))
    client = await served.connect(caps=caps)
    await client.call("sessions.subscribe")
    has_failed = fail_once(monkeypatch, subscriptions, name)
    await client.ask("first")
    await has_failed.wait()
    run_id = await client.send("second")
    await client.event("session.message", lambda event: "second" in shown(event))
    await client.event("sessions.changed", lambda event: event.get("runId") == run_id)
    expect_one_fault(serve)


async def test_a_reply_ends_after_a_fault_in_a_delta_that_was_held(serve, monkeypatch):
    served = await serve()
    client = await served.connect()
    run_id, held = await client.send("hello"), await served.model.next_call()
    monkeypatch.setattr(relay, "delta_gap_s", lambda length: 0.2)
    with monkeypatch.context() as patch:
        now = trio.current_time()
        patch.setattr(trio, "current_time", lambda: now)
        held.stream("one ")
        held.stream("two")
    await fail_once(monkeypatch, relay, "assistant_message").wait()
    held.answer()
    assert shown(await client.end_of(run_id)) == "one two"
    expect_one_fault(serve)


async def test_a_token_that_was_made_up_is_masked_from_the_start(tmp_path):
    config = load_config(tmp_path, {"gateway": {"port": 0}}, {})
    async with open_gateway(config) as gateway:
        assert config.redact(gateway.access.secret.value) == "[redacted]"
