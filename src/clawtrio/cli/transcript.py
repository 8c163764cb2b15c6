"""`clawtrio transcript`: read a transcript without a gateway, and without changing it."""

from __future__ import annotations

from pathlib import Path

import click
import msgspec

from clawtrio.cli.benchmark.display import progress_line
from clawtrio.cli.options import json_option
from clawtrio.cli.output import print_encoded, print_json, print_table, say
from clawtrio.messages import AssistantMessage, ToolResult
from clawtrio.transcript.branch import read_branch
from clawtrio.transcript.history import context_json
from clawtrio.transcript.source import open_source
from clawtrio.transcript.texts import words_of
from clawtrio.transcript.usage import Totals, read_usage

file_argument = click.argument("file", type=click.Path(path_type=Path, readable=False))


@click.group("transcript")
def command() -> None:
    """Read a transcript file. The file is never changed."""


@command.command()
@file_argument
@json_option
def usage(file: Path, as_json: bool) -> None:
    """Add up tokens and cost. FILE may be a directory of transcripts."""
    with progress_line() as show:
        totals = read_usage(file, on_progress=lambda done, count: show(f"{done:,} of {count:,} files"))
    if as_json:
        print_json(totals)
        return
    rows = [_usage_row(model, of_model) for model, of_model in totals.by_model.items()]
    heading = ["Model", ">Calls", ">Input", ">Output", ">Cache read", ">Cache write", ">Cost"]
    print_table(heading, [*rows, _usage_row("Total", totals)])


@command.command()
@file_argument
@json_option
def context(file: Path, as_json: bool) -> None:
    """Print the messages that the next turn would begin with."""
    stored = context_json(file)  # It also refuses a file that is no transcript.
    if as_json:
        print_encoded(stored)
        return
    with open_source(file) as source:
        items = read_branch(source).items
    for item in items:
        message = item.message
        lines = [f"[{message.__struct_config__.tag}]", words_of(message)]
        if isinstance(message, ToolResult):
            lines[0] += f" {message.tool_name}" + (" (failed)" if message.is_error else "")
        if isinstance(message, AssistantMessage):
            lines += [f"-> {call.name} {msgspec.json.encode(call.arguments).decode()}" for call in message.tool_calls]
        say("\n".join(filter(None, lines)) + "\n")
    click.echo(f"Messages in context: {len(items):,}")


def _usage_row(name: str, totals: Totals) -> list[str]:
    counts = (totals.calls, totals.input, totals.output, totals.cache_read, totals.cache_write)
    return [name, *(f"{count:,}" for count in counts), f"${totals.cost:,.4f}"]
