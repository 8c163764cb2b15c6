"""Codex's app-server as a runtime. It is started for each turn, and resumes the session's thread."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Final

import trio

from clawtrio.config.models import CodexServer
from clawtrio.errors import ModelError
from clawtrio.messages import Image
from clawtrio.nursery import open_plain_nursery
from clawtrio.runtimes.api import Hosted, Job
from clawtrio.runtimes.cli import program_path
from clawtrio.runtimes.codex_events import Events
from clawtrio.runtimes.errand import Errand, Services, digest
from clawtrio.runtimes.handover import dated_text, images_of
from clawtrio.tools.jsonrpc import Peer, RpcClosed, RpcError, open_child

LONGEST_SILENCE_S: Final = 1800
_INTERRUPT_S: Final = 1.0
_ITS_SECRETS: Final = ("OPENAI_API_KEY", "CODEX_API_KEY", "CODEX_ACCESS_TOKEN")


class CodexRuntime:
    steerable, keeps_context = True, True

    def __init__(self, services: Services, server: CodexServer) -> None:
        self._services, self._server = services, server

    async def run(self, job: Job, conversation: Hosted) -> None:
        errand = Errand(self._services, job, conversation)
        async with errand.under_way(can_ask=True) as nursery:
            turn = _Turn(errand, self._server)
            nursery.start_soon(_pass_cancellation_to, turn.scope)
            try:
                with trio.CancelScope(shield=True):  # The connection must outlive an abort, to carry the interrupt.
                    await turn.run()
            finally:
                conversation.refuse_steering()
            await trio.lowlevel.checkpoint_if_cancelled()
            await errand.finish(turn.events.thread_id, turn.events.last_call, tools_hash=digest(turn.tools))


class _Turn:
    def __init__(self, errand: Errand, server: CodexServer) -> None:
        self.scope = trio.CancelScope()
        self.events = Events(errand, server)
        self.tools = [
            {"type": "function", "name": tool.name, "description": tool.description, "inputSchema": tool.parameters}
            for tool in self.events.tools
        ]
        self._errand, self._server = errand, server
        self._steering = trio.Lock()

    async def run(self) -> None:
        errand, server, events = self._errand, self._server, self.events
        async with open_child(
            [program_path(server.command), *server.args],
            env=errand.environment(_ITS_SECRETS, server.clear_env, {}),
            cwd=errand.agent.workspace,
            on_request=events.answer,
            on_notification=events.take,
            versioned=False,
            marker=errand.marker,
        ) as child:
            try:
                with self.scope:
                    await errand.note_process(child.pid)
                    await self._begin(child.peer)
                    await self._follow(child.peer)
            except RpcError as error:
                raise errand.fail(str(error)) from error
            finally:
                events.stop_serving()
                await self._interrupt(child.peer)

    async def _begin(self, peer: Peer) -> None:
        errand = self._errand
        client = {"name": "clawtrio", "title": "clawtrio", "version": "1"}
        await self._request(peer, "initialize", {"clientInfo": client, "capabilities": {"experimentalApi": True}})
        await peer.notify("initialized")
        self.events.thread_id = await self._open_thread(peer)
        text, images = await errand.briefing(keeps_instructions=True)
        level = errand.job.thinking
        effort = {} if level == "off" else {"effort": "low" if level == "minimal" else level}  # Its models lack that.
        asked = {"threadId": self.events.thread_id, "input": _input(text, images), **effort}
        self.events.turn_id = _id_of(await self._request(peer, "turn/start", asked), "turn")

    async def _open_thread(self, peer: Peer) -> str:
        errand = self._errand
        config: dict[str, Any] = {"shell_environment_policy.exclude": _ITS_SECRETS}
        guarded = errand.asks_first or self.events.is_guarded
        sandbox = "workspace-write" if guarded else "danger-full-access"
        settings = {
            "model": errand.model.id,
            "cwd": str(errand.agent.workspace),
            "developerInstructions": errand.job.system,
            "approvalPolicy": "untrusted" if guarded else "never",
            "approvalsReviewer": "user",
            "sandbox": "read-only" if self._server.sandbox == "read-only" else sandbox,
            "config": config if errand.may_use_web() else {**config, "web_search": "disabled"},
        }
        if errand.resumed and errand.resumed.tools_hash == digest(self.tools):  # A thread's tools are fixed.
            with suppress(RpcError):
                resumed = {**settings, "threadId": errand.resumed.session_id, "excludeTurns": True}
                return _id_of(await self._request(peer, "thread/resume", resumed), "thread")
        errand.resumed = None
        return _id_of(await self._request(peer, "thread/start", {**settings, "dynamicTools": self.tools}), "thread")

    async def _follow(self, peer: Peer) -> None:
        events = self.events

        async def notice_exit() -> None:
            await peer.closed.wait()
            events.end(self._errand.fail(peer.close_reason))

        async with open_plain_nursery() as nursery:
            nursery.start_soon(notice_exit)
            nursery.start_soon(self._steer, peer)
            await self._await_end()
            async with self._steering:  # The answer to a steer on its way decides whose its messages are.
                nursery.cancel_scope.cancel()
        if events.is_refused:
            await self._errand.rebind(None)
        if events.failure:
            raise events.failure

    async def _await_end(self) -> None:
        events, idle_s = self.events, self._server.turn_completion_idle_timeout_ms / 1000
        events.heard_s = trio.current_time()
        while not events.ended.is_set():
            allowed_s = math.inf if events.requests else LONGEST_SILENCE_S if events.open_items else idle_s
            left_s = events.heard_s + allowed_s - trio.current_time()
            if left_s <= 0:
                silence = self._errand.fail(f"It went quiet for {allowed_s:g} s, and was interrupted.")
                events.end(None if events.has_answered else silence)
            with trio.move_on_after(max(min(left_s, idle_s), 0)):
                await events.ended.wait()

    async def _steer(self, peer: Peer) -> None:
        errand, events = self._errand, self.events
        while True:
            messages = await errand.conversation.await_steering()
            zone = errand.agent.timezone
            items = [item for each in messages for item in _input(dated_text(each, zone), images_of(each))]
            async with self._steering:
                if events.ended.is_set():
                    return
                try:
                    asked = {"threadId": events.thread_id, "expectedTurnId": events.turn_id, "input": items}
                    await self._request(peer, "turn/steer", asked)
                except (RpcError, RpcClosed, ModelError):
                    errand.conversation.refuse_steering()  # Later ones too, or they would overtake these.
                    return
                events.has_answered = False
                errand.answers.move_on()
                errand.conversation.accept_steering()

    async def _interrupt(self, peer: Peer) -> None:
        events = self.events
        if events.turn_id and not events.completed.is_set():
            with trio.move_on_after(_INTERRUPT_S), suppress(RpcError, RpcClosed):
                await peer.request("turn/interrupt", {"threadId": events.thread_id, "turnId": events.turn_id})
                await events.completed.wait()

    async def _request(self, peer: Peer, method: str, params: dict[str, Any]) -> Any:
        timeout_s = self._server.request_timeout_ms / 1000
        with trio.move_on_after(timeout_s):
            return await peer.request(method, params)
        raise self._errand.fail(f"It did not answer {method} within {timeout_s:g} s.")


async def _pass_cancellation_to(scope: trio.CancelScope) -> None:
    try:
        await trio.sleep_forever()
    finally:
        scope.cancel()


def _input(text: str, images: Sequence[Image]) -> list[dict[str, Any]]:
    return [
        {"type": "text", "text": text, "text_elements": []},
        *({"type": "image", "url": f"data:{image.mime_type};base64,{image.data}"} for image in images),
    ]


def _id_of(result: Any, kind: str) -> str:
    match result.get(kind) if isinstance(result, dict) else None:
        case {"id": str(found)}:
            return found
    raise RpcError(f"It did not name the {kind} that it began.")
