"""The gateway's side of the chat services: their status, pairing, and the path to which WhatsApp posts."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Final

from clawtrio.config.channels import SERVICES
from clawtrio.envelope import Route
from clawtrio.errors import InvalidRequest
from clawtrio.gateway.front import Exchange, HttpError, Response
from clawtrio.gateway.hub import Call, Gateway, HttpRoute, Method
from clawtrio.gateway.protocol import PAIRING, READ, Json, Params
from clawtrio.keys import main_key

if TYPE_CHECKING:
    from clawtrio.channels.opening import Channels

WEBHOOK_PATH: Final = "/channels/whatsapp"
MAX_WEBHOOK_BYTES: Final = 3 << 20
_LABELS: Final = {"whatsapp": "WhatsApp", "imessage": "iMessage"}


class OfChannel(Params, frozen=True):
    channel: str | None = None


class Approval(Params, frozen=True):
    code: str
    channel: str | None = None
    notify: bool = False


class Revocation(Params, frozen=True):
    channel: str
    sender: str


@asynccontextmanager
async def serve_methods(gateway: Gateway) -> AsyncIterator[Channels | None]:
    """Status and pairing, with no service connected. None if none is configured, and nothing is then imported."""
    channels = None
    if gateway.config.chat_services:
        from clawtrio.channels.opening import load_channels

        channels = await load_channels(gateway.engine)
    gateway.add_methods(
        Method("channels.status", READ, Params, partial(_status, channels)),
        Method("channels.pairing.list", PAIRING, OfChannel, partial(_list, channels)),
        Method("channels.pairing.approve", PAIRING, Approval, partial(_approve, channels)),
        Method("channels.pairing.revoke", PAIRING, Revocation, partial(_revoke, channels)),
    )
    gateway.reports.append(partial(_report, channels))
    yield channels


@asynccontextmanager
async def serve_channels(gateway: Gateway) -> AsyncIterator[None]:
    async with serve_methods(gateway) as channels:
        if channels is None:
            for name in SERVICES:  # A turn from a service that has left the config keeps no rights.
                gateway.engine.check_rights(name, lambda _: None)
            yield
            return
        from clawtrio.channels.opening import connect_channels

        if "whatsapp" in gateway.config.chat_services:
            handler = partial(_webhook, channels)
            paths = (WEBHOOK_PATH, f"{WEBHOOK_PATH}/*")
            gateway.add_routes(*(HttpRoute(verb, path, handler, True) for verb in ("GET", "POST") for path in paths))
        async with connect_channels(gateway.engine, channels):
            yield


async def _status(channels: Channels | None, call: Call, params: Params) -> Json:
    return {"ts": call.engine.clock(), **await _report(channels)}


async def _report(channels: Channels | None) -> Json:
    accounts = await channels.live_status() if channels else {}
    labels = {name: _LABELS.get(name, name.title()) for name in accounts}
    return {
        "channelOrder": list(accounts),
        "channelLabels": labels,
        "channelSummary": [
            f"{labels[name]}: {each.get('lastError') or ('connected' if each['connected'] else 'not connected')}"
            for name, listed in accounts.items()
            for each in listed
        ],
        "channels": {name: listed[0] for name, listed in accounts.items()},
        "channelAccounts": accounts,
        "channelDefaultAccountId": {name: listed[0]["accountId"] for name, listed in accounts.items()},
    }


async def _list(channels: Channels | None, call: Call, params: OfChannel) -> Json:
    requests: list[Json] = []
    approved: list[Json] = []
    for account in _configured(channels).accounts(params.channel):
        where = {"channel": account.name, "accountId": account.id}
        requests += (
            {**where, "code": each.code, "sender": each.sender, "name": each.name, "expiresAt": each.expires_at}
            for each in account.pairing.requests
        )
        approved += ({**where, "sender": sender} for sender in sorted(account.pairing.approved))
    return {"requests": requests, "approved": approved}


async def _approve(channels: Channels | None, call: Call, params: Approval) -> Json:
    request = await _configured(channels).approve(params.channel, params.code)
    if params.notify:
        key = main_key(call.engine.config.default_agent)
        await call.engine.delivery.send(key, request.route, "You have been let in. Please send your message again.")
    return {"channel": request.route.channel, "sender": request.sender}


async def _revoke(channels: Channels | None, call: Call, params: Revocation) -> Json:
    await _configured(channels).revoke(params.channel, params.sender)
    return {"ok": True}


async def _webhook(channels: Channels, gateway: Gateway, exchange: Exchange) -> Response:
    """It needs none of the gateway's secrets: the channel checks the service's signature."""
    from clawtrio.channels.api import WebRequest

    account_id = exchange.path.removeprefix(WEBHOOK_PATH).strip("/")
    account = channels.account_for(Route(channel="whatsapp", account_id=account_id))
    if account is None or not account.is_started:
        raise HttpError(404, "There is nothing at this path.")
    body = await exchange.read_body(MAX_WEBHOOK_BYTES)
    status, answer = await account.channel.webhook(WebRequest(exchange.method, exchange.query, exchange.headers, body))
    return Response(status, answer, {"content-type": "text/plain"})


def _configured(channels: Channels | None) -> Channels:
    if channels is None:
        raise InvalidRequest("No channel is configured.")
    return channels
