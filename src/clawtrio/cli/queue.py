"""`clawtrio queue`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Final

import click
from msgspec import to_builtins

from clawtrio.cli.options import GroupWithDefault, json_option, session_key, with_config
from clawtrio.cli.output import ago, one_line, print_fields, print_json, print_result, print_table, say
from clawtrio.cli.reach import ask, converse, gateway_pid, must_ask
from clawtrio.cli.stored import reader
from clawtrio.config.resolved import Config
from clawtrio.envelope import Inbound, Outcome
from clawtrio.errors import InvalidRequest
from clawtrio.storage.local import turns
from clawtrio.storage.local.offline import read_only_journal

if TYPE_CHECKING:
    from clawtrio.gateway.client import Client

PREVIEW_CHARS: Final = 200
MAX_LISTED: Final = 1000

session_option = click.option("-s", "--session", metavar="KEY", help="Only this session's.")


@click.group("queue", cls=GroupWithDefault)
def command() -> None:
    """Show or stop the messages that run and wait, and see how any message ended."""


@command.command("list")
@session_option
@click.option("--ended", type=click.IntRange(0, MAX_LISTED), default=5, show_default=True, help="How many outcomes.")
@json_option
@with_config
def list_turns(config: Config, session: str | None, ended: int, as_json: bool) -> None:
    """List what runs and waits, and the latest outcomes. This is the default."""
    listing = _listing(config, None if session is None else session_key(config, session), ended)
    if as_json:
        print_json(listing)
    else:
        _print_listing(listing)


def _listing(config: Config, key: str | None, ended: int) -> dict[str, Any]:
    if must_ask(config):
        live = ask(config, "turns.list", {"sessionKey": key, "limit": MAX_LISTED})
        return {"running": bool(gateway_pid(config)), **live, "ended": live["ended"][:ended]}
    with read_only_journal(config) as journal:
        outcomes = list(map(_state, turns.latest_outcomes(journal, key, ended)))
        pending = [_state(each) for each in turns.pending(journal) if key in (None, each.session_key)]
    more = len(pending) > MAX_LISTED
    return {"running": False, "pending": pending[:MAX_LISTED], "hasMore": more, "ended": outcomes, "lanes": []}


def _print_listing(listing: dict[str, Any]) -> None:
    if lanes := [lane for lane in listing["lanes"] if lane["running"] or lane["waiting"]]:
        rows = ([lane["name"], f"{lane['running']} of {lane['width']}", lane["waiting"]] for lane in lanes)
        print_table(["Lane", ">Running", ">Waiting"], rows)
        say()
    if not listing["pending"]:
        say("Nothing runs or waits.")
    else:
        print_table(["Run", "Session", "State", ">Accepted", "Message"], map(_pending_cells, listing["pending"]))
        if listing["hasMore"]:
            say(f"Only the first {MAX_LISTED:,} are listed.")
        if not listing["running"] and not listing["lanes"]:
            say("No gateway is running. These run when one starts.")
    if listing["ended"]:
        say()
        outcomes = (turn["outcome"] for turn in listing["ended"])
        print_table(["Run", "Session", "Outcome", ">Ended", "Reply or reason"], map(_ended_cells, outcomes))


def _pending_cells(turn: dict[str, Any]) -> list[object]:
    return [turn["runId"], turn["sessionKey"], _doing(turn), ago(turn["acceptedAt"]), one_line(turn["preview"], 40)]


def _ended_cells(outcome: dict[str, Any]) -> list[object]:
    words = one_line(outcome.get("reason") or outcome.get("text", ""), 40)
    return [outcome["runId"], outcome["sessionKey"], outcome["status"], ago(outcome["endedAt"]), words]


@command.command()
@click.argument("run_id")
@json_option
@with_config
def show(config: Config, run_id: str, as_json: bool) -> None:
    """Show what a message waits behind, or how it ended."""
    turn = _find(config, run_id)
    if as_json:
        print_json(turn)
        return
    outcome = turn.get("outcome", {})
    print_fields(
        run=run_id,
        session=turn["sessionKey"],
        state=outcome.get("status") or _doing(turn),
        reason=outcome.get("reason"),
        behind=turn.get("behind"),
        answered_by=outcome.get("answeredBy") or turn.get("joined"),
        accepted=ago(turn.get("acceptedAt")) or None,
        ended=ago(outcome.get("endedAt")) or None,
        message=turn.get("preview"),
        input_tokens=outcome.get("inputTokens"),
        output_tokens=outcome.get("outputTokens"),
    )
    if reply := outcome.get("text") or turn.get("reply"):
        say(f"\n{reply}")


@command.command()
@click.argument("run_id", required=False)
@session_option
@click.option("--all", "everything", is_flag=True, help="Every message of every session.")
@json_option
@with_config
def abort(config: Config, run_id: str | None, session: str | None, everything: bool, as_json: bool) -> int:
    """Stop one message, a session's or all. Exits with 1 if there was nothing to stop."""
    if sum(map(bool, (run_id, session, everything))) != 1:
        raise click.UsageError("Give one of RUN_ID, --session and --all.")
    if everything:
        keys = reader(config).busy_sessions(config)
    else:
        keys = [_find(config, run_id)["sessionKey"] if run_id else session_key(config, session or "")]

    async def stop(client: Client) -> list[str]:
        results = [await client.call("chat.abort", {"sessionKey": key, "runId": run_id}) for key in keys]
        return [stopped for result in results for stopped in result["runIds"]]

    stopped = converse(config, stop) if keys else []
    words = "\n".join(f"Stopped {each}" for each in stopped) or "There was nothing to stop."
    print_result({"aborted": bool(stopped), "runIds": stopped}, as_json, words)
    return 0 if stopped else 1


def _find(config: Config, run_id: str) -> dict[str, Any]:
    if must_ask(config):
        turn: dict[str, Any] | None = ask(config, "turns.get", {"runId": run_id})["turn"]
    else:
        with read_only_journal(config) as journal:
            turn = _state(found) if (found := turns.find(journal, run_id)) else None
    if turn is None:
        raise InvalidRequest(f"No message has the run id {run_id}, or its outcome has expired.")
    return turn


def _state(stored: Inbound | Outcome) -> dict[str, Any]:
    """In the shape of the gateway's `turns.get`."""
    ids = {"runId": stored.run_id, "sessionKey": stored.session_key}
    if isinstance(stored, Outcome):
        return {**ids, "phase": "ended", "outcome": to_builtins(stored)}
    return {**ids, "phase": "queued", "acceptedAt": stored.accepted_at, "preview": stored.text[:PREVIEW_CHARS]}


def _doing(turn: dict[str, Any]) -> str:
    detail = turn.get("position") or turn.get("activity") or ("joined" in turn and "joined")
    return f"{turn['phase']} ({detail})" if detail else str(turn["phase"])
