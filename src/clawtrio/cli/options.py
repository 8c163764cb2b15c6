"""The options that commands share."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from clawtrio.errors import InvalidRequest

if TYPE_CHECKING:
    from clawtrio.config.resolved import Config

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
state_dir_option = click.option(
    "--state-dir", type=click.Path(file_okay=False, path_type=Path), help="In place of ~/.openclaw."
)


def command_config(state_dir: Path | None) -> Config:
    from clawtrio.cli.warnings import show_warnings
    from clawtrio.config.load import load_config

    show_warnings(config := load_config(state_dir))
    return config


def with_config(function: Callable[..., Any]) -> Callable[..., Any]:
    """Add `--state-dir`, and pass the loaded `Config` as the first argument."""

    @state_dir_option
    @functools.wraps(function)
    def load_and_call(state_dir: Path | None, **options: Any) -> Any:
        return function(command_config(state_dir), **options)

    return load_and_call


class GroupWithDefault(click.Group):
    """`clawtrio queue --json` is `clawtrio queue list --json`, and `clawtrio queue ID` is `clawtrio queue show ID`."""

    def with_default(self, args: list[str]) -> list[str]:
        default = "list" if not args or args[0].startswith("-") else "show"
        is_named = bool(args) and args[0] in (*self.commands, "-h", "--help")
        return [default, *args] if default in self.commands and not is_named else args

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        whole = args if ctx.resilient_parsing else self.with_default(args)
        ctx.meta["implied_by"] = args[0] if whole == ["show", *args] else None
        return super().parse_args(ctx, whole)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except InvalidRequest as error:
            if word := ctx.meta["implied_by"]:  # What was taken for an id may be a misspelt command.
                raise InvalidRequest(f"{error}{suggestion(word, self.commands)}") from None
            raise


def suggestion(word: str, choices: Iterable[str]) -> str:
    from difflib import get_close_matches

    return "".join(f" Did you mean {near!r}?" for near in get_close_matches(word.lower(), list(choices), 1))


def message_text(given: str) -> str:
    """`-` stands for standard input."""
    if given != "-":
        return given
    return sys.stdin.buffer.read().decode("utf-8-sig", "replace").replace("\r\n", "\n")


session_option = click.option("-s", "--session", default="main", metavar="KEY", help="In place of the main session.")
agent_option = click.option("--agent", metavar="ID", help="In place of the default agent.")


def session_key(config: Config, written: str, agent: str | None = None) -> str:
    """The full key. Raises `InvalidRequest` for an agent that is not configured."""
    from clawtrio import keys

    if not written.strip():  # A script's unset variable must not stand for the main session.
        raise InvalidRequest("The session key is empty.")
    key = keys.canonical_key(written, config.agent(agent or config.default_agent).id)
    config.agent(keys.agent_of(key, config.default_agent))
    return key
