"""Turns the request of a service that has a shape of its own into a hook, by `hooks.mappings`. No I/O."""

from __future__ import annotations

import re
from typing import Any, Final

import msgspec

from clawtrio.automation.hooks import AgentHook, WakeHook
from clawtrio.config.automation import HookMapping, HookMatch, Hooks

_PLACEHOLDER: Final = re.compile(r"\{\{([^{}]+)\}\}")
_PRESETS: Final = {
    "gmail": HookMapping(
        match=HookMatch(path="gmail"),
        name="Gmail",
        session_key="hook:gmail:{{messages[0].id}}",
        message_template="A mail has come.\nFrom: {{messages[0].from}}\nSubject: {{messages[0].subject}}\n\n"
        "{{messages[0].snippet}}\n{{messages[0].body}}",
    )
}


class Request(msgspec.Struct, frozen=True):
    """All that a template can name."""

    path: str
    now: str
    headers: dict[str, str]
    query: dict[str, str]
    payload: Any


def mappings_of(settings: Hooks) -> list[HookMapping]:
    return [*settings.mappings, *(_PRESETS[name] for name in settings.presets if name in _PRESETS)]


def matches(mapping: HookMapping, request: Request) -> bool:
    path, source = mapping.match.path.strip("/ "), mapping.match.source
    return path in ("", request.path) and source in ("", _value("payload.source", request))


def lets_request_choose_session(mapping: HookMapping) -> bool:
    return mapping.action == "agent" and bool(_PLACEHOLDER.search(mapping.session_key))


def hook_for(mapping: HookMapping, request: Request) -> WakeHook | AgentHook:
    def filled(template: str) -> str:
        """In one pass, so that a placeholder in the request's own text stays text."""
        return _PLACEHOLDER.sub(lambda found: _text(_value(found[1].strip(), request)), template).strip()

    if mapping.action == "wake":
        return WakeHook(text=filled(mapping.text_template), mode=mapping.wake_mode)
    return AgentHook(
        message=filled(mapping.message_template),
        name=filled(mapping.name),
        agent_id=mapping.agent_id,
        session_key=filled(mapping.session_key),
        deliver=mapping.deliver,
        channel=mapping.channel,
        to=filled(mapping.to),
        model=filled(mapping.model) or None,
        thinking=filled(mapping.thinking) or None,
        timeout_seconds=mapping.timeout_seconds,
    )


def _value(name: str, request: Request) -> Any:
    root, dot, rest = name.partition(".")
    if name in ("path", "now"):
        return getattr(request, name)
    if dot and root == "headers":
        return request.headers.get(rest.lower())
    if dot and root == "query":
        return request.query.get(rest)
    node = request.payload
    for step in re.findall(r"[^.\[\]]+", rest if dot and root == "payload" else name):
        if isinstance(node, list) and step.isdecimal():
            node = node[int(step)] if int(step) < len(node) else None
        elif isinstance(node, list):
            node = len(node) if step == "length" else None
        else:
            node = node.get(step) if isinstance(node, dict) else None
    return node


def _text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else msgspec.json.encode(value).decode()
