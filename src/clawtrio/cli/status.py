"""`clawtrio status`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Final

import click

from clawtrio import __version__
from clawtrio.cli.options import json_option, with_config
from clawtrio.cli.output import duration, print_fields, print_json, print_table, say
from clawtrio.cli.reach import converse, gateway_pid
from clawtrio.cli.stored import default_model, latest_rows, print_sessions, row_views
from clawtrio.config.resolved import Config
from clawtrio.errors import ClawtrioError
from clawtrio.storage.local.offline import read_only_journal
from clawtrio.storage.local.paths import store_places

if TYPE_CHECKING:
    from clawtrio.gateway.client import Client

RECENT_SESSIONS: Final = 5
NOT_RUNNING: Final = 3  # As `systemctl status`.


@click.command("status")
@click.option("--check", is_flag=True, help="Exit with 3 unless the gateway answers.")
@json_option
@with_config
def command(config: Config, check: bool, as_json: bool) -> int:
    """Show the gateway, the model and the latest sessions."""
    page, model = latest_rows(config, RECENT_SESSIONS), default_model(config, config.default_agent)
    gateway, recent = _gateway(config), row_views(config, page.rows)
    model_ref = gateway.pop("model", model and model.ref)  # It may have other variables, or an older config.
    pending, channels = gateway.pop("pendingTurns", None), gateway.pop("channels", {})
    if pending is None and not config.own.database.url:
        with read_only_journal(config) as journal:
            [pending] = journal.execute("SELECT count(*) FROM inbox").fetchone()
    stores = [] if config.own.database.url else [str(place.path) for place in store_places(config)]
    if as_json:
        print_json(
            {
                "version": __version__,
                "stateDir": config.state_dir,
                "gateway": gateway,
                "model": model_ref,
                "agents": config.agent_ids,
                "channels": channels,
                "pendingTurns": pending,
                "sessions": {"paths": stores, "count": page.total, "recent": recent},
            }
        )
    else:
        print_fields(
            gateway=_in_words(gateway),
            state=config.state_dir,
            model=model_ref or "none: " + ("restart the gateway" if model else "run `clawtrio setup`"),
            agents=", ".join(config.agent_ids),
            pending_messages=pending,
            sessions=page.total,
            store=", ".join(stores) or "PostgreSQL",
        )
        if channels:
            say()
            rows = (_channel_row(name, account) for name, accounts in channels.items() for account in accounts)
            print_table(("Channel", "Account", "State", ">Pairing", ">Undelivered", "Problem"), rows)
        if recent:
            say()
            print_sessions(recent)
    return NOT_RUNNING if check and not gateway["reachable"] else 0


def _gateway(config: Config) -> dict[str, Any]:
    if not (pid := gateway_pid(config)):
        return {"running": False, "reachable": False}
    from clawtrio.gateway.port import noted_port

    about: dict[str, Any] = {"running": True, "pid": pid}

    async def look(client: Client) -> dict[str, Any]:
        live = await client.call("status")
        channels = (await client.call("channels.status"))["channelAccounts"] if config.chat_services else {}
        chosen = live["sessions"]["defaults"]
        model = f"{chosen['modelProvider']}/{chosen['model']}" if chosen else None
        counts = {name: live[name] for name in ("uptimeMs", "lanes", "pendingTurns")}
        return {"channels": channels, "model": model, **counts}

    try:
        return {**about, "reachable": True, **converse(config, look), "port": noted_port(config, pid)}
    except ClawtrioError as error:
        return {**about, "reachable": False, "error": str(error), "port": noted_port(config, pid)}


def _channel_row(name: str, account: dict[str, Any]) -> tuple[object, ...]:
    state = "connected" if account["connected"] else "connecting" if account["running"] else "not started"
    counts = account["pairingRequests"], account["undelivered"]
    return name, account["accountId"], state, *counts, account.get("lastError")


def _in_words(gateway: dict[str, Any]) -> str:
    if not gateway["running"]:
        return "not running: start it with `clawtrio gateway run`"
    if not gateway["reachable"]:
        return f"pid {gateway['pid']}. {gateway['error']}"
    return f"up for {duration(gateway['uptimeMs'])}, on port {gateway['port']}, pid {gateway['pid']}"
