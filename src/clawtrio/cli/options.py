"""The options that commands share."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from clawtrio.config.resolved import Config

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
state_dir_option = click.option(
    "--state-dir", type=click.Path(file_okay=False, path_type=Path), help="In place of ~/.openclaw."
)


def with_config(function: Callable[..., Any]) -> Callable[..., Any]:
    """Add `--state-dir`, and pass the loaded `Config` as the first argument."""

    @state_dir_option
    @functools.wraps(function)
    def load_and_call(state_dir: Path | None, **options: Any) -> Any:
        from clawtrio.config.load import load_config

        return function(load_config(state_dir), **options)

    return load_and_call


class GroupWithDefault(click.Group):
    """`clawtrio queue --json` is `clawtrio queue list --json`, and `clawtrio queue ID` is `clawtrio queue show ID`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        default = "list" if not args or args[0].startswith("-") else "show"
        is_named = bool(args) and args[0] in (*self.commands, *ctx.help_option_names)
        is_implied = default in self.commands and not is_named and not ctx.resilient_parsing
        return super().parse_args(ctx, [default, *args] if is_implied else args)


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

    key = keys.canonical_key(written, config.agent(agent or config.default_agent).id)
    config.agent(keys.agent_of(key, config.default_agent))
    return key
