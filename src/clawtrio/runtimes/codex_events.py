"""What Codex tells and asks during a turn."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Final

import msgspec
import trio

from clawtrio.config.models import CodexServer
from clawtrio.errors import ClawtrioError, LimitReached, ToolError
from clawtrio.messages import Text, ToolCall, ToolResult, Usage
from clawtrio.runtimes.cli_output import usage_of, words
from clawtrio.runtimes.errand import Errand
from clawtrio.tools.approval import clear_action, clear_command
from clawtrio.tools.jsonrpc import METHOD_NOT_FOUND, RpcError

_UNGUARDED: Final = {None, "yolo", "never", "danger-full-access"}
_ARGUMENTS: Final = {
    "commandExecution": ("command", "cwd"),
    "fileChange": ("changes",),
    "mcpToolCall": ("server", "tool", "arguments"),
    "webSearch": ("query",),
}
"""The kinds of item that are stored as tool calls, each with the fields that say what it does."""


class Events:
    def __init__(self, errand: Errand, server: CodexServer) -> None:
        self._is_read_only = server.sandbox == "read-only"
        self.is_guarded = bool({server.mode, server.approval_policy, server.sandbox} - _UNGUARDED)
        """Whether Codex's own settings restrict it, so that the owner is asked whatever the exec policy allows."""
        self.thread_id: str | None = None
        self.turn_id: str | None = None
        self.tools = [tool for tool in errand.job.tools if {"fs", "runtime"}.isdisjoint(tool.groups)]
        """The gateway's tools that Codex has no counterpart of."""
        self.last_call = Usage()
        self.heard_s = trio.current_time()
        self.open_items: dict[str, dict[str, Any]] = {}
        self.requests: set[trio.CancelScope] = set()
        self.has_answered = False
        """Whether the last thing that it did was to finish an answer."""
        self.failure: ClawtrioError | None = None
        self.is_refused = False
        """Whether the model's API refused the thread itself, as it would again."""
        self.ended = trio.Event()
        self.completed = trio.Event()
        """Set when Codex itself says that the turn is over."""
        self._errand, self._answers = errand, errand.answers
        self._one_tool = trio.Lock()
        self._counted: dict[str, object] = {}

    def end(self, failure: ClawtrioError | None) -> None:
        if not self.ended.is_set():
            self.failure = failure
            self.ended.set()

    def stop_serving(self) -> None:
        self.end(None)
        for request in self.requests:
            request.cancel()

    def take(self, method: str, params: Any) -> None:
        if not isinstance(params, dict) or self.thread_id is None:
            return
        is_ours = params.get("threadId", self.thread_id) == self.thread_id  # Its subagents have threads of their own.
        if is_ours and method == "turn/completed":
            self._conclude(params.get("turn"))
        if self.ended.is_set():
            return
        if method.startswith("item/") and params.get("delta") != "":
            self.heard_s = trio.current_time()
            self._answers.progress()
        if method == "thread/tokenUsage/updated":
            self._count(params, is_ours)
        elif is_ours:
            self._take_own(method, params)

    def _conclude(self, turn: Any) -> None:
        self.completed.set()
        fields = turn if isinstance(turn, dict) else {}
        if (status := fields.get("status", "completed")) == "completed":
            self.end(None)
            return
        error = fields.get("error")
        cause = error.get("codexErrorInfo") if isinstance(error, dict) else None
        self.is_refused = cause == "badRequest" or "invalid_request_error" in words(error)
        self.end(self._errand.fail(words(error) or f"Its turn ended as {status}."))

    def _take_own(self, method: str, params: dict[str, Any]) -> None:
        match method, params:
            case "turn/started", {"turn": {"id": str(turn_id)}}:
                self.turn_id = turn_id
            case "item/agentMessage/delta", {"delta": str(text)}:
                self._answers.stream(text)
            case "item/reasoning/summaryTextDelta" | "item/reasoning/textDelta", {"delta": str(text)}:
                self._answers.think(text)
            case "item/started", {"item": {"id": str(item_id), "type": str(kind)} as item}:
                self.open_items[item_id], self.has_answered = dict(item), False
                if kind in _ARGUMENTS:
                    self._answers.call(item_id, kind, {name: item.get(name) for name in _ARGUMENTS[kind]})
            case "item/completed", {"item": dict(item)}:
                self._complete(item)
            case "error", {"willRetry": True}:
                self._answers.take_back()
                self.open_items = {key: item for key, item in self.open_items.items() if item["type"] in _ARGUMENTS}

    def _complete(self, item: dict[str, Any]) -> None:
        self.open_items.pop(str(item.get("id")), None)
        if item.get("type") == "agentMessage":
            self._answers.say(words(item.get("text")))
            self.has_answered = item.get("phase") in (None, "final_answer")
        else:
            outcome = words(item.get("aggregatedOutput") or item.get("result") or item.get("error"))
            status = str(item.get("status", "completed"))
            self._answers.result(str(item.get("id")), outcome or status, is_error=status != "completed")

    def _count(self, params: dict[str, Any], is_ours: bool) -> None:
        """A model call is reported once its tools have run, so unless it answered, another is about to be made."""
        thread, counts = str(params.get("threadId")), params.get("tokenUsage")
        is_repeated, self._counted[thread] = counts == self._counted.get(thread), counts
        # On resuming it repeats the figures of the turn before.
        is_stale = not self.turn_id or (is_ours and params.get("turnId", self.turn_id) != self.turn_id)
        if is_repeated or is_stale or not isinstance(counts, dict) or not isinstance(counts.get("last"), dict):
            return
        call = usage_of(counts["last"])
        self._errand.count_call(call, self._errand.model.price)
        if is_ours:
            self.last_call = call
        if not self.has_answered:
            try:
                self._errand.check_limits()
            except LimitReached as limit:
                self.end(limit)

    async def answer(self, method: str, params: Any) -> Any:
        with trio.CancelScope() as request:
            self.requests.add(request)
            try:
                if isinstance(params, dict) and not self.ended.is_set():
                    return await self._serve(method, params)
            finally:
                self.requests.discard(request)
                self.heard_s = trio.current_time()
        raise RpcError("The turn is over.")

    async def _serve(self, method: str, params: dict[str, Any]) -> dict[str, Any]:
        if method == "item/tool/call":
            return await self._call_tool(params)
        try:
            if method == "item/commandExecution/requestApproval":
                await self._clear_command(params)
            elif method == "item/fileChange/requestApproval":
                await self._clear_change(params)
            elif method == "item/permissions/requestApproval":
                await self._clear("More permissions for this turn", params.get("permissions"))
                return {"permissions": params.get("permissions"), "scope": "turn"}
            else:
                raise RpcError(f"{method} is not served.", METHOD_NOT_FOUND)
        except ToolError:
            return {"permissions": {}} if "permissions" in method else {"decision": "decline"}
        return {"decision": "accept"}

    async def _clear(self, what: str, details: object) -> None:
        errand, action = self._errand, f"{what}: {msgspec.json.encode(details).decode()}"
        await clear_action(errand.config, errand.context, action, ask=self.is_guarded)

    async def _clear_command(self, params: dict[str, Any]) -> None:
        errand, command = self._errand, params.get("command")
        extras = {
            name: params[name] for name in ("networkApprovalContext", "additionalPermissions") if params.get(name)
        }
        is_plain = not extras and params.get("kind", "command") == "command"
        if isinstance(command, str) and is_plain and not self.is_guarded:
            folder = Path(str(params.get("cwd") or errand.agent.workspace))
            await clear_command(errand.config, errand.context, command, folder, {})
        else:
            await self._clear("Allow", {"command": command, "reason": params.get("reason"), **extras})

    async def _clear_change(self, params: dict[str, Any]) -> None:
        changes = self.open_items.get(str(params.get("itemId")), {}).get("changes") or ()
        paths = [str(path) for each in changes for path in (each["path"], each["kind"].get("move_path")) if path]
        is_routine = paths and not self._is_read_only
        if root := params.get("grantRoot"):
            await self._clear("Write anywhere under", root)
        elif not is_routine or not await trio.to_thread.run_sync(_are_plain_files, self._errand.agent.workspace, paths):
            await self._clear("Change files", paths or params.get("reason"))

    async def _call_tool(self, params: dict[str, Any]) -> dict[str, Any]:
        conversation, arguments = self._errand.conversation, params.get("arguments")
        name, call_id = str(params.get("tool")), str(params.get("callId"))
        call = ToolCall(call_id, name, arguments if isinstance(arguments, dict) else {})
        async with self._one_tool:
            self._answers.add("toolUse", call)
            await self._errand.save()
            await conversation.call_tool(call)
            result = conversation.branch.items[-1].message
            assert isinstance(result, ToolResult)
            await self._errand.save()
        items = [
            {"type": "inputText", "text": block.text}
            if isinstance(block, Text)
            else {"type": "inputImage", "imageUrl": f"data:{block.mime_type};base64,{block.data}"}
            for block in result.content
        ]
        return {"contentItems": items, "success": not result.is_error}


def _are_plain_files(workspace: Path, paths: list[str]) -> bool:
    """Inside it, and not hidden, since hidden files hold settings that make programs run."""
    root = workspace.resolve()
    relative = (Path(os.path.relpath((root / path).resolve(), root)) for path in paths)
    return not any(part.startswith(".") for path in relative for part in path.parts)
