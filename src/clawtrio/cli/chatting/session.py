"""A chat from its start to its end: the gateway, the connection and what the user enters."""

from __future__ import annotations

import logging
import os
import signal
import uuid
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from typing import Final

import trio
from msgspec import structs

from clawtrio.cli.chatting.conversation import Conversation
from clawtrio.cli.chatting.screen import Screen
from clawtrio.cli.output import say
from clawtrio.cli.reach import gateway_pid, running_gateway
from clawtrio.config.resolved import Config
from clawtrio.errors import ClawtrioError, Unavailable
from clawtrio.gateway.client import Client, Disconnected
from clawtrio.gateway.protocol import Json
from clawtrio.nursery import open_plain_nursery

RECONNECT_S: Final = 0.5
STARTING_S: Final = 2
GIVE_UP_S: Final = 600
_DECISIONS: Final = {"y": "allow-once", "yes": "allow-once", "n": "deny", "no": "deny"}


async def chat(config: Config, key: str, history_rows: int) -> None:
    screen = Screen()
    talk = Chat(config, key, screen, history_rows)
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGHUP, signal.SIGINT) as signals, ExitStack() as at_exit:
        at_exit.callback(talk.print_unsent)
        async with _some_gateway(config) as is_own, open_plain_nursery() as nursery:

            async def leave_on_signal() -> None:
                await anext(signals)
                nursery.cancel_scope.cancel()

            await nursery.start(screen.run)
            if is_own:
                screen.line("No gateway was running, so this chat runs one until you leave.", apart=False)
            nursery.start_soon(leave_on_signal)
            nursery.start_soon(talk.stay_connected)
            await talk.take_inputs()
    if len(talk.conversation.runs) > len(talk.unsent):
        print("The turn carries on when the gateway next starts." if is_own else "The turn carries on.")


@asynccontextmanager
async def _some_gateway(config: Config) -> AsyncIterator[bool]:
    """Yields whether it is this process's own."""
    if gateway_pid(config):
        yield False
        return
    from clawtrio.gateway.opening import open_gateway

    _log_to_file(config)
    async with AsyncExitStack() as stack:
        try:
            await stack.enter_async_context(open_gateway(config))
        except Unavailable:  # The port is taken. Any other cause comes up again.
            anywhere = structs.replace(config, gateway=structs.replace(config.gateway, port=0))
            await stack.enter_async_context(open_gateway(anywhere))
        yield True


def _log_to_file(config: Config) -> None:
    from clawtrio.logs import LineFormatter
    from clawtrio.storage.local import disk

    disk.make_folder(config.own_dir)
    file = os.fdopen(disk.open_private(config.own_dir / "chat.log", os.O_WRONLY | os.O_TRUNC), "w", encoding="utf-8")
    handler = logging.StreamHandler(file)
    handler.setFormatter(LineFormatter(config))
    logging.basicConfig(handlers=[handler], force=True)


class Chat:
    def __init__(self, config: Config, key: str, screen: Screen, history_rows: int) -> None:
        self._config, self._key, self._screen, self._history_rows = config, key, screen, history_rows
        self.conversation = Conversation(screen)
        self.unsent: dict[str, Json] = {}
        """By run id, until the gateway has them on disk. The id makes it safe to send one again."""
        self._client: Client | None = None
        self._entered = trio.Event()

    async def take_inputs(self) -> None:
        await self._entered.wait()
        async for text in self._screen.inputs:
            approvals = self.conversation.approvals
            if text is None:
                await self._request("chat.abort", {"sessionKey": self._key})
            elif approvals and (decision := _DECISIONS.get(text.strip().lower())):
                await self._request("exec.approval.resolve", {"id": next(iter(approvals)), "decision": decision})
            else:
                run_id = str(uuid.uuid4())
                self.unsent[run_id] = {"sessionKey": self._key, "message": text, "idempotencyKey": run_id}
                self.conversation.sent(run_id, text)
                if self._client:
                    with suppress(Disconnected):
                        await self._send(self._client, run_id)
            self._update_status()

    async def stay_connected(self) -> None:
        give_up_at = trio.current_time() + STARTING_S
        while True:
            try:
                async with running_gateway(self._config, with_events=True) as client:
                    await self._enter(client)
                    async for event, payload in client.events:
                        self.conversation.take(event, payload)
                        self._update_status()
                give_up_at = trio.current_time() + GIVE_UP_S
            except Disconnected:
                if trio.current_time() >= give_up_at:
                    raise
            self._client = None
            self._update_status()
            await trio.sleep(RECONNECT_S)

    def print_unsent(self) -> None:
        for params in self.unsent.values():
            say(f"Not sent: {params['message']}")

    async def _enter(self, client: Client) -> None:
        conversation, is_first = self.conversation, not self._entered.is_set()
        await client.call("sessions.subscribe")
        history = await client.call("chat.history", {"sessionKey": self._key, "limit": self._history_rows or 1})
        conversation.key = history["sessionKey"]
        if is_first:
            info = history["sessionInfo"]
            model = f"{info['modelProvider']}/{info['model']}" if "model" in info else "no model: run clawtrio setup"
            self._screen.line(f"{conversation.key} · {model}", apart=False)
            if self._history_rows:
                conversation.show_history(history)
        for run_id in conversation.catch_up(history):
            if run_id not in self.unsent:
                await self._look_up(client, run_id)
        commands = (await client.call("commands.list"))["commands"]
        described = {f"/{each['name']}": f"{each['arguments']} {each['description']}".strip() for each in commands}
        self._screen.commands.described = {**described, "/exit": "Leave the chat"}
        while self.unsent:
            await self._send(client, next(iter(self.unsent)))
        self._client = client
        self._entered.set()
        self._update_status()

    async def _look_up(self, client: Client, run_id: str) -> None:
        turn = (await client.call("turns.get", {"runId": run_id}))["turn"]
        if turn and "outcome" in turn:
            self.conversation.ended(run_id, turn["outcome"])
        elif turn is None:
            self.conversation.forget(run_id)

    async def _send(self, client: Client, run_id: str) -> None:
        try:
            response = await client.call("chat.send", self.unsent[run_id])
        except Disconnected:
            raise
        except ClawtrioError as error:
            self._screen.line(f"Not sent: {error}", "red")
            self.conversation.forget(run_id)
        else:
            if "outcome" in response:
                self.conversation.ended(run_id, response["outcome"])
        self.unsent.pop(run_id, None)

    async def _request(self, method: str, params: Json) -> None:
        try:
            if self._client is None:
                raise Disconnected("There is no connection to the gateway.")
            await self._client.call(method, params)
        except ClawtrioError as error:
            self._screen.line(str(error), "red")

    def _update_status(self) -> None:
        lost = "The gateway is gone. Reconnecting… What you send is kept until then"
        status = self.conversation.status() if self._client else lost
        self._screen.status(status, can_stop=bool(self._client and self.conversation.runs))
