"""The frames, scopes and errors of OpenClaw's gateway protocol."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated, Any, Final, Literal

from msgspec import Meta, Raw, Struct

from clawtrio.errors import ClawtrioError, InvalidRequest
from clawtrio.transcript.lenient_json import encode

VERSION: Final = 4
MAX_FRAME_BYTES: Final = 25 * 2**20
TICK_S: Final = 30
OPENCLAW_TUI: Final = "openclaw-tui"
CLOSING: Final = "CLOSING"
"""In the details of the error that a request gets when the gateway closes its connection first."""
INTERNAL_ERROR: Final = "An internal error ended this request. The gateway's log has the details."

READ: Final = "operator.read"
WRITE: Final = "operator.write"
ADMIN: Final = "operator.admin"
APPROVALS: Final = "operator.approvals"
PAIRING: Final = "operator.pairing"
SCOPES: Final = frozenset((READ, WRITE, ADMIN, APPROVALS, PAIRING, "operator.talk.secrets"))

Json = dict[str, Any]
Count = Annotated[int, Meta(ge=0, le=2**53)]
Limit = Annotated[int, Meta(ge=1, le=2**53)]


def implied(scopes: Iterable[str]) -> frozenset[str]:
    """All that some scopes allow."""
    held = SCOPES.intersection(scopes)
    return SCOPES if ADMIN in held else held | {READ} if WRITE in held else held


class Params(Struct, frozen=True, rename="camel"):
    """The base of a method's parameters. Unknown ones are ignored, so that newer clients work."""


class RequestFrame(Struct, frozen=True):
    type: Literal["req"]
    id: str
    method: str
    params: Raw = Raw(b"{}")


class Refusal(ClawtrioError):
    """An error whose code or details matter to a client."""

    def __init__(
        self, message: str, code: str = "INVALID_REQUEST", *, details: Json | None = None, payload: Json | None = None
    ) -> None:
        super().__init__(message)
        self.code, self.details, self.payload = code, details, payload


def present(**fields: Any) -> Json:
    """The fields that have a value. OpenClaw's clients discard a frame with a null where they expect none."""
    return {name: value for name, value in fields.items() if value is not None}


def response_frame(request_id: str, payload: object) -> bytes:
    return encode({"type": "res", "id": request_id, "ok": True, "payload": payload})


def error_frame(request_id: str, error: ClawtrioError) -> bytes:
    message, payload = str(error) or type(error).__name__, None
    if isinstance(error, Refusal):
        shape, payload = present(code=error.code, message=message, details=error.details), error.payload
    elif isinstance(error, InvalidRequest):
        shape = {"code": "INVALID_REQUEST", "message": message}
    else:
        shape = {"code": "UNAVAILABLE", "message": message, "retryable": True}
    return encode(present(type="res", id=request_id, ok=False, error=shape, payload=payload))


def open_event_frame(event: str, payload: object) -> bytes:
    """An event without its closing brace. All clients share these bytes, and each adds its own `seq`."""
    return b'{"type":"event","event":"%b","payload":%b' % (event.encode(), encode(payload))
