"""The engine's values in the shapes that clients expect."""

from __future__ import annotations

from typing import Any, Final

from msgspec import structs, to_builtins

from clawtrio.engine.choices import LEVELS
from clawtrio.engine.engine import Engine
from clawtrio.envelope import TOOK_TOO_LONG, Outcome
from clawtrio.events import ApprovalAsked
from clawtrio.gateway.devices import Device, PairingRequest
from clawtrio.gateway.protocol import Json, present
from clawtrio.keys import agent_of, chat_type
from clawtrio.storage.rows import SessionRow

MAX_SHOWN_CHARS: Final = 100_000
_THINKING_LEVELS: Final = [{"id": level, "label": level} for level in LEVELS["thinkingLevel"]]
# A row that OpenClaw wrote also holds reports of tens of kilobytes, which no list should carry.
_SHOWN_FIELDS: Final = frozenset(LEVELS) | {
    *("sessionId", "updatedAt", "sessionStartedAt", "status", "startedAt", "endedAt", "runtimeMs", "abortedLastRun"),
    *("label", "displayName", "category", "subject", "groupChannel", "space", "chatType", "channel"),
    *("lastChannel", "lastTo", "lastAccountId", "lastThreadId"),
    *("pinnedAt", "archivedAt", "markedUnreadAt", "parentSessionKey", "spawnedBy"),
    *("inputTokens", "outputTokens", "totalTokens", "totalTokensFresh", "estimatedCostUsd", "compactionCount"),
    *("fastMode", "queueMode", "modelOverride", "providerOverride"),
}
_WHY: Final = {
    ("dropped", "overflow"): "This message was dropped, because the session's queue was full.",
    ("dropped", "interrupt"): "This message was dropped, because a newer one interrupted it.",
    ("aborted", "user"): "The turn was stopped on request.",
    ("aborted", "interrupt"): "A newer message interrupted this turn.",
    ("aborted", "reset"): "The session was reset.",
    ("aborted", "timeout"): "The turn timed out: it ran for longer than it is allowed.",
    ("aborted", "stalled"): "The turn stalled: it made no progress for too long, so the gateway ended it.",
}


class RowViewer:
    """Lives for one response, in which it finds each model only once."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._models: dict[object, Json] = {}

    def row(self, row: SessionRow) -> Json:
        key = row.key
        view = {name: value for name, value in row.stored.items() if name in _SHOWN_FIELDS and value is not None}
        view |= self.model(key, row)
        view["key"] = key
        view["kind"] = key if key in ("global", "unknown") else "direct" if chat_type(key) == "direct" else "group"
        view["hasActiveRun"] = is_running = self._engine.turns.is_running(key)
        if is_running:
            view["status"] = "running"
        return view

    def details(self, key: str, row: SessionRow | None) -> Json:
        """One session with the levels that are in force, also before it has a row."""
        agent = self._engine.config.agent(agent_of(key, self._engine.config.default_agent))
        levels = present(thinkingLevels=_THINKING_LEVELS, verboseLevel=agent.verbose_default)
        view = self.row(row) if row else {"key": key, **self.model(key, None)}
        return {**levels, **view, "thinkingLevel": self._engine.sessions.thinking(key, row)}

    def defaults(self, key: str) -> Json:
        return {**self.model(key, None), "thinkingLevels": _THINKING_LEVELS}

    def model(self, key: str, row: SessionRow | None) -> Json:
        choice = agent_of(key), row and (row.provider_override, row.model_override, row.model_override_source)
        if choice not in self._models:
            model = self._engine.sessions.model(key, row)
            self._models[choice] = (
                {"modelProvider": model.provider, "model": model.id, "contextTokens": model.context_window}
                if model
                else {}
            )
        return self._models[choice]


def assistant_message(text: str, now_ms: int, **more: Any) -> Json:
    return {"role": "assistant", "content": [{"type": "text", "text": text}], "timestamp": now_ms, **more}


def stored_message_view(entry_id: str, message: Json, max_chars: int, with_images: bool) -> Json:
    def cut(text: object) -> object:
        is_long = isinstance(text, str) and len(text) > max_chars
        return f"{str(text)[:max_chars]}\n[… cut here for display]" if is_long else text

    def block_view(block: object) -> object:
        if not isinstance(block, dict):
            return block
        if block.get("type") == "image":
            return block if with_images else {"type": "image", "mimeType": block.get("mimeType"), "omitted": True}
        return {name: cut(value) for name, value in block.items() if not name.endswith("Signature")}

    view = {**message, "__openclaw": {"id": entry_id}}
    if message.get("role") == "toolResult":
        view.pop("details", None)
    if (content := message.get("content")) is not None:
        view["content"] = list(map(block_view, content)) if isinstance(content, list | tuple) else cut(content)
    return view


def explanation(outcome: Outcome) -> str:
    """Why a message got no answer, in words."""
    return _WHY.get((outcome.status, outcome.reason or "")) or outcome.reason or f"The turn was {outcome.status}."


def is_fault(outcome: Outcome) -> bool:
    """Whether it ended badly without anyone's having asked for that."""
    return outcome.status == "failed" or outcome.reason in TOOK_TOO_LONG


def approval_view(asked: ApprovalAsked, engine: Engine) -> Json:
    request = {
        "command": asked.action,
        "host": "gateway",
        "agentId": agent_of(asked.session_key, engine.config.default_agent),
        "sessionKey": asked.session_key,
        "runId": asked.run_id,
        "allowedDecisions": ["allow-once", "deny"],
    }
    created_at = asked.expires_at - int(engine.config.own.approval_timeout_seconds * 1000)
    return {"id": asked.approval_id, "request": request, "createdAtMs": created_at, "expiresAtMs": asked.expires_at}


def device_view(device: Device) -> Json:
    return {**to_builtins(structs.replace(device, salt=None)), "role": "operator", "roles": ["operator"]}


def pairing_request_view(request: PairingRequest) -> Json:
    return {"requestId": request.request_id, **device_view(request.device), "ts": request.ts}
