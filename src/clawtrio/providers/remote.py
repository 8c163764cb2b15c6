"""A model behind an HTTP API: what every API's module provides, and the exchange that they all share."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import msgspec
import trio

from clawtrio.clock import Clock
from clawtrio.errors import ModelError
from clawtrio.http import Event, HttpClient, HttpError, Response, Unsendable
from clawtrio.jsontext import well_formed
from clawtrio.messages import AssistantMessage, Image
from clawtrio.providers.api import OnDelta, Request
from clawtrio.providers.draft import Draft
from clawtrio.providers.faults import error_from_json, error_from_response

Json = dict[str, Any]
T = TypeVar("T")

USAGE_WAIT_S = 5
"""How long a finished answer waits for the event that holds its token counts."""


class Access(msgspec.Struct, frozen=True):
    """Where a provider is, and what lets us in."""

    base_url: str
    secret: str = ""
    is_token: bool = False
    """The secret goes in an `Authorization: Bearer` header, whatever the API does with its keys."""
    headers: Mapping[str, str] = {}


class Post(NamedTuple):
    url: str
    headers: dict[str, str]
    body: Json


class CacheCounts(msgspec.Struct):
    """The details of a prompt's tokens, in both of OpenAI's APIs."""

    cached_tokens: int | None = None
    cache_write_tokens: int | None = None


class Reader(Protocol):
    def read(self, data: bytes, /) -> None:
        """Add one event to the draft."""


class Api(Protocol):
    """A module that speaks one API."""

    Reader: Callable[[Draft], Reader]

    def build(self, request: Request, access: Access, /) -> Post: ...


class Remote(msgspec.Struct, frozen=True):
    """A `Provider` that posts to an API and reads its stream."""

    api: Api
    access: Access
    http: HttpClient
    clock: Clock

    async def complete(self, request: Request, on_delta: OnDelta, /) -> AssistantMessage:
        url, headers, body = self.api.build(request, self.access)
        params = request.model.params
        body |= params.get("extra_body") or params.get("extraBody") or {}
        headers = {"content-type": "application/json", **headers, **self.access.headers}
        draft = Draft(request.model, on_delta)
        try:
            async with self.http.stream("POST", url, headers=headers, body=encode(body)) as response:
                media_type = response.headers.get("content-type", "")
                if response.status >= 300 or "html" in media_type:
                    raise error_from_response(response.status, response.headers, await response.read(), self.clock())
                read = self.api.Reader(draft).read
                if "ndjson" in media_type:
                    await _read_stream(response, response.receive_lines, read, draft)
                elif "json" in media_type:  # An error under status 200, or a server that does not stream.
                    read(await response.read())
                else:
                    await _read_stream(response, response.receive_events, read, draft)
        except Unsendable as error:
            raise ModelError(str(error), "bad_request") from None
        except HttpError as error:
            if draft.stop is None:
                raise ModelError(str(error), "network") from None
        if draft.stop and draft.usage.output == output_limit(request):  # Not every server says that it cut the answer.
            draft.stop = "length"
        return draft.finish()


async def _read_stream(
    response: Response, receive: Callable[[], Awaitable[list[Event]]], read: Callable[[bytes], None], draft: Draft
) -> None:
    with trio.CancelScope() as scope:
        while events := await receive():
            for event in events:
                if event.data.strip():
                    read(event.data)
                if draft.is_closed:
                    await response.skip_rest()
                    return
            if draft.stop:
                scope.deadline = min(scope.deadline, trio.current_time() + USAGE_WAIT_S)


class EventDecoder(Generic[T]):
    def __init__(self, shape: type[T]) -> None:
        self._shape = shape
        self._decode = msgspec.json.Decoder(shape, strict=False).decode

    def __call__(self, data: bytes) -> T:
        try:
            return self._decode(data)
        except (ValueError, msgspec.DecodeError, RecursionError):
            import json  # It keeps half of a surrogate pair, which the next event may complete.

        text = data.decode(errors="replace")
        try:
            return msgspec.convert(json.loads(text), self._shape, strict=False)
        except (ValueError, msgspec.DecodeError, RecursionError):
            raise error_from_json(f"The server sent an event that is not of this API: {text}") from None


def encode(value: Any) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        import json

        return well_formed(json.dumps(value, ensure_ascii=False, separators=(",", ":"))).encode()


def bearer(access: Access) -> dict[str, str]:
    return {"authorization": f"Bearer {access.secret}"} if access.secret else {}


def data_url(image: Image) -> str:
    return f"data:{image.mime_type};base64,{image.data}"


def function_tools(request: Request) -> list[Json]:
    """The tools in the form of OpenAI's chat completions."""
    return [
        {"type": "function", "function": {"name": t.name, "description": t.description, "parameters": t.parameters}}
        for t in request.tools
        if request.model.compat.get("supportsTools", True)
    ]


def service_tier(request: Request, access: Access) -> Json:
    """Only OpenAI itself is asked for it: others refuse the field, or give it other meanings and prices."""
    return {"service_tier": "priority"} if request.fast and "//api.openai.com/" in access.base_url else {}


def output_limit(request: Request) -> int:
    """Servers that count this limit against the window must be left room for a prompt."""
    model = request.model
    return min(request.max_tokens or model.max_tokens, model.max_tokens, model.full_window // 2)


def sampling(request: Request, **wire_names: str) -> Json:
    """The model's `params` that an API takes, as `sampling(request, topP="top_p")`."""
    params = request.model.params
    if request.model.compat.get("supportsTemperature") is False:
        return {}
    return {wire: params[name] for name, wire in wire_names.items() if params.get(name) is not None}


def reasoning_effort(request: Request) -> str | None:
    """The thinking level in the words of OpenAI's APIs, moved to one that the model has; None to say nothing."""
    compat = request.model.compat
    if compat.get("supportsReasoningEffort") is False:
        return None
    if mapped := compat.get("reasoningEffortMap", {}).get(request.thinking):
        return str(mapped)
    supported = compat.get("supportedReasoningEfforts") or ("low", "medium", "high")
    wanted = {"off": ("none",), "minimal": ("minimal", "low", "high")}.get(request.thinking, (request.thinking, "high"))
    return next((level for level in wanted if level in supported), None)


def thinking_budget(level: str) -> int:
    return {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16384, "xhigh": 24576}.get(level, 8192)


def stopped_by_provider(reason: str) -> ModelError:
    return ModelError(f"The provider stopped the answer: {reason}", "bad_request")
