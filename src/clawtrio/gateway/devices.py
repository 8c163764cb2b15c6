"""Devices: the proof that a client holds a key, and the keys that have been let in."""

from __future__ import annotations

import base64
import hashlib
import hmac
import logging
import secrets
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Final

import msgspec
import trio
from msgspec import structs

from clawtrio.engine.engine import Engine
from clawtrio.envelope import Inbound, Record, Sender
from clawtrio.errors import InvalidRequest, Unavailable
from clawtrio.gateway.access import is_same_secret
from clawtrio.gateway.protocol import ADMIN, APPROVALS, WRITE, Params, Refusal, implied
from clawtrio.jsontext import decode_json

log = logging.getLogger("clawtrio.gateway")

MAX_CLOCK_SKEW_MS: Final = 120_000
MAX_PAIRING_REQUESTS: Final = 100
PAIRING_REQUEST_LIFE_MS: Final = 600_000
_KIND: Final = "device"


class Proof(Params, frozen=True):
    id: str
    public_key: str
    signature: str
    signed_at: int
    nonce: str = ""


class Device(Record, frozen=True, kw_only=True):
    device_id: str
    public_key: str
    scopes: tuple[str, ...] = ()
    display_name: str | None = None
    platform: str | None = None
    client_id: str | None = None
    client_mode: str | None = None
    remote_ip: str | None = None
    approved_at_ms: int | None = None
    """None until it is paired, and again once it is removed."""
    salt: str | None = None
    """What its token is derived from."""


class PairingRequest(Record, frozen=True, kw_only=True):
    request_id: str
    device: Device
    ts: int


class _OpenClawToken(Params, frozen=True):
    token: str
    scopes: tuple[str, ...] = ()
    revoked_at_ms: int | None = None


class _OpenClawDevice(Device, frozen=True, kw_only=True):
    tokens: dict[str, _OpenClawToken] = msgspec.field(default_factory=dict)


def check_proof(proof: Proof, nonce: str, now_ms: int, signed_texts: Sequence[str]) -> None:
    """Raises `Refusal` unless the device has just signed one of the texts."""
    from nacl.exceptions import CryptoError
    from nacl.signing import VerifyKey

    def refusal(reason: str) -> Refusal:
        return Refusal(f"device {reason.lower().replace('_', ' ')}", details={"code": f"DEVICE_AUTH_{reason}"})

    key = _from_base64(proof.public_key)
    if len(key) != 32:
        raise refusal("PUBLIC_KEY_INVALID")
    if hashlib.sha256(key).hexdigest() != proof.id:
        raise refusal("DEVICE_ID_MISMATCH")
    if abs(now_ms - proof.signed_at) > MAX_CLOCK_SKEW_MS:
        raise refusal("SIGNATURE_EXPIRED")
    if proof.nonce != nonce:
        raise refusal("NONCE_MISMATCH" if proof.nonce else "NONCE_REQUIRED")
    for text in signed_texts:
        try:
            VerifyKey(key).verify(text.encode(), _from_base64(proof.signature))
        except CryptoError:
            continue
        return
    raise refusal("SIGNATURE_INVALID")


def _from_base64(text: str) -> bytes:
    try:
        return base64.urlsafe_b64decode(text + "==")
    except ValueError:
        return b""


class Devices:
    def __init__(self, engine: Engine, shared_secret: str) -> None:
        self._engine, self._shared_secret = engine, shared_secret
        self._known: dict[str, Device] = {}
        self._inherited_tokens: dict[str, str] = {}
        self._requests: dict[str, PairingRequest] = {}
        self._set_request = engine.nodes.everywhere("pairing request", self._set_request_here)
        self.watchers: list[Callable[[], None]] = []
        """Called when another node may have paired or removed a device."""

    async def load(self) -> None:
        """Those that OpenClaw paired stay paired. Its file is only read, and our own records outrank it."""
        path = self._engine.config.state_dir / "devices" / "paired.json"
        for device in await trio.to_thread.run_sync(_read_openclaw_devices, path):
            if (grant := device.tokens.get("operator")) and not grant.revoked_at_ms:
                fields = {name: getattr(device, name) for name in Device.__struct_fields__}
                fields |= {"scopes": grant.scopes, "approved_at_ms": device.approved_at_ms or 1, "salt": None}
                self._known[device.device_id] = Device(**fields)
                self._inherited_tokens[device.device_id] = grant.token
        self._engine.records.watch(_KIND, self._read_records)
        await self._read_records()

    async def _read_records(self) -> None:
        self._known.update(msgspec.convert(await self._engine.records.all(_KIND), dict[str, Device]))
        for watcher in self.watchers:
            watcher()

    def paired(self, device_id: str) -> Device | None:
        device = self._known.get(device_id)
        return device if device and device.approved_at_ms else None

    def all_paired(self) -> list[Device]:
        return [device for device in self._known.values() if device.approved_at_ms]

    def token_of(self, device: Device) -> str:
        """Derived from the shared secret, so that changing that secret revokes every token that we gave out."""
        if device.salt is None:
            return self._inherited_tokens[device.device_id]
        return hmac.new(self._shared_secret.encode(), device.salt.encode(), "sha256").hexdigest()

    def has_token(self, device: Device, offered: Sequence[str | None]) -> bool:
        return any(is_same_secret(text, self.token_of(device)) for text in offered if text)

    async def pair(self, device: Device) -> Device:
        """Let a device in, with its scopes added to those that it has."""
        earlier = self.paired(device.device_id)
        scopes = tuple(sorted({*device.scopes, *(earlier.scopes if earlier else ())}))
        salt = (earlier and earlier.salt) or secrets.token_hex(16)
        device = structs.replace(device, scopes=scopes, approved_at_ms=self._engine.clock(), salt=salt)
        await self._engine.records.put(_KIND, device.device_id, device)
        self._known[device.device_id] = device
        log.info("Paired a device", extra={"fields": {"deviceId": device.device_id, "address": device.remote_ip}})
        return device

    async def remove(self, device_id: str) -> None:
        device = self.paired(device_id)
        if device is None:
            raise InvalidRequest("unknown deviceId")
        # A record stays, so that OpenClaw's file does not bring the device back.
        removed = Device(device_id=device_id, public_key=device.public_key)
        await self._engine.records.put(_KIND, device_id, removed)
        self._known[device_id] = removed

    def requests(self) -> list[PairingRequest]:
        since = self._engine.clock() - PAIRING_REQUEST_LIFE_MS
        self._requests = {device_id: asked for device_id, asked in self._requests.items() if asked.ts > since}
        return list(self._requests.values())

    def ask(self, device: Device) -> tuple[PairingRequest, bool]:
        """The device's request, and whether it is new. Other scopes make a new one, so that none is approved unseen."""
        waiting = len(self.requests())
        earlier = self._requests.get(device.device_id)
        if earlier and earlier.device.scopes == device.scopes:
            return earlier, False
        if not earlier and waiting >= MAX_PAIRING_REQUESTS:
            raise Unavailable(f"{MAX_PAIRING_REQUESTS} devices are waiting to be paired already.")
        request = PairingRequest(request_id=str(uuid.uuid4()), device=device, ts=self._engine.clock())
        self._set_request(device.device_id, request)
        return request, True

    def forget(self, request: PairingRequest) -> None:
        self._set_request(request.device.device_id, None)

    def _set_request_here(self, device_id: str, request: PairingRequest | None) -> None:
        if request:
            self._requests[device_id] = request
        else:
            self._requests.pop(device_id, None)

    def rights_now(self, message: Inbound) -> Sender | None:
        """For a message from before a restart."""
        sender = message.sender
        device = self.paired(sender.id.removeprefix("device:"))
        if device is None or WRITE not in (scopes := implied(device.scopes)):
            return None
        return structs.replace(
            sender, admin=sender.admin and ADMIN in scopes, approver=sender.approver and APPROVALS in scopes
        )


def _read_openclaw_devices(path: Path) -> list[_OpenClawDevice]:
    try:
        stored = decode_json(path.read_text("utf-8-sig", "replace"))
        return list(msgspec.convert(stored, dict[str, _OpenClawDevice]).values())
    except FileNotFoundError:
        return []
    except (OSError, msgspec.DecodeError) as error:
        log.warning("The devices in %s must be paired again: %s", path, error)
        return []
