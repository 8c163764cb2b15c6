"""Claude Code as a runtime: lines of JSON both ways, so that it can ask before it acts."""

from __future__ import annotations

import uuid
from itertools import pairwise
from typing import Any, Final

import msgspec
from msgspec import structs

from clawtrio.config.models import CliBackend
from clawtrio.errors import ToolError
from clawtrio.messages import ContextUsage, Cost, Image, Usage
from clawtrio.nursery import open_plain_nursery
from clawtrio.runtimes.api import Hosted, Job
from clawtrio.runtimes.cli import LINGER_S, model_name, program_path, scratch_file, scratch_folder
from clawtrio.runtimes.cli_output import parsed, usage_of, words
from clawtrio.runtimes.errand import Errand, Services
from clawtrio.tools.approval import clear_action, clear_command
from clawtrio.tools.program import Program, by_line, open_program

_FLAGS: Final = (
    *("-p", "--verbose", "--include-partial-messages", "--input-format", "stream-json"),
    *("--output-format", "stream-json", "--permission-prompt-tool", "stdio"),
    # Every command is put to us, and the workspace, which the model can write, cannot add hooks or servers.
    *("--settings", '{"permissions":{"ask":["Bash"]}}', "--setting-sources", "user", "--strict-mcp-config"),
)
_TOOLS: Final = "Read,Write,Edit,Glob,Grep,Bash,WebFetch,WebSearch"
_STRICTER_MODES: Final = ("plan", "default", "manual", "dontAsk")
_EFFORTS: Final = {"minimal": "low", "low": "low", "medium": "medium", "high": "high", "xhigh": "xhigh"}
_EXIT_S: Final = 3


class ClaudeRuntime:
    steerable, keeps_context = False, True

    def __init__(self, services: Services, backend: CliBackend) -> None:
        self._services, self._backend = services, backend

    async def run(self, job: Job, conversation: Hosted) -> None:
        errand = Errand(self._services, job, conversation)
        if self._backend.session_mode == "none":
            errand.resumed = None
        async with errand.under_way(can_ask=True), scratch_folder() as folder:
            system_file = await scratch_file(folder / "system.md", job.system.encode())
            turn = await self._attempt(errand, system_file)
            if turn.failure and errand.resumed and not turn.began:
                await errand.forget_session()
                turn = await self._attempt(errand, system_file)
            if turn.failure:
                raise errand.fail(turn.failure)
            await errand.finish(turn.usage, turn.session_id, cost_usd=turn.session_cost_usd)

    async def _attempt(self, errand: Errand, system_file: str) -> _Turn:
        backend, resumed = self._backend, errand.resumed
        session_id = resumed.session_id if resumed else str(uuid.uuid4())
        argv = [
            *(program_path(backend.command or "claude"), *_flags(errand, backend.args)),
            *("--model", model_name(backend, errand.model.id), "--append-system-prompt-file", system_file),
            *("--resume" if resumed else "--session-id", session_id),
            *(("--effort", effort) if (effort := _EFFORTS.get(errand.job.thinking)) else ()),
        ]
        env = errand.environment(("CLAUDE_CODE_OAUTH_TOKEN",), backend.clear_env, backend.env)
        text, images = await errand.briefing(keeps_instructions=True)
        async with open_program(argv, env=env, cwd=errand.agent.workspace, marker=errand.marker, grace_s=0) as program:
            await errand.note_process(program.process.pid)
            turn = _Turn(errand, program, session_id)
            await turn.converse(text, images)
        return turn


def _flags(errand: Errand, configured: tuple[str, ...]) -> list[str]:
    """The configured arguments can restrict it further, and cannot free it."""
    given = [part for arg in configured for part in (arg.split("=", 1) if arg.startswith("--") else [arg])]
    if "--settings" in given:
        raise errand.fail("--settings cannot be among its args. Put those settings in ~/.claude/settings.json.")
    mode = dict(pairwise(given)).get("--permission-mode", "")
    return [
        *(arg for arg in configured if arg != "--dangerously-skip-permissions"),
        *(*_FLAGS, "--permission-mode", mode if mode in _STRICTER_MODES else "acceptEdits"),
        *(() if "--tools" in given else ("--tools", _TOOLS)),
        *(() if errand.may_use_web() else ("--disallowedTools", "WebFetch,WebSearch")),
    ]


class _Turn:
    def __init__(self, errand: Errand, program: Program, session_id: str) -> None:
        self.session_id = session_id
        self.began = False
        self.failure: str | None = None
        self.usage, self.session_cost_usd = Usage(), 0.0
        self._errand, self._answers, self._program = errand, errand.answers, program
        self._last_call: dict[str, Any] = {}
        self._has_result = False

    async def converse(self, text: str, images: list[Image]) -> None:
        sources = ({"type": "base64", "media_type": image.mime_type, "data": image.data} for image in images)
        content = [*({"type": "image", "source": source} for source in sources), {"type": "text", "text": text}]
        await self._send({"type": "user", "message": {"role": "user", "content": content}})
        async with open_plain_nursery() as self._nursery:
            await self._program.follow(by_line(lambda line: self._take(parsed(line))), LINGER_S)
        if not self._has_result:
            self.failure = self._program.ending

    def _take(self, record: dict[str, Any]) -> None:
        match record:
            case {"type": "control_request", "request_id": request_id, "request": dict(request)}:
                self._nursery.start_soon(self._decide, request_id, request)
            case {"parent_tool_use_id": str()} | {"type": "tool_progress"}:
                self._answers.progress()
            case {"type": "system", "subtype": "init"}:
                self.began = True
            case {"type": "stream_event", "event": dict(event)}:
                self._stream(event)
            case {"type": "assistant", "message": {"content": list(blocks)} as message} if not record.get("error"):
                self._count(message.get("usage"))
                for block in blocks:
                    self._block(block)
            case {"type": "user", "message": {"content": list(blocks)}}:
                for block in blocks:
                    if isinstance(block, dict) and block.get("type") == "tool_result":
                        failed = bool(block.get("is_error"))
                        self._answers.result(str(block.get("tool_use_id")), words(block.get("content")), failed)
            case {"type": "result"}:
                self._conclude(record)

    def _stream(self, event: dict[str, Any]) -> None:
        match event:
            case {"type": "message_start"}:
                self._answers.take_back()  # What is unfinished by now was cut off, and is being asked for again.
            case {"type": "message_delta"}:
                self._count(event.get("usage"))
            case {"delta": {"text": str(text)}}:
                self._answers.stream(text)
            case {"delta": {"thinking": str(text)}}:
                self._answers.think(text)
            case {"delta": {"partial_json": str(text)}} if text:
                self._answers.progress()

    def _block(self, block: object) -> None:
        self.began = True
        match block:
            case {"type": "text", "text": str(text)}:
                self._answers.say(text)
            case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": arguments}:
                self._answers.call(call_id, name, arguments)

    def _count(self, counts: object) -> None:
        if isinstance(counts, dict):
            self._last_call |= counts

    def _conclude(self, record: dict[str, Any]) -> None:
        self._has_result = True
        self._program.end_input()
        self._nursery.cancel_scope.relative_deadline = _EXIT_S  # It writes its session file as it leaves.
        text = words(record.get("result"))
        if record.get("is_error") or record.get("subtype", "success") != "success":
            self.failure = text or words(record.get("errors")) or f"It ended with {record.get('subtype')}."
            return
        if not self._answers.has_spoken:
            self._answers.say(text)
        self.session_id = words(record.get("session_id")) or self.session_id
        total, resumed = record.get("total_cost_usd"), self._errand.resumed
        self.session_cost_usd = float(total) if isinstance(total, int | float) else 0.0
        # The cost is the whole session's, and the tokens are the sum of this turn's calls.
        before_usd = resumed.cost_usd if resumed and resumed.cost_usd < self.session_cost_usd else 0.0
        last, counts = usage_of(self._last_call), record.get("usage")
        self.usage = structs.replace(
            usage_of(counts if isinstance(counts, dict) else {}),
            cost=Cost(total=self.session_cost_usd - before_usd),
            context_usage=ContextUsage("available", last.prompt, last.context) if last.prompt else msgspec.UNSET,
        )

    async def _decide(self, request_id: object, request: dict[str, Any]) -> None:
        errand = self._errand
        try:
            match request:
                case {"subtype": "can_use_tool", "tool_name": "Bash", "input": {"command": str(command)} as given}:
                    folder = errand.agent.workspace
                    given = {
                        **given,
                        "command": await clear_command(errand.config, errand.context, command, folder, {}),
                    }
                case {"subtype": "can_use_tool", "tool_name": str(name), "input": dict(given)}:
                    await clear_action(errand.config, errand.context, f"{name}: {msgspec.json.encode(given).decode()}")
                case _:
                    raise ToolError("This request is not served.")
            decision = {"behavior": "allow", "updatedInput": given}
        except ToolError as error:
            decision = {"behavior": "deny", "message": str(error)}
        response = {"subtype": "success", "request_id": request_id, "response": decision}
        await self._send({"type": "control_response", "response": response})

    async def _send(self, message: dict[str, Any]) -> None:
        await self._program.send(msgspec.json.encode(message) + b"\n")
