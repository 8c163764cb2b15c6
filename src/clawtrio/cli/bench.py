"""`clawtrio bench`: how fast token totals are read, beside the JSON parsers that are installed."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import msgspec

from clawtrio.cli.benchmark.contestants import installed_contestants
from clawtrio.cli.benchmark.display import progress_line
from clawtrio.cli.benchmark.generate import write_transcript
from clawtrio.cli.benchmark.race import race, race_table
from clawtrio.errors import InvalidRequest
from clawtrio.transcript.source import explain_os_errors, open_source
from clawtrio.transcript.usage import find_transcripts

DEFAULT_MEGABYTES = 100


@click.command("bench")
@click.argument("files", nargs=-1, type=click.Path(path_type=Path, readable=False))
@click.option(
    "--megabytes",
    type=click.IntRange(1, 100_000),
    help=f"The size of the transcript to generate when no FILES are given.  [default: {DEFAULT_MEGABYTES}]",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(files: tuple[Path, ...], megabytes: int | None, as_json: bool) -> None:
    """Time token totals on one core, beside the parsers that are installed.

    FILES are transcripts or directories of them, and are only read. Without any, a transcript is generated.
    """
    if files and megabytes:
        raise InvalidRequest("--megabytes is the size of a generated transcript, so it cannot go with FILES.")
    with ExitStack() as stack:
        show = stack.enter_context(progress_line())
        if files:
            paths = _transcripts_in(files)
        else:
            show("Generating a transcript")
            paths = [Path(stack.enter_context(TemporaryDirectory(prefix="clawtrio-bench-")), "generated.jsonl")]
            try:
                write_transcript(paths[0], megabytes or DEFAULT_MEGABYTES)
            except OSError as error:
                raise InvalidRequest(f"Cannot write {paths[0]}: {error.strerror}.") from error
        contestants, missing = installed_contestants()
        results = race(paths, contestants, show)
    if as_json:
        click.echo(msgspec.json.encode(results))
        return
    click.echo(race_table(results))
    if missing:
        click.echo(f"\nNot installed: {', '.join(missing)}.")


def _transcripts_in(arguments: tuple[Path, ...]) -> list[Path]:
    paths: list[Path] = []
    size = 0
    for argument in arguments:
        with explain_os_errors(argument):
            paths += map(Path, find_transcripts(argument)) if argument.is_dir() else [argument]
    for path in paths:
        with open_source(path) as source:
            size += source.size
    if not size:
        raise InvalidRequest(f"There is nothing to read in {', '.join(map(str, arguments))}.")
    return paths
