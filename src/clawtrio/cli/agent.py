"""`clawtrio agent`: one message and its reply, for scripts."""

from __future__ import annotations

import sys
from typing import Any

import click

from clawtrio.cli.options import agent_option, json_option, message_text, session_key, session_option, with_config
from clawtrio.cli.output import print_json, say
from clawtrio.config.resolved import Config
from clawtrio.errors import ClawtrioError


@click.command("agent")
@click.option("-m", "--message", required=True, help="What to say. `-` reads standard input.")
@session_option
@agent_option
@click.option("--model", metavar="PROVIDER/MODEL", help="For this turn.")
@click.option("--thinking", metavar="LEVEL", help="For this turn.")
@click.option("--timeout", type=click.FloatRange(0, 1e9, min_open=True), metavar="SECONDS", help="For the run.")
@json_option
@with_config
def command(config: Config, message: str, session: str, agent: str | None, as_json: bool, **choices: Any) -> int:
    """Send one message and print the reply. Ctrl-C stops the turn."""
    params = {"sessionKey": session_key(config, session, agent), "message": message_text(message), **choices}
    return run_turn(config, params, as_json)


def run_turn(config: Config, params: dict[str, Any], as_json: bool = False) -> int:
    """The exit code."""
    import trio

    from clawtrio.cli.chatting.one_turn import take_turn

    if not params["message"].strip():
        raise click.UsageError("The message is empty.")
    outcome, was_interrupted = trio.run(take_turn, config, params, sys.stdin.isatty() and sys.stderr.isatty())
    went_well = outcome["status"] in ("answered", "silent")
    if as_json:
        print_json(outcome)
    elif outcome.get("text"):
        say(outcome["text"])
    if was_interrupted:
        raise KeyboardInterrupt
    if not went_well and not as_json:
        ending = "failed" if outcome["status"] == "failed" else f"was {outcome['status']}"
        raise ClawtrioError(f"The turn {ending}: {outcome.get('reason')}")
    return 0 if went_well else 1
