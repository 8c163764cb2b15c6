"""`connect`: from a client's credentials to its scopes."""

from __future__ import annotations

import logging
import uuid
from typing import Annotated

from msgspec import Meta

from clawtrio import __version__
from clawtrio.envelope import Sender
from clawtrio.gateway import protocol
from clawtrio.gateway.access import Peer, WrongSecret
from clawtrio.gateway.devices import Device, Proof, check_proof
from clawtrio.gateway.hub import Gateway, Operator
from clawtrio.gateway.protocol import ADMIN, APPROVALS, READ, SCOPES, Json, Params, Refusal, implied, present
from clawtrio.gateway.views import pairing_request_view
from clawtrio.gateway.wire import MAX_BUFFERED_BYTES, Wire
from clawtrio.keys import main_key

log = logging.getLogger("clawtrio.gateway")

Name = Annotated[str, Meta(max_length=256)]
_PAGES = ("openclaw-control-ui", "webchat-ui")


class ClientInfo(Params, frozen=True):
    id: Name
    mode: Name = ""
    version: Name | None = None
    platform: Name | None = None
    device_family: Name | None = None
    display_name: Name | None = None


class Credentials(Params, frozen=True):
    token: str | None = None
    device_token: str | None = None
    password: str | None = None


class Connect(Params, frozen=True):
    min_protocol: int
    max_protocol: int
    client: ClientInfo
    role: str = "operator"
    scopes: tuple[str, ...] = ()
    caps: tuple[str, ...] = ()
    auth: Credentials | None = None
    device: Proof | None = None


async def admit(gateway: Gateway, wire: Wire, peer: Peer, nonce: str, asked: Connect) -> tuple[Operator, Json]:
    """The operator and its `hello-ok`. Raises `Refusal`."""
    if not asked.min_protocol <= protocol.VERSION <= asked.max_protocol:
        raise Refusal("protocol mismatch", details={"code": "PROTOCOL_MISMATCH", "expectedProtocol": protocol.VERSION})
    if asked.role != "operator":
        raise Refusal("invalid role: only operators are served")
    scopes, device = await _authorise(gateway, peer, nonce, asked)
    connection_id, client, held = str(uuid.uuid4()), asked.client, implied(scopes)
    device_id = device.device_id if device else None
    operator = Operator(
        wire=wire,
        sender=Sender(
            id=f"device:{device_id}" if device else f"connection:{connection_id}",
            name=client.display_name,
            owner=True,
            admin=ADMIN in held,
            approver=APPROVALS in held,
        ),
        scopes=held,
        device_id=device_id,
        wants_tool_events="tool-events" in asked.caps,
        is_lean="lean-events" in asked.caps or client.id == protocol.OPENCLAW_TUI,
        presence=present(
            host=client.display_name or client.id,
            ip=peer.address,
            version=client.version,
            platform=client.platform,
            mode=client.mode,
            deviceId=device_id,
            instanceId=connection_id,
            scopes=scopes,
            reason="connect",
            ts=gateway.engine.clock(),
        ),
    )
    token = gateway.devices.token_of(device) if device and gateway.access.secret.value else None
    return operator, {
        **_about(gateway, connection_id, READ in held),
        "auth": present(role="operator", scopes=scopes, deviceToken=token),
    }


async def _authorise(gateway: Gateway, peer: Peer, nonce: str, asked: Connect) -> tuple[list[str], Device | None]:
    auth, proof = asked.auth or Credentials(), asked.device
    scopes = [scope for scope in dict.fromkeys(asked.scopes) if scope in SCOPES]
    if proof:
        check_proof(proof, nonce, gateway.engine.clock(), _signed_texts(asked, auth, proof))
    known = gateway.devices.paired(proof.id) if proof else None
    if known and gateway.devices.has_token(known, (auth.token, auth.device_token)):
        allowed = implied(known.scopes)
        if allowed.issuperset(scopes) or not _offers_more(gateway, known, auth):
            return [scope for scope in scopes if scope in allowed], known
    try:
        gateway.access.check_secret(peer, (auth.token, auth.password))
    except WrongSecret as error:
        if error.reason.endswith("_MISSING") and not proof:
            raise Refusal(str(error), "NOT_PAIRED", details={"code": "DEVICE_IDENTITY_REQUIRED"}) from None
        wait_ms = error.retry_after_s and error.retry_after_s * 1000
        raise Refusal(str(error), details=present(code=error.reason, retryAfterMs=wait_ms)) from None
    if proof is None:
        page_is_exempt = asked.client.id in _PAGES and gateway.config.gateway.control_ui.dangerously_disable_device_auth
        if peer.is_local or page_is_exempt:
            return scopes, None
        why = "device identity required: a client on another machine must sign, and a browser can only over HTTPS"
        raise Refusal(why, "NOT_PAIRED", details={"code": "DEVICE_IDENTITY_REQUIRED"})
    if known and implied(known.scopes).issuperset(scopes):
        return scopes, known
    device = Device(
        device_id=proof.id,
        public_key=proof.public_key,
        scopes=tuple(scopes),
        display_name=asked.client.display_name,
        platform=asked.client.platform,
        client_id=asked.client.id,
        client_mode=asked.client.mode,
        remote_ip=peer.address,
    )
    if peer.is_local:
        return scopes, await gateway.devices.pair(device)
    raise _pairing_required(gateway, device, is_upgrade=known is not None)


def _offers_more(gateway: Gateway, device: Device, auth: Credentials) -> bool:
    """Whether there is a shared secret beside the device's token."""
    return bool(auth.password or (auth.token and not gateway.devices.has_token(device, [auth.token])))


def _signed_texts(asked: Connect, auth: Credentials, proof: Proof) -> list[str]:
    client, token = asked.client, auth.token or auth.device_token or ""
    common = f"{proof.id}|{client.id}|{client.mode}|{asked.role}|{','.join(asked.scopes)}|{proof.signed_at}"
    common += f"|{token}|{proof.nonce}"
    machine = "|".join((name or "").strip().lower() for name in (client.platform, client.device_family))
    return [f"v3|{common}|{machine}", f"v2|{common}"]


def _pairing_required(gateway: Gateway, device: Device, is_upgrade: bool) -> Refusal:
    request, is_new = gateway.devices.ask(device)
    if is_new:
        gateway.announce("device.pair.requested", pairing_request_view(request))
        fields = {"requestId": request.request_id, "address": device.remote_ip, "client": device.client_id}
        log.warning("A device asks to be paired", extra={"fields": fields})
    reason = "scope-upgrade" if is_upgrade else "not-paired"
    details = {"code": "PAIRING_REQUIRED", "reason": reason, "requestId": request.request_id}
    return Refusal(f"pairing required (requestId: {request.request_id})", "NOT_PAIRED", details=details)


def _about(gateway: Gateway, connection_id: str, may_read: bool) -> Json:
    config, agent = gateway.config, gateway.config.default_agent
    paths = {"configPath": str(config.path), "stateDir": str(config.state_dir)} if may_read else {}
    return {
        "type": "hello-ok",
        "protocol": protocol.VERSION,
        "server": {"name": "clawtrio", "version": __version__, "connId": connection_id},
        "features": {"methods": list(gateway.methods), "events": ["connect.challenge", *gateway.events]},
        "snapshot": {
            "presence": [],
            "health": {"ok": True},
            "stateVersion": {"presence": 0, "health": 0},
            "uptimeMs": round(gateway.engine.uptime_s * 1000),
            "authMode": gateway.access.secret.mode,
            "sessionDefaults": {
                "defaultAgentId": agent,
                "agentIds": list(config.agent_ids) if may_read else [],
                "mainKey": "main",
                "mainSessionKey": main_key(agent),
                "scope": config.session.scope,
            },
            **paths,
        },
        "policy": {
            "maxPayload": protocol.MAX_FRAME_BYTES,
            "maxBufferedBytes": MAX_BUFFERED_BYTES,
            "tickIntervalMs": protocol.TICK_S * 1000,
        },
    }
