"""Stored messages and tool calls in words."""

from __future__ import annotations

from typing import Any

from clawtrio.cli.output import one_line


def message_words(message: dict[str, Any]) -> str:
    """Without thinking and tool calls."""
    content = message.get("content") or message.get("summary") or message.get("output") or ""
    if not isinstance(content, list):
        return str(content)
    blocks = (block for block in content if isinstance(block, dict) and block.get("type") in ("text", "image"))
    return "\n".join(str(block.get("text", "[image]")) for block in blocks)


def ending(message: dict[str, Any]) -> str:
    """Why a reply broke off, if it did."""
    if message.get("stopReason") == "aborted":
        return "Stopped."
    return f"Failed: {message['errorMessage']}" if message.get("errorMessage") else ""


def tool_calls(message: dict[str, Any]) -> list[tuple[str, Any]]:
    """Names and arguments."""
    content = message.get("content")
    blocks = [block for block in content if isinstance(block, dict)] if isinstance(content, list) else []
    return [(str(block.get("name")), block.get("arguments")) for block in blocks if block.get("type") == "toolCall"]


def tool_line(name: str, arguments: Any) -> str:
    """A call's first argument is usually the one that matters, and needs no name."""
    pairs = list(arguments.items()) if isinstance(arguments, dict) else []
    shown = [one_line(str(value), 120) for _, value in pairs[:1]]
    shown += [f"{key}={one_line(str(value), 30)}" for key, value in pairs[1:]]
    return one_line(" ".join([name, *shown]), 200)


def exact(command: str) -> str:
    """What is up for approval must be seen whole, so invisible characters are spelled out."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in command)
