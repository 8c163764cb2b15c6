"""`clawtrio chat`."""

from __future__ import annotations

import sys

import click

from clawtrio.cli.options import agent_option, message_text, session_key, session_option, with_config
from clawtrio.config.resolved import Config


@click.command("chat")
@session_option
@agent_option
@click.option("--history", type=click.IntRange(0, 1000), default=20, show_default=True, help="Messages to show first.")
@with_config
def command(config: Config, session: str, agent: str | None, history: int) -> int:
    """Chat in the terminal. Typing during a turn steers it, and Esc stops it.

    With no gateway running, the chat runs one until you leave. Piped input is sent as one message.
    """
    key = session_key(config, session, agent)
    if not sys.stdin.isatty():
        from clawtrio.cli.agent import run_turn

        return run_turn(config, {"sessionKey": key, "message": message_text("-")})
    if not sys.stdout.isatty():
        raise click.UsageError("A chat needs a terminal to draw on. For one reply, use `clawtrio agent -m TEXT`.")
    import trio

    from clawtrio.cli.chatting.session import chat

    trio.run(chat, config, key, history)
    return 0
