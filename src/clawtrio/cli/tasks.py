"""`clawtrio tasks`: the runs of cron jobs, webhooks and subagents."""

from __future__ import annotations

from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING

import click

from clawtrio.cli.options import GroupWithDefault, json_option, with_config
from clawtrio.cli.output import ago, one_line, print_json, print_table, say
from clawtrio.cli.reach import ask
from clawtrio.config.resolved import Config
from clawtrio.errors import InvalidRequest

if TYPE_CHECKING:
    from clawtrio.gateway.hub import Gateway

STATUSES = ("queued", "running", "completed", "failed", "cancelled", "timed_out")


def background_service(gateway: Gateway) -> AbstractAsyncContextManager[None]:
    """The methods for jobs and tasks, in a gateway that lives for one command."""
    from clawtrio.gateway.automation import open_service

    return open_service(gateway, keeps_time=False)


@click.group("tasks", cls=GroupWithDefault)
def command() -> None:
    """List and cancel background tasks."""


@command.command("list")
@click.option("--status", type=click.Choice(STATUSES, case_sensitive=False), multiple=True)
@click.option("--limit", type=click.IntRange(1), default=50)
@json_option
@with_config
def list_tasks(config: Config, status: tuple[str, ...], limit: int, as_json: bool) -> None:
    """List the open tasks, and then the latest that have ended."""
    page = ask(config, "tasks.list", {"status": status, "limit": limit}, background_service)
    if as_json:
        print_json(page)
    elif tasks := page["tasks"]:
        rows = ((t["id"], t["kind"], t["status"], ago(t["createdAt"]), one_line(t["title"], 50)) for t in tasks)
        print_table(("ID", "Kind", "Status", "Created", "Title"), rows)
    else:
        say("There are no tasks.")


@command.command()
@click.argument("task_id", metavar="ID")
@with_config
def show(config: Config, task_id: str) -> None:
    """Print a task as JSON."""
    print_json(ask(config, "tasks.get", {"taskId": task_id.strip()}, background_service)["task"])


@command.command()
@click.argument("task_id", metavar="ID")
@with_config
def cancel(config: Config, task_id: str) -> None:
    """Stop a task that runs or waits."""
    result = ask(config, "tasks.cancel", {"taskId": task_id.strip()}, background_service)
    if not result["cancelled"]:
        raise InvalidRequest(result["reason"])
    say("Cancelled.")
