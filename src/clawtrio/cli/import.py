"""`clawtrio import`."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Final

import click
from msgspec import to_builtins

from clawtrio.cli.benchmark.display import progress_line
from clawtrio.cli.options import json_option
from clawtrio.cli.output import print_result

BAR_CELLS: Final = 30


@click.command("import")
@click.argument("source", type=click.Path(file_okay=False, path_type=Path))
@click.argument("target", type=click.Path(file_okay=False, path_type=Path))
@json_option
def command(source: Path, target: Path, as_json: bool) -> None:
    """Convert SOURCE, a state directory of OpenClaw 2026.9, into the new directory TARGET.

    Stop OpenClaw first. SOURCE is not changed. For example: clawtrio import ~/.openclaw ~/.clawtrio
    """
    from clawtrio.storage.importing.directory import import_state

    with progress_line() as show:

        def show_bar(doing: str, done: int, count: int) -> None:
            show(f"{doing} {'█' * (BAR_CELLS * done // max(count, 1)):░<{BAR_CELLS}} {done:,} of {count:,}")

        report = import_state(source, target, show_bar)
    lines = [
        f"Imported into {target}. Sessions: {report.sessions:,}; archives: {report.archives:,}; "
        f"cron jobs: {report.cron_jobs:,}.",
        *report.notes,
        f"To use it:\n  export OPENCLAW_STATE_DIR={shlex.quote(str(target.absolute()))}\n  clawtrio doctor",
    ]
    print_result({"stateDir": target.absolute(), **to_builtins(report)}, as_json, "\n".join(lines))
