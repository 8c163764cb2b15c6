"""Claude Code as a runtime: lines of JSON both ways, so that it can ask before it acts."""

from __future__ import annotations

import uuid
from itertools import pairwise
from typing import Any, Final

import msgspec
import trio
from msgspec import structs

from clawtrio.config.models import CliBackend
from clawtrio.errors import ToolError
from clawtrio.messages import Cost, Image
from clawtrio.nursery import open_plain_nursery
from clawtrio.providers.catalog import known_models, price_of, undated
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
_BUDGET: Final = "--max-budget-usd"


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
                await errand.rebind(None)
                turn = await self._attempt(errand, system_file)
            if turn.failure:
                if errand.resumed:  # What this turn cost must not be counted again with the next.
                    paid = structs.replace(errand.resumed, cost_usd=turn.session_cost_usd)
                    await errand.rebind(None if turn.is_refused else paid)
                if turn.is_over_budget:
                    errand.check_limits()
                raise errand.fail(turn.failure)
            await errand.finish(turn.session_id, usage_of(turn.last_call), cost_usd=turn.session_cost_usd)

    async def _attempt(self, errand: Errand, system_file: str) -> _Turn:
        backend, resumed = self._backend, errand.resumed
        session_id = resumed.session_id if resumed else str(uuid.uuid4())
        budget_usd = self._services.meter.budget_usd()
        argv = [
            *(program_path(backend.command or "claude"), *_flags(errand, backend.args, budget_usd)),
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


def _flags(errand: Errand, configured: tuple[str, ...], budget_usd: float | None) -> list[str]:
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
        # It knows the prices of models that the catalog does not.
        *(() if budget_usd is None or _BUDGET in given else (_BUDGET, str(budget_usd))),
    ]


def _price(message: dict[str, Any]) -> Cost:
    """Of the model that an alias such as `opus` turned out to mean."""
    model_id = undated(str(message.get("model")))
    return next((price_of(model) for model in known_models("anthropic") if model.id == model_id), Cost())


class _Turn:
    def __init__(self, errand: Errand, program: Program, session_id: str) -> None:
        self.session_id = session_id
        self.began = False
        self.failure: str | None = None
        self.is_refused = False
        """Whether the model's API refused the session itself, as it would again."""
        self.is_over_budget = False
        self.session_cost_usd = errand.resumed.cost_usd if errand.resumed else 0.0
        self.last_call: dict[str, Any] = {}
        self._errand, self._answers, self._program = errand, errand.answers, program
        self._price = errand.model.price
        self._stop_reason: object = None
        self._questions: dict[str, trio.CancelScope] = {}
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
            case {"type": "control_request", "request_id": str(request_id), "request": dict(request)}:
                self._questions[request_id] = trio.CancelScope()
                self._nursery.start_soon(self._serve, request_id, request, self._questions[request_id])
            case {"type": "control_cancel_request", "request_id": str(request_id)} if request_id in self._questions:
                self._questions[request_id].cancel()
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
            case {"type": "message_start", "message": dict(message)}:
                self._errand.check_limits()
                self._price = self._errand.model.price if self._errand.model.price.input else _price(message)
                self.last_call, self._stop_reason = {}, None
                self._count(message.get("usage"))
                self._answers.take_back()  # What is unfinished by now was cut off, and is being asked for again.
            case {"type": "message_delta", "delta": dict(delta)}:
                self._stop_reason = delta.get("stop_reason")
                self._count(event.get("usage"))
                self._errand.count_call(usage_of(self.last_call), self._price)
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
            self.last_call |= {name: count for name, count in counts.items() if count}

    def _conclude(self, record: dict[str, Any]) -> None:
        self._has_result = True
        self._program.end_input()
        self._nursery.cancel_scope.relative_deadline = _EXIT_S  # It writes its session file as it leaves.
        self._settle(record.get("usage"), record.get("total_cost_usd"))
        text = words(record.get("result"))
        self.is_refused = record.get("api_error_status") in (400, 413)
        self.is_over_budget = record.get("subtype") == "error_max_budget_usd"
        has_failed = record.get("is_error") or record.get("subtype", "success") != "success"
        # An answer that is finished and paid for stands, though it crossed the budget.
        if has_failed and not (self.is_over_budget and self._stop_reason == "end_turn"):
            self.failure = text or words(record.get("errors")) or f"It ended with {record.get('subtype')}."
            return
        if not self._answers.has_spoken:
            self._answers.say(text)
        self.session_id = words(record.get("session_id")) or self.session_id

    def _settle(self, counts: object, total_usd: object) -> None:
        """Its own figures replace ours. The tokens are the sum of this turn's calls, and the cost is the session's."""
        errand = self._errand
        if isinstance(counts, dict) and (usage := usage_of(counts)).context:
            errand.usage = structs.replace(usage, cost=errand.usage.cost)
        if total_usd and isinstance(total_usd, int | float):
            before_usd = self.session_cost_usd if self.session_cost_usd <= total_usd else 0.0
            errand.usage = structs.replace(errand.usage, cost=Cost(total=total_usd - before_usd))
            self.session_cost_usd = float(total_usd)

    async def _serve(self, request_id: str, request: dict[str, Any], question: trio.CancelScope) -> None:
        with question:
            response = {"subtype": "success", "request_id": request_id, "response": await self._decide(request)}
            await self._send({"type": "control_response", "response": response})
        self._questions.pop(request_id, None)

    async def _decide(self, request: dict[str, Any]) -> dict[str, Any]:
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
        except ToolError as error:
            return {"behavior": "deny", "message": str(error)}
        return {"behavior": "allow", "updatedInput": given}

    async def _send(self, message: dict[str, Any]) -> None:
        await self._program.send(msgspec.json.encode(message) + b"\n")
