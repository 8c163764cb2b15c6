"""`clawtrio cron`: scheduled jobs. All but `run` work without a running gateway too."""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from clawtrio.cli.options import GroupWithDefault, agent_option, json_option, message_text, with_config
from clawtrio.cli.output import ago, duration, one_line, print_json, print_table, say
from clawtrio.cli.reach import converse, running_gateway
from clawtrio.cli.tasks import background_service
from clawtrio.clock import iso_time, system_clock
from clawtrio.config.resolved import Config
from clawtrio.config.schema import parse_duration
from clawtrio.errors import ClawtrioError, InvalidRequest

if TYPE_CHECKING:
    from clawtrio.gateway.client import Client

Json = dict[str, Any]

job_argument = click.argument("job", metavar="ID_OR_NAME")


@click.group("cron", cls=GroupWithDefault)
def command() -> None:
    """Add, change and run scheduled jobs."""


def job_options(function: Callable[..., Any]) -> Callable[..., Any]:
    options = (
        click.option("--name", help="In place of the start of its text."),
        click.option("--at", metavar="TIME", help="Once: after a while (20m), or at 2027-02-01T16:00."),
        click.option("--every", metavar="DURATION", help="Such as 10m or 1d."),
        click.option("--cron", "expr", metavar="EXPRESSION", help="Such as '0 9 * * 1-5'."),
        click.option("--tz", metavar="ZONE", help="Of --at or --cron, in place of this machine's."),
        click.option("-m", "--message", help="A task for a fresh session. `-` reads standard input."),
        click.option("--system-event", "text", metavar="TEXT", help="A reminder for the main session."),
        click.option("--command", "shell", metavar="SHELL", help="A command to run, in place of a model."),
        click.option("--command-cwd", metavar="FOLDER", help="In place of the workspace."),
        click.option("--session", metavar="TARGET", help="main, isolated or session:<key>."),
        agent_option,
        click.option("--model", metavar="PROVIDER/MODEL", help="In place of the session's."),
        click.option("--thinking", metavar="LEVEL", help="Such as off, low or high."),
        click.option("--timeout-seconds", type=click.FloatRange(0), metavar="N", help="3600, or 600 for a command."),
        click.option("--channel", help="Where the answer goes, in place of the main session's last chat."),
        click.option("--to", metavar="CHAT", help="The id of the chat, on that channel."),
        click.option("--webhook", metavar="URL", help="Post each result there, in place of a chat."),
        click.option("--announce/--no-deliver", default=None, help="Whether the answer goes anywhere."),
        click.option("--missed", type=click.Choice(["run", "skip"]), help="After downtime: run once, or skip."),
        click.option("--delete-after-run/--keep-after-run", default=None, help="For --at."),
    )
    for option in reversed(options):
        function = option(function)
    return function


@command.command("list")
@click.option("--all", "everything", is_flag=True, help="With those that are off.")
@json_option
@with_config
def list_jobs(config: Config, everything: bool, as_json: bool) -> None:
    """List the jobs."""
    jobs = [job for job in converse(config, _jobs, background_service) if everything or job["enabled"]]
    if as_json:
        print_json({"jobs": jobs})
    elif jobs:
        print_table(("ID", "Name", "Schedule", "Session", "Next", "Last", "Status"), map(_row, jobs))
    else:
        say("There are no jobs." if everything else "No job is on. --all lists those that are off.")


@command.command()
@job_options
@json_option
@with_config
def add(config: Config, as_json: bool, **options: Any) -> None:
    """Add a job."""
    spec = _spec(options)
    if "kind" not in spec.get("schedule", {}) or "kind" not in spec.get("payload", {}):
        raise click.UsageError(
            "Give one of --at, --every and --cron, and one of --message, --system-event and --command."
        )
    _show(converse(config, lambda client: client.call("cron.add", spec), background_service), as_json)


@command.command()
@job_argument
@job_options
@json_option
@with_config
def edit(config: Config, job: str, as_json: bool, **options: Any) -> None:
    """Change what is given, and keep the rest."""
    patch = _spec(options)

    async def talk(client: Client) -> Any:
        old = await _find(client, job)
        if "schedule" in patch:  # The gateway replaces a schedule as a whole.
            patch["schedule"] = _changed_schedule(old["schedule"], patch["schedule"])
        return await client.call("cron.update", {"id": old["id"], "patch": patch})

    _show(converse(config, talk, background_service), as_json)


@command.command()
@job_argument
@with_config
def enable(config: Config, job: str) -> None:
    """Switch a job on."""
    _show(_on_job(config, job, "cron.update", patch={"enabled": True}))


@command.command()
@job_argument
@with_config
def disable(config: Config, job: str) -> None:
    """Switch a job off."""
    _show(_on_job(config, job, "cron.update", patch={"enabled": False}))


@command.command()
@job_argument
@with_config
def show(config: Config, job: str) -> None:
    """Print a job as JSON."""
    print_json(_on_job(config, job, "cron.get"))


@command.command("rm")
@job_argument
@with_config
def remove(config: Config, job: str) -> None:
    """Remove a job and its history."""
    _on_job(config, job, "cron.remove")
    say("Removed.")


@command.command()
@job_argument
@with_config
def run(config: Config, job: str) -> None:
    """Start a job now, and print the id of its run. It needs a running gateway."""
    import trio

    async def start() -> Any:
        async with running_gateway(config) as client:
            return await client.call("cron.run", {"id": (await _find(client, job))["id"]})

    if not (run_id := trio.run(start).get("runId")):
        raise ClawtrioError("The job is running already.")
    say(run_id)


@command.command()
@job_argument
@click.option("--limit", type=click.IntRange(1), default=20, show_default=True, help="How many at most.")
@json_option
@with_config
def runs(config: Config, job: str, limit: int, as_json: bool) -> None:
    """List a job's latest runs."""
    entries = _on_job(config, job, "cron.runs", limit=limit)["entries"]
    if as_json:
        print_json({"entries": entries})
    elif entries:
        rows = (
            (ago(each["ts"]), each["status"], duration(each["durationMs"]), one_line(_result(each), 80))
            for each in entries
        )
        print_table(("When", "Status", ">Took", "Result"), rows)
    else:
        say("It has not run yet.")


async def _jobs(client: Client, query: str = "") -> list[Json]:
    jobs: list[Json] = []
    while True:
        page = await client.call("cron.list", {"includeDisabled": True, "offset": len(jobs), "query": query})
        jobs += page["jobs"]
        if not page["hasMore"]:
            return jobs


async def _find(client: Client, written: str) -> Json:
    jobs, wanted = await _jobs(client, written), written.strip().lower()
    found = [job for job in jobs if job["id"].lower() == wanted] or [j for j in jobs if j["name"].lower() == wanted]
    if len(found) != 1:
        raise InvalidRequest(
            f"{len(found) or 'No'} jobs have the id or name {written!r}. `cron list --all` has the ids."
        )
    return found[0]


def _on_job(config: Config, job: str, method: str, **params: Any) -> Any:
    async def talk(client: Client) -> Any:
        return await client.call(method, {"id": (await _find(client, job))["id"], **params})

    return converse(config, talk, background_service)


def _spec(options: Json) -> Json:
    """What the options say of a job, and no more."""
    message, text = options["message"] and message_text(options["message"]), options["text"]
    argv = ["sh", "-lc", options["shell"]] if options["shell"] else None
    kinds = [kind for kind, given in (("agentTurn", message), ("systemEvent", text), ("command", argv)) if given]
    if len(kinds) > 1:
        raise click.UsageError("Give only one of --message, --system-event and --command.")
    if options["webhook"] and (options["channel"] or options["to"] or options["announce"] is not None):
        raise click.UsageError("--webhook goes with none of --channel, --to, --announce and --no-deliver.")
    work = {"kind": kinds[0] if kinds else None, "message": message, "text": text, "argv": argv}
    limits = {"model": options["model"], "thinking": options["thinking"], "timeoutSeconds": options["timeout_seconds"]}
    mode = "webhook" if options["webhook"] else {True: "announce", False: "none"}.get(options["announce"])
    return _given(
        name=options["name"],
        agentId=options["agent"],
        sessionTarget=options["session"],
        missed=options["missed"],
        deleteAfterRun=options["delete_after_run"],
        schedule=_schedule(options["at"], options["every"], options["expr"], options["tz"]),
        payload=_given(**work, cwd=options["command_cwd"], **limits),
        delivery=_given(mode=mode, channel=options["channel"], to=options["webhook"] or options["to"]),
    )


def _schedule(at: str | None, every: str | None, expr: str | None, zone: str | None) -> Json:
    if sum(map(bool, (at, every, expr))) > 1 or (zone and every):
        raise click.UsageError("Give only one of --at, --every and --cron. --tz goes with --at or --cron.")
    if every:
        return {"kind": "every", "everyMs": _milliseconds(every, "--every")}
    if at and "-" not in at and ":" not in at:
        return {"kind": "at", "at": iso_time(system_clock() + _milliseconds(at.lstrip("+ "), "--at"))}
    if at and not zone:
        from tzlocal import get_localzone_name

        zone = get_localzone_name()
    return _given(kind="at" if at else expr and "cron", at=at, expr=expr, tz=zone)


def _changed_schedule(old: Json, given: Json) -> Json:
    if "kind" in given:
        return old | given if old["kind"] == given["kind"] == "cron" else given
    if old["kind"] == "every" or (
        old["kind"] == "at" and re.search(r"(?i)(?:z|:\d\d(?:\.\d+)?[+-][\d:]+)$", old["at"])
    ):
        raise InvalidRequest("This job's times do not depend on a zone. Give --at or --cron with --tz.")
    return old | given


def _milliseconds(written: str, option: str) -> int:
    try:
        # A bare number could be seconds or minutes, so it gets a unit that is none.
        return min(round(parse_duration(written, "?").total_seconds() * 1000), 10**13)
    except ValueError as error:
        raise click.UsageError(f"{option} {error}.") from None


def _given(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value not in (None, {})}


def _show(job: Json, as_json: bool = False) -> None:
    if as_json:
        print_json(job)
    else:
        say(f"{job['id']}  {job['name']}  {_next(job)}")


def _next(job: Json) -> str:
    due = job["state"].get("nextRunAtMs")
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(due / 1000)) if due else "off"


def _result(run: Json) -> str:
    return str(run.get("error") or run.get("deliveryError") or run.get("summary") or "")


def _row(job: Json) -> tuple[str, ...]:
    schedule, state = job["schedule"], job["state"]
    every = schedule.get("everyMs") and f"every {schedule['everyMs'] / 60_000:g} min"
    when = " ".join(filter(None, (every or schedule.get("expr") or schedule.get("at"), schedule.get("tz"))))
    ending = state.get("lastError") or state.get("lastDeliveryError") or state.get("lastRunStatus", "")
    status = "running" if "runningAtMs" in state else ending
    name, last = one_line(job["name"], 30), ago(state.get("lastRunAtMs"))
    return job["id"], name, when, job["sessionTarget"], _next(job), last, one_line(status, 60)
