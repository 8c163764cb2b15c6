"""A session's own settings: checking a change to them, and what is in force for a run."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Final

from clawtrio.config.resolved import Agent
from clawtrio.engine.core import Core
from clawtrio.engine.supervision import as_run_in
from clawtrio.envelope import Inbound
from clawtrio.errors import InvalidRequest, ModelError
from clawtrio.providers.api import Model
from clawtrio.queue.settings import QueueRules, queue_rules
from clawtrio.runtimes.api import Job
from clawtrio.storage.rows import SessionRow

LEVELS: Final[Mapping[str, tuple[str, ...]]] = {
    "thinkingLevel": ("off", "minimal", "low", "medium", "high", "xhigh"),
    "verboseLevel": ("off", "on", "full"),
    "reasoningLevel": ("off", "on", "stream"),
    "elevatedLevel": ("off", "on", "ask", "full"),
    "responseUsage": ("off", "tokens", "full"),
    "traceLevel": ("off", "on", "raw"),  # It is only kept for OpenClaw's clients.
    "sendPolicy": ("allow", "deny"),
    "groupActivation": ("mention", "always"),
    "execSecurity": ("deny", "allowlist", "full"),
    "execAsk": ("off", "on-miss", "always"),
}
MAX_NAME_CHARS: Final = 512
_SYNONYMS: Final = {
    "thinkingLevel": {"on": "low", "min": "minimal", "med": "medium", "max": "high"},
    "responseUsage": {"on": "tokens"},
    "sendPolicy": {"on": "allow", "off": "deny"},
}
_BACK_TO_DEFAULT: Final = ("default", "inherit", "reset")
_NAMES: Final = ("label", "displayName", "category", "subject", "authProfileOverride")
_MARKS: Final = {"pinned": "pinnedAt", "archived": "archivedAt", "unread": "markedUnreadAt"}


def row_changes(core: Core, key: str, choices: Mapping[str, Any]) -> dict[str, Any]:
    """The fields to store for the choices of `sessions.patch`. None clears a choice."""
    changes: dict[str, Any] = {}
    for name, value in choices.items():
        if name == "model":
            changes |= _model_fields(core, core.agent(key), value)
        elif name in LEVELS:
            changes[name] = checked_level(name, value)
        elif name in _MARKS and isinstance(value, bool | None):
            changes[_MARKS[name]] = core.clock() if value else None
        elif (name == "fastMode" and value in (True, False, "auto", None)) or (name in _NAMES and _is_name(value)):
            changes[name] = value
        elif name in (*_MARKS, *_NAMES, "fastMode"):
            raise InvalidRequest(f"A session's {name} cannot be set to that.")
        else:
            known = ", ".join(("model", *LEVELS, *_NAMES, *_MARKS))
            raise InvalidRequest(f"A session has no choice {name!r}. It has {known}.")
    if changes.get("elevatedLevel") not in (None, "off") and not core.agent(key).tools.elevated:
        raise InvalidRequest("tools.elevated is switched off in the config.")
    return changes


def checked_level(name: str, value: object) -> str | None:
    word = str(value).strip().lower()
    if value is None or word in _BACK_TO_DEFAULT:
        return None
    word = _SYNONYMS.get(name, {}).get(word, word)
    if word not in LEVELS[name]:
        raise InvalidRequest(f"{word[:40]!r} is not one of the choices: {', '.join(LEVELS[name])}, default.")
    return word


def models_for(core: Core, agent: Agent, row: SessionRow | None, chosen: str | None = None) -> list[Model]:
    if not chosen and row and row.model_override and row.model_override_source != "auto":
        # A model that has left the config must not leave the session unable to answer.
        with suppress(ModelError):
            return core.models.chain(agent, "/".join(filter(None, (row.provider_override, row.model_override))))
    return core.models.chain(agent, chosen)


def thinking_for(agent: Agent, row: SessionRow | None, chosen: str | None = None) -> str:
    level = (chosen or (row and row.thinking_level) or agent.thinking_default or "off").lower()
    return level if level in LEVELS["thinkingLevel"] else "high" if level == "max" else "medium"


def is_verbose(agent: Agent, row: SessionRow | None) -> bool:
    return ((row and row.verbose_level) or agent.verbose_default or "off").lower() != "off"


def rules_for(core: Core, message: Inbound, row: SessionRow | None) -> QueueRules:
    channel = message.route.channel
    return queue_rules(message.queue, row, core.config.messages.queue, channel, core.channel_debounce_ms.get(channel))


async def job_for(core: Core, message: Inbound, row: SessionRow, files_since_s: float = math.inf) -> Job:
    key, agent, options = message.session_key, core.agent(message.session_key), message.options
    models = models_for(core, agent, row, options.model)
    system = await core.prompts.get(agent, key, message.sender.owner, models[0].context_window, files_since_s)
    return Job(
        models=models,
        system=f"{system}\n\n{options.instructions}" if options.instructions else system,
        tools=core.toolbox.offered(agent, as_run_in(row, message), row),
        thinking=thinking_for(agent, row, options.thinking),
        auth_profile=row.auth_profile_override,
    )


def _model_fields(core: Core, agent: Agent, ref: object) -> dict[str, str | None]:
    if ref is None or str(ref).strip().lower() in _BACK_TO_DEFAULT:
        return dict.fromkeys(("providerOverride", "modelOverride", "modelOverrideSource"))
    model = core.models.resolve(str(ref), agent)
    return {"providerOverride": model.provider, "modelOverride": model.id, "modelOverrideSource": "user"}


def _is_name(value: object) -> bool:
    return value is None or (isinstance(value, str) and len(value) <= MAX_NAME_CHARS)
