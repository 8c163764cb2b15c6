"""`clawtrio usage`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from datetime import date, timedelta
from typing import Final

import click
from msgspec import to_builtins

from clawtrio.cli.benchmark.display import progress_line
from clawtrio.cli.options import json_option, with_config
from clawtrio.cli.output import print_json, print_table, say
from clawtrio.cli.stored import latest_rows, reader
from clawtrio.config.resolved import Config
from clawtrio.storage.owners import Owners
from clawtrio.transcript.usage import UNKNOWN, Totals

BAR_CELLS: Final = 16
_EIGHTHS: Final = " ▏▎▍▌▋▊▉"


@click.command("usage")
@click.option("--by", type=click.Choice(["day", "model", "session"]), multiple=True, help="Default: day and model.")
@click.option("--days", type=click.IntRange(1, 100_000), help="Only so many, today included.")
@click.option("--limit", type=click.IntRange(0), default=20, show_default=True, help="Rows of a table. 0 shows all.")
@json_option
@with_config
def command(config: Config, by: tuple[str, ...], days: int | None, limit: int, as_json: bool) -> None:
    """Add up tokens and cost over all transcripts and archives. A repeated run reads only what is new."""
    with progress_line() as show:
        files = reader(config).usage_by_file(config, lambda done, of: show(f"Reading: {done:,} of {of:,} transcripts"))
    first_day = str(date.today() - timedelta(days - 1)) if days else None
    rows = latest_rows(config, None).rows if "session" in by else []
    owners = Owners((row.key, row.stored) for row in reversed(rows))
    total, groups = Totals(), {name: defaultdict[str, Totals](Totals) for name in ("day", "model", "session")}
    for path, cells in files.items():
        session = owners.of(path) or path.rpartition("/")[2]
        for day, model, totals in cells:
            if first_day is None or first_day <= day != UNKNOWN:
                total.add(totals)
                groups["day"][day].add(totals)
                groups["model"][model].add(totals)
                groups["session"][session].add(totals)
    tables = {name: _in_order(name, groups[name]) for name in by or ("day", "model")}
    if as_json:
        print_json({**to_builtins(total), **{f"by{name.title()}": rows for name, rows in tables.items()}})
    elif not total.calls:
        say("No model has been called." if days is None else "No model was called in that time.")
    else:
        for name, table in tables.items():
            _print_rows(name, table, limit or len(table), by_cost=bool(total.cost))
        say(f"In all: {total.calls:,} calls, {_tokens(total):,} tokens, ${total.cost:,.2f}")


def _in_order(name: str, rows: Mapping[str, Totals]) -> dict[str, Totals]:
    if name == "day":
        return dict(sorted(rows.items()))
    return dict(sorted(rows.items(), key=lambda row: (-row[1].cost, -_tokens(row[1]), row[0])))


def _print_rows(name: str, rows: Mapping[str, Totals], limit: int, by_cost: bool) -> None:
    def size(totals: Totals) -> float:
        return totals.cost if by_cost else _tokens(totals)

    def cells(label: str, totals: Totals) -> list[object]:
        counts = (totals.calls, totals.input, totals.output, totals.cache_read, totals.cache_write)
        whole, part = divmod(round(8 * BAR_CELLS * max(size(totals), 0) / largest), 8)
        return [label, *counts, f"${totals.cost:,.2f}", "█" * whole + _EIGHTHS[part].strip()]

    shown = list(rows.items())[-limit:] if name == "day" else list(rows.items())[:limit]
    largest = max(max(size(totals) for _, totals in shown), 1e-9)
    heading = [name.title(), ">Calls", ">Input", ">Output", ">Cache read", ">Cache write", ">Cost", ""]
    print_table(heading, (cells(*row) for row in shown))
    say(f"{len(shown):,} of {len(rows):,}. --limit 0 shows all.\n" if len(shown) < len(rows) else "")


def _tokens(totals: Totals) -> int:
    return totals.input + totals.output + totals.cache_read + totals.cache_write
