"""`clawtrio devices`."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, Final

import click
import msgspec

from clawtrio.cli.options import GroupWithDefault, json_option, with_config
from clawtrio.cli.output import ago, print_json, print_result, print_table, say
from clawtrio.cli.reach import ask, must_ask
from clawtrio.config.resolved import Config
from clawtrio.errors import InvalidRequest
from clawtrio.jsontext import decode_json
from clawtrio.storage.local.offline import read_only_journal

SHOWN_ID_CHARS: Final = 12
_PUBLIC_FIELDS: Final = ("deviceId", "publicKey", "scopes", "displayName", "platform", "clientId", "remoteIp")


@click.group("devices", cls=GroupWithDefault)
def command() -> None:
    """Pair and remove the other machines that may use the gateway. The start of an id is enough."""


@command.command("list")
@json_option
@with_config
def list_devices(config: Config, as_json: bool) -> None:
    """List paired devices and requests. This is the default."""
    listing = _listing(config)
    if as_json:
        print_json(listing)
        return
    if pending := listing["pending"]:
        rows = (_cells(each, "requestId", "ts") for each in pending)
        print_table(["Request", "Name", "Address", "Scopes", ">Asked"], rows)
        say("Let one in with `clawtrio devices approve REQUEST`.\n")
    if paired := listing["paired"]:
        rows = (_cells(each, "deviceId", "approvedAtMs") for each in paired)
        print_table(["Device", "Name", "Address", "Scopes", ">Paired"], rows)
    else:
        say("No device is paired.")


@command.command()
@click.argument("request")
@json_option
@with_config
def approve(config: Config, request: str, as_json: bool) -> None:
    """Let a device in, with the scopes that it asked for."""
    done = ask(config, "device.pair.approve", _named(config, "pending", "requestId", request))
    print_result(done, as_json, f"Paired {done['deviceId'][:SHOWN_ID_CHARS]}.")


@command.command()
@click.argument("request")
@json_option
@with_config
def reject(config: Config, request: str, as_json: bool) -> None:
    """Turn a request down."""
    done = ask(config, "device.pair.reject", _named(config, "pending", "requestId", request))
    print_result(done, as_json, f"Rejected {done['deviceId'][:SHOWN_ID_CHARS]}.")


@command.command()
@click.argument("device")
@json_option
@with_config
def remove(config: Config, device: str, as_json: bool) -> None:
    """Revoke a device's token, and close its connections."""
    done = ask(config, "device.pair.remove", _named(config, "paired", "deviceId", device))
    print_result(done, as_json, f"Removed {done['deviceId'][:SHOWN_ID_CHARS]}.")


def _listing(config: Config) -> dict[str, list[dict[str, Any]]]:
    if must_ask(config):
        return dict(ask(config, "device.pair.list"))
    devices = _paired_by_openclaw(config)
    with read_only_journal(config) as journal:  # Our own records outrank those.
        for device_id, body in journal.execute("SELECT id, body FROM records WHERE kind = 'device'"):
            devices[device_id] = decode_json(body)
    paired = [each for each in devices.values() if each.get("approvedAtMs")]
    names = (*_PUBLIC_FIELDS, "approvedAtMs")
    return {"pending": [], "paired": [{name: each[name] for name in names if name in each} for each in paired]}


def _paired_by_openclaw(config: Config) -> dict[str, dict[str, Any]]:
    with suppress(FileNotFoundError, msgspec.DecodeError, AttributeError, KeyError):
        stored = decode_json((config.state_dir / "devices/paired.json").read_text("utf-8-sig", "replace"))
        grants = ((each, each.get("tokens", {}).get("operator")) for each in stored.values())
        return {
            each["deviceId"]: {"approvedAtMs": 1, **each, "scopes": grant.get("scopes", [])}
            for each, grant in grants
            if grant and not grant.get("revokedAtMs")
        }
    return {}


def _cells(device: dict[str, Any], id_field: str, time_field: str) -> list[object]:
    scopes = " ".join(scope.removeprefix("operator.") for scope in device.get("scopes", ()))
    name = device.get("displayName") or device.get("clientId")
    return [device[id_field][:SHOWN_ID_CHARS], name, device.get("remoteIp"), scopes, ago(device[time_field])]


def _named(config: Config, kind: str, id_field: str, start: str) -> dict[str, str]:
    start = start.strip().lower()
    found = [each[id_field] for each in _listing(config)[kind] if start and each[id_field].startswith(start)]
    if len(found) != 1:
        what = "waiting request" if kind == "pending" else "paired device"
        raise InvalidRequest(f"{'More than one' if found else 'No'} {what} has an id that begins {start!r}.")
    return {id_field: found[0]}
