"""`clawtrio pairing`: who has asked to write to the agent from a chat service, and who may."""

from __future__ import annotations

import time
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any

import click

from clawtrio.cli.options import GroupWithDefault, json_option, with_config
from clawtrio.cli.output import duration, print_json, print_table, say
from clawtrio.cli.reach import ask
from clawtrio.config.resolved import Config

if TYPE_CHECKING:
    from clawtrio.gateway.hub import Gateway


@click.group(cls=GroupWithDefault)
def command() -> None:
    """Let people write to the agent from a chat service. They are guests: the config says who the owner is."""


@command.command("list")
@click.argument("channel", required=False)
@json_option
@with_config
def list_all(config: Config, channel: str | None, as_json: bool) -> None:
    """Show who is waiting, and who has been approved."""
    found = _ask(config, "list", channel=channel)
    if as_json:
        print_json(found)
        return
    rows = [
        (each["channel"], each["accountId"], each["sender"], each.get("name"), each.get("code"), _state(each))
        for each in found["requests"] + found["approved"]
    ]
    if rows:
        print_table(("Channel", "Account", "Sender", "Name", "Code", "State"), rows)
    else:
        say("Nobody is waiting, and nobody has been approved.")


@command.command()
@click.argument("words", nargs=-1, required=True, metavar="[CHANNEL] CODE")
@click.option("--notify", is_flag=True, help="Tell the sender.")
@with_config
def approve(config: Config, words: tuple[str, ...], notify: bool) -> None:
    """Let in the sender who was given a code."""
    if len(words) > 2:
        raise click.UsageError("Give one code, with or without its channel before it.")
    done = _ask(config, "approve", channel=words[0] if words[1:] else None, code=words[-1], notify=notify)
    sender = f"{done['channel']}:{done['sender']}"
    say(f'{sender} may now write, as a guest. If that is you, add "{sender}" to commands.ownerAllowFrom.')


@command.command()
@click.argument("channel")
@click.argument("sender")
@with_config
def revoke(config: Config, channel: str, sender: str) -> None:
    """Take back an approval."""
    _ask(config, "revoke", channel=channel, sender=sender)
    say(f"{sender} is no longer approved.")


def _ask(config: Config, action: str, **params: object) -> Any:
    return ask(config, f"channels.pairing.{action}", params, _offline)


def _offline(gateway: Gateway) -> AbstractAsyncContextManager[object]:
    from clawtrio.gateway.channels import serve_methods

    return serve_methods(gateway)


def _state(listed: dict[str, Any]) -> str:
    return f"expires in {duration(listed['expiresAt'] - time.time() * 1000)}" if "code" in listed else "approved"
