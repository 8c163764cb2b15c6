"""What waits for an operator's yes or no: commands, and devices that ask to be paired."""

from __future__ import annotations

from typing import Final, Literal

from clawtrio.errors import InvalidRequest
from clawtrio.gateway.devices import PairingRequest
from clawtrio.gateway.hub import Call, Method
from clawtrio.gateway.protocol import ADMIN, APPROVALS, PAIRING, Json, Params, Refusal
from clawtrio.gateway.views import approval_view, device_view, pairing_request_view


class Decision(Params, frozen=True):
    id: str
    decision: Literal["allow-once", "allow-always", "deny"]


class OfRequest(Params, frozen=True):
    request_id: str


class OfDevice(Params, frozen=True):
    device_id: str


async def list_commands(call: Call, params: Params) -> list[Json]:
    return [approval_view(asked, call.engine) for asked in call.engine.approvals.pending()]


async def decide(call: Call, params: Decision) -> Json:
    if params.decision == "allow-always":
        raise InvalidRequest("allow-always is not offered: answer allow-once or deny.")
    try:
        call.engine.approvals.answer(params.id, params.decision == "allow-once", by=call.operator.sender)
    except InvalidRequest as error:
        raise Refusal(str(error), "APPROVAL_NOT_FOUND") from None
    return {"ok": True}


async def list_plugin_approvals(call: Call, params: Params) -> list[Json]:
    """There are no plugins to ask, but OpenClaw's TUIs print an error if they cannot look."""
    return []


def _may_manage(call: Call, device_id: str) -> bool:
    """A device that is no admin sees and manages only itself."""
    return ADMIN in call.operator.scopes or call.operator.device_id in (None, device_id)


async def list_devices(call: Call, params: Params) -> Json:
    devices = call.gateway.devices
    waiting = [request for request in devices.requests() if _may_manage(call, request.device.device_id)]
    paired = [device for device in devices.all_paired() if _may_manage(call, device.device_id)]
    return {"pending": list(map(pairing_request_view, waiting)), "paired": list(map(device_view, paired))}


def _request(call: Call, request_id: str) -> PairingRequest:
    for request in call.gateway.devices.requests():
        if request.request_id == request_id and _may_manage(call, request.device.device_id):
            return request
    raise InvalidRequest("unknown requestId")


def _settle(call: Call, request: PairingRequest, decision: str) -> Json:
    call.gateway.devices.forget(request)
    ids = {"requestId": request.request_id, "deviceId": request.device.device_id}
    call.gateway.announce("device.pair.resolved", {**ids, "decision": decision, "ts": call.engine.clock()})
    return ids


async def approve_device(call: Call, params: OfRequest) -> Json:
    request = _request(call, params.request_id)
    for scope in request.device.scopes:
        call.operator.require(scope)  # Nobody gives away more than they have.
    device = await call.gateway.devices.pair(request.device)
    return {**_settle(call, request, "approved"), "device": device_view(device)}


async def reject_device(call: Call, params: OfRequest) -> Json:
    return _settle(call, _request(call, params.request_id), "rejected")


async def remove_device(call: Call, params: OfDevice) -> None:
    if not _may_manage(call, params.device_id):
        call.operator.require(ADMIN)
    await call.gateway.devices.remove(params.device_id)
    call.answer({"deviceId": params.device_id})
    call.gateway.dismiss_removed()


METHODS: Final = (
    Method("exec.approval.list", APPROVALS, Params, list_commands),
    Method("exec.approval.resolve", APPROVALS, Decision, decide),
    Method("plugin.approval.list", APPROVALS, Params, list_plugin_approvals),
    Method("device.pair.list", PAIRING, Params, list_devices),
    Method("device.pair.approve", PAIRING, OfRequest, approve_device),
    Method("device.pair.reject", PAIRING, OfRequest, reject_device),
    Method("device.pair.remove", PAIRING, OfDevice, remove_device),
)
