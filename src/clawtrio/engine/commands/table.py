"""Every command, and how a message is recognised as one."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Final

from clawtrio.engine.commands import control, reports, settings
from clawtrio.engine.commands.call import Call, Command
from clawtrio.engine.commands.settings import level


async def _help(call: Call) -> str:
    usable = (command for command in COMMANDS if command.is_open_to(call.message))
    return "\n".join(f"/{command.name} {command.arguments}".rstrip() + f": {command.description}" for command in usable)


_RESET: Final = Command(
    "new", "[model] [message]", "Start over. The old transcript is kept", control.reset, "admin", True, ("reset",)
)
COMMANDS: Final = (
    Command("help", "", "List the commands", _help, "anyone", aliases=("commands",)),
    Command("status", "", "Show the session, its model, context and queue", reports.status, in_own_chat=True),
    Command("stop", "", "Stop the running turn and those that wait", control.stop, "anyone"),
    Command("steer", "<message>", "Tell the running turn something, in any queue mode", control.steer, "anyone"),
    Command("queue", "[mode] [options]", "Choose what messages do during a turn", settings.queue, in_own_chat=True),
    _RESET,
    Command("compact", "[focus]", "Summarise the older messages", control.compact, in_own_chat=True, slow=True),
    Command("branch", "[entry]", "Go back to an earlier point", control.branch, "admin", slow=True),
    Command("fork", "[name]", "Copy this conversation to a new session", control.fork, "admin"),
    Command("approve", "[id] [deny]", "Answer a request to run a command", control.approve),
    Command("model", "[name]", "Show or choose the model", settings.model, aliases=("models",)),
    Command("think", "[level]", "How hard the model thinks", level("thinkingLevel", "Thinking"), aliases=("thinking",)),
    Command("reasoning", "[on|off|stream]", "Show the model's reasoning", level("reasoningLevel", "Reasoning")),
    Command("verbose", "[on|off|full]", "Show tool calls and notices", level("verboseLevel", "Verbose")),
    Command(
        "elevated", "[on|off|full]", "With full, commands need no approval", level("elevatedLevel", "Elevated"), "admin"
    ),
    Command(
        "send", "[on|off]", "Allow or stop replies to this session's chat", level("sendPolicy", "Sending"), "admin"
    ),
    Command("context", "", "Show what fills the model's window", reports.context, slow=True),
    Command("usage", "[off|tokens|full]", "Show tokens and cost", reports.usage),
    Command("btw", "<question>", "Ask something on the side", reports.side_question, aliases=("side",), slow=True),
    Command("whoami", "", "Show your id and rights", reports.whoami, "anyone"),
)
_BY_NAME: Final = {f"/{name}": command for command in COMMANDS for name in (command.name, *command.aliases)}
_FIRST_WORD: Final = re.compile(r"\s*([^\s:]{1,64})(?::|\s|\Z)")


def find_command(text: str, reset_triggers: Sequence[str]) -> tuple[Command, str] | None:
    """The command that a message begins with, and its arguments. An unknown `/word` is ordinary text."""
    found = _FIRST_WORD.match(text)
    if found is None:
        return None
    word = found[1].lower()
    command = _RESET if word in map(str.lower, reset_triggers) else _BY_NAME.get(word)
    return (command, text[found.end() :].strip()) if command else None
