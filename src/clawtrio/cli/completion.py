"""`clawtrio completion`."""

from __future__ import annotations

import click
from click.shell_completion import BashComplete, FishComplete, ZshComplete


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"], case_sensitive=False))
@click.pass_context
def command(context: click.Context, shell: str) -> None:
    """Print the script that completes commands and options. In ~/.bashrc: eval "$(clawtrio completion bash)"."""
    completer = {"bash": BashComplete, "zsh": ZshComplete, "fish": FishComplete}[shell]
    click.echo(completer(context.find_root().command, {}, "clawtrio", "_CLAWTRIO_COMPLETE").source())
