"""`clawtrio storage copy`."""

from __future__ import annotations

import click
from msgspec import structs

from clawtrio.cli.benchmark.display import progress_line
from clawtrio.cli.options import json_option, with_config
from clawtrio.cli.output import print_result
from clawtrio.config.resolved import Config
from clawtrio.config.settings import Database
from clawtrio.errors import ConfigError


@click.group("storage")
def command() -> None:
    """Move between a state directory and PostgreSQL."""


@command.command()
@click.argument("direction", type=click.Choice(["in", "out"], case_sensitive=False))
@json_option
@with_config
def copy(config: Config, direction: str, as_json: bool) -> None:
    """Copy sessions `in` to the database, or `out` of it.

    The database is that of CLAWTRIO_DATABASE_URL or the config. The source is not changed, and the target must have no
    sessions. Pending messages, jobs and paired devices go along.
    """
    if not config.own.database.url:
        raise ConfigError("No database is named. Set CLAWTRIO_DATABASE_URL to postgresql://user:password@host/name.")
    from clawtrio.storage.postgres.copying import copy_in, copy_out

    local = structs.replace(config, own=structs.replace(config.own, database=Database()))
    with progress_line() as show:
        counts = (copy_in if direction == "in" else copy_out)(
            config, local, lambda done, total: show(f"Copying: {done / 1e6:,.0f} of {total / 1e6:,.0f} MB")
        )
    where = f"from {config.state_dir} into the database" if direction == "in" else f"into {config.state_dir}"
    lines = [f"{count:>15,}  {what}" for what, count in counts.items()]
    print_result(dict(counts), as_json, "\n".join([f"Copied {where}:", *lines]))
