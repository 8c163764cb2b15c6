"""`/v1/models` and `/v1/chat/completions`: the agents, as if they were models of OpenAI's API."""

from __future__ import annotations

import re
import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, Final
from urllib.parse import unquote

import msgspec
import trio
from msgspec import Struct

from clawtrio import events
from clawtrio.config.resolved import Config
from clawtrio.engine.turn import Turn
from clawtrio.envelope import Outcome, QueueOptions, Sender, TurnOptions
from clawtrio.errors import ClawtrioError, InvalidRequest
from clawtrio.gateway.attachments import Upload, unpack
from clawtrio.gateway.front import Exchange, HttpError, Response, error_response, json_response
from clawtrio.gateway.hub import Gateway, HttpRoute
from clawtrio.gateway.methods.keys import full_key
from clawtrio.gateway.protocol import MAX_FRAME_BYTES, Json
from clawtrio.gateway.views import explanation
from clawtrio.jsontext import decode_json
from clawtrio.nursery import open_plain_nursery

KEEP_ALIVE_S: Final = 15
_EVENT_STREAM: Final = "text/event-stream"
_MODEL_NAME: Final = re.compile(r"(?:openclaw|clawtrio)(?:[/:](.+))?|agent:(.+)", re.IGNORECASE)
# OpenAI's clients repeat a request that fails with a 5xx, and the turn's tools may already have run.
_NO_RETRY: Final = {"x-should-retry": "false"}

_Change = events.TextDelta | events.TextReset


class _ImageUrl(Struct):
    url: str


class _Part(Struct):
    type: str
    text: str | None = None
    image_url: _ImageUrl | str | None = None


class _Message(Struct):
    role: str
    content: str | list[_Part] | None = None

    @property
    def parts(self) -> list[_Part]:
        return self.content if isinstance(self.content, list) else [_Part("text", self.content or "")]

    @property
    def text(self) -> str:
        return "\n".join(part.text for part in self.parts if part.text)


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Schema(Struct):
    schema: Json | None = None


class _Format(Struct):
    type: str = "text"
    json_schema: _Schema | None = None

    @property
    def instruction(self) -> str:
        """The agent's model may be any, so the format is asked for in words."""
        if self.type == "text":
            return ""
        schema = self.json_schema and self.json_schema.schema
        shape = f" It must fit this JSON Schema: {msgspec.json.encode(schema).decode()}" if schema else ""
        return f"A program reads your reply. Write one JSON object, with no code fence and no other text.{shape}"


class _Request(Struct):
    messages: list[_Message]
    model: str = "openclaw"
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    user: str | None = None
    n: int | None = None
    tool_choice: Any = None
    reasoning_effort: str | None = None
    response_format: _Format | None = None


@asynccontextmanager
async def open_service(gateway: Gateway) -> AsyncIterator[None]:
    gateway.add_routes(
        HttpRoute("GET", "/v1/models", _list_models),
        HttpRoute("GET", "/v1/models/*", _get_model),
        HttpRoute("POST", "/v1/chat/completions", _complete),
    )
    yield


def _model_view(name: str) -> Json:
    return {"id": name, "object": "model", "created": 0, "owned_by": "clawtrio"}


async def _list_models(gateway: Gateway, exchange: Exchange) -> Response:
    names = ["openclaw", "openclaw/default", *(f"openclaw/{agent}" for agent in gateway.config.agent_ids)]
    return json_response({"object": "list", "data": list(map(_model_view, dict.fromkeys(names)))})


async def _get_model(gateway: Gateway, exchange: Exchange) -> Response:
    name = unquote(exchange.path.removeprefix("/v1/models/"))
    try:
        _agent_named(gateway.config, name)
    except InvalidRequest as error:
        raise HttpError(404, str(error)) from None
    return json_response(_model_view(name))


def _agent_named(config: Config, model: str) -> str | None:
    """None for the default one."""
    found = _MODEL_NAME.fullmatch(model.strip())
    if found is None:
        raise InvalidRequest(f"There is no model {model[:100]!r}. Use openclaw, or openclaw/<agentId>.")
    name = found[1] or found[2]
    return None if name in (None, "default") else config.agent(name).id


async def _complete(gateway: Gateway, exchange: Exchange) -> Response | None:
    try:
        request = decode_json(await exchange.read_body(MAX_FRAME_BYTES), msgspec.json.Decoder(_Request))
    except msgspec.DecodeError as error:
        raise InvalidRequest(f"The body is not a chat completion request: {error}") from None
    turn = await _post(gateway, exchange, request)
    head = {"id": turn.run_id, "created": turn.message.accepted_at // 1000, "model": request.model}
    try:
        async with open_plain_nursery() as nursery:
            nursery.start_soon(_cancel_at_hang_up, exchange, nursery.cancel_scope)
            if request.stream:
                with_usage = bool(request.stream_options and request.stream_options.include_usage)
                await _stream(gateway, exchange, turn, head, with_usage)
                return None
            outcome = await _outcome(gateway, turn)
            choice = {"index": 0, "message": {"role": "assistant", "content": outcome.text}, "finish_reason": "stop"}
            return json_response({**head, "object": "chat.completion", "choices": [choice], "usage": _usage(outcome)})
    except ClawtrioError as error:  # Answered first, since a turn may take seconds to stop.
        response = error_response(error)
        if exchange.has_begun_response:
            await exchange.stream(b"data: %b\n\ndata: [DONE]\n\n" % response.body, _EVENT_STREAM, last=True)
        else:
            await exchange.respond(response)
    finally:
        if not turn.ended:
            with trio.CancelScope(shield=True), suppress(ClawtrioError):
                await gateway.engine.abort(turn.session_key, turn.run_id)
    return None


async def _cancel_at_hang_up(exchange: Exchange, scope: trio.CancelScope) -> None:
    await exchange.hung_up()
    scope.cancel()


async def _post(gateway: Gateway, exchange: Exchange, request: _Request) -> Turn:
    if request.n not in (None, 1) or request.tool_choice not in (None, "auto", "none"):
        raise InvalidRequest(
            "An agent gives one answer and calls only its own tools, so n and tool_choice are refused."
        )
    engine, headers = gateway.engine, exchange.headers
    agent_id = _agent_named(gateway.config, request.model) or headers.get("x-openclaw-agent-id")
    name = f"openai-user:{request.user}" if request.user else f"openai:{uuid.uuid4()}"
    key = full_key(engine, headers.get("x-openclaw-session-key") or name, agent_id)

    system = [message.text for message in request.messages if message.role in ("system", "developer")]
    system.append((request.response_format or _Format()).instruction)
    chat = [message for message in request.messages if message.role not in ("system", "developer")]
    news_from = max((at + 1 for at, message in enumerate(chat) if message.role != "user"), default=0)
    if news_from == len(chat):
        raise InvalidRequest("The last of the messages must be a user's.")
    # A session that exists has the earlier messages in its transcript.
    earlier, news = [] if await engine.sessions.get(key) else chat[:news_from], chat[news_from:]
    images, _ = unpack(_uploads([*earlier, *news]))
    return engine.post(
        key,
        _recap(earlier) + "\n\n".join(message.text for message in news),
        run_id=f"chatcmpl-{uuid.uuid4().hex}",
        images=images,
        sender=Sender(id=f"connection:{uuid.uuid4()}", owner=True, admin=True, approver=True),
        options=TurnOptions(
            instructions="\n\n".join(filter(None, system)) or None,
            model=headers.get("x-openclaw-model"),
            thinking="off" if request.reasoning_effort == "none" else request.reasoning_effort,
        ),
        queue=QueueOptions(mode="followup", drop="new"),
        commands=False,
    )


def _recap(earlier: Sequence[_Message]) -> str:
    said = "\n\n".join(f"[{message.role}]\n{message.text}" for message in earlier)
    return f"The conversation so far:\n\n{said}\n\nAnswer this new message:\n\n" if earlier else ""


def _uploads(messages: Sequence[_Message]) -> list[Upload]:
    uploads = []
    for part in (part for message in messages for part in message.parts if part.type not in ("text", "refusal")):
        url = part.image_url.url if isinstance(part.image_url, _ImageUrl) else part.image_url or ""
        if not url.startswith("data:image/") or url.startswith("data:image/svg"):
            raise InvalidRequest("A message holds text, and images as data: URLs. The gateway fetches nothing.")
        uploads.append(Upload(url))
    return uploads


@asynccontextmanager
async def _unless_stopping(gateway: Gateway) -> AsyncIterator[None]:
    error = HttpError(503, "The gateway is stopping, and stops this turn.", _NO_RETRY)

    async def fail() -> None:
        await gateway.stopping.wait()
        raise error

    if gateway.stopping.is_set():  # Or a stream that was cut short could end as a whole one.
        raise error
    async with open_plain_nursery() as nursery:
        nursery.start_soon(fail)
        yield


async def _outcome(gateway: Gateway, turn: Turn) -> Outcome:
    """Raises unless the turn went well."""
    async with _unless_stopping(gateway):
        outcome = await turn.outcome()
    if outcome.status in ("answered", "silent"):
        return outcome
    status = {"failed": 502, "dropped": 429}.get(outcome.status, 504 if outcome.reason == "timeout" else 409)
    raise HttpError(status, explanation(outcome), _NO_RETRY)


def _usage(outcome: Outcome) -> Json:
    prompt, completion = outcome.input_tokens, outcome.output_tokens
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


async def _stream(gateway: Gateway, exchange: Exchange, turn: Turn, head: Json, with_usage: bool) -> None:
    """The response begins with the first text, so that an early failure still gets its own status.

    While tools work, comments keep proxies and clients from giving up, and from sending the request again.
    """

    def event(**fields: object) -> bytes:
        return b"data: %b\n\n" % msgspec.json.encode({**head, "object": "chat.completion.chunk", **fields})

    def chunk(finish_reason: str | None = None, **delta: str) -> bytes:
        return event(choices=[{"index": 0, "delta": delta, "finish_reason": finish_reason}])

    quiet_from_s = trio.current_time()

    async def send(data: bytes, last: bool = False) -> None:
        nonlocal quiet_from_s
        quiet_from_s = trio.current_time()
        opening = b"" if exchange.has_begun_response else chunk(role="assistant", content="")
        await exchange.stream(opening + data, _EVENT_STREAM, last=last)

    said, backlog = _Said(), _Backlog()
    async with open_plain_nursery() as nursery:
        nursery.start_soon(backlog.gather, gateway, turn)
        while backlog.changes or not backlog.is_complete:
            if not await backlog.wait(quiet_from_s + KEEP_ALIVE_S):
                await send(b": working\n\n")
            elif text := "".join(map(said.follow, backlog.take())):
                await send(chunk(content=text))
    outcome = await _outcome(gateway, turn)
    said.check_complete()
    usage = event(choices=[], usage=_usage(outcome)) if with_usage else b""
    await send(chunk("stop") + usage + b"data: [DONE]\n\n", last=True)


class _Backlog:
    """The changes to a turn's text since the last write, since a write costs far more than a piece of text."""

    def __init__(self) -> None:
        self.changes: list[_Change] = []
        self.is_complete = False
        self._news = trio.Event()

    async def gather(self, gateway: Gateway, turn: Turn) -> None:
        with suppress(ClawtrioError):  # `_outcome` raises it again.
            async with _unless_stopping(gateway):
                async for event in turn.events():
                    if isinstance(event, _Change):
                        self.changes.append(event)
                        self._news.set()
        self.is_complete = True
        self._news.set()

    async def wait(self, deadline_s: float) -> bool:
        with trio.move_on_at(deadline_s):
            await self._news.wait()
        return self._news.is_set()

    def take(self) -> list[_Change]:
        changes, self.changes, self._news = self.changes, [], trio.Event()
        return changes


class _Said:
    """A stream cannot take text back. A model that is asked again must repeat it, or the stream fails."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._owed = ""

    def follow(self, change: _Change) -> str:
        if isinstance(change, events.TextDelta):
            return self.add(change.text)
        self.rewind(change.text)
        return ""

    def rewind(self, standing: str) -> None:
        self._owed = "".join(self._pieces)[len(standing) :]

    def add(self, text: str) -> str:
        """The part of `text` that is new."""
        repeated, fresh = text[: len(self._owed)], text[len(self._owed) :]
        if not self._owed.startswith(repeated):
            self.check_complete()
        self._owed = self._owed[len(repeated) :]
        self._pieces.append(fresh)
        return fresh

    def check_complete(self) -> None:
        if self._owed:
            raise HttpError(502, "The model's answer broke off, and its next attempt began differently.")
