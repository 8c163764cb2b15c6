"""One message, followed to its outcome."""

from __future__ import annotations

import signal
import sys
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

import click
import trio

from clawtrio.cli.reach import gateway_pid, reach
from clawtrio.cli.words import exact
from clawtrio.config.resolved import Config
from clawtrio.errors import InvalidRequest, Unavailable
from clawtrio.gateway.client import Client, Disconnected
from clawtrio.gateway.protocol import Json
from clawtrio.nursery import open_plain_nursery

if TYPE_CHECKING:
    from clawtrio.gateway.hub import Gateway


async def take_turn(config: Config, params: Json, can_ask: bool) -> tuple[Json, bool]:
    """The outcome, and whether a signal stopped the turn."""
    run_id, is_alone, was_interrupted = str(uuid.uuid4()), not gateway_pid(config), False
    is_accepted, asking = trio.Event(), trio.Lock()

    async def stop() -> None:
        await is_accepted.wait()
        await client.call("chat.abort", {"sessionKey": params["sessionKey"], "runId": run_id})

    async def decide(approval: Json) -> None:
        async with asking:  # A batch of tools asks at once, and one keyboard answers.
            await _decide(client, approval, can_ask, is_alone)

    async def stop_on_signal() -> None:
        nonlocal was_interrupted
        await anext(signals)
        was_interrupted = True
        nursery.start_soon(stop)
        await anext(signals)  # The gateway may hang, and a second one does not wait for it.
        raise KeyboardInterrupt

    async with reach(config, _run_turns, with_events=True) as client, open_plain_nursery() as nursery:
        with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            nursery.start_soon(stop_on_signal)
            await client.call("agent", {**params, "idempotencyKey": run_id})
            is_accepted.set()
            async for event, payload in client.events:
                if event == "exec.approval.requested" and payload["request"]["runId"] == run_id:
                    nursery.start_soon(decide, payload)
                elif event == "chat" and payload["runId"] == run_id and payload["state"] != "delta":
                    outcome = await _outcome(client, run_id)
                    if carrier := outcome.get("answeredBy"):
                        outcome["text"] = (await _outcome(client, carrier)).get("text", "")
                    nursery.cancel_scope.cancel()
                    return outcome, was_interrupted
    raise Disconnected(f"The gateway went away. The turn is not lost: see `clawtrio queue show {run_id}`.")


async def _outcome(client: Client, run_id: str) -> Json:
    return dict((await client.call("agent.wait", {"runId": run_id}))["outcome"])


@asynccontextmanager
async def _run_turns(gateway: Gateway) -> AsyncIterator[None]:
    if waiting := len(gateway.engine.turns):
        raise Unavailable(
            f"Messages from the gateway's last run are waiting ({waiting}), and would run too. "
            "Start it with `clawtrio gateway run`, or stop them with `clawtrio queue abort`."
        )
    gateway.engine.start()
    yield


async def _decide(client: Client, approval: Json, can_ask: bool, is_alone: bool) -> None:
    click.echo(f"Approval needed:\n{exact(approval['request']['command'])}", err=True)
    if can_ask:
        click.echo("Allow it? [y/N] ", err=True, nl=False)
        await trio.lowlevel.wait_readable(sys.stdin)
        decision = "allow-once" if sys.stdin.readline().strip().lower() in ("y", "yes") else "deny"
    elif is_alone:
        click.echo("Denied: there is no terminal to ask on.", err=True)
        decision = "deny"
    else:
        click.echo(f"Waiting for `/approve {approval['id']}` in a chat.", err=True)
        return
    try:
        await client.call("exec.approval.resolve", {"id": approval["id"], "decision": decision})
    except InvalidRequest:
        click.echo("That request has expired, or someone else has answered it.", err=True)
