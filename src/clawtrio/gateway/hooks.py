"""`POST /hooks/wake` and `POST /hooks/agent`, behind a token of their own."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

import msgspec
from msgspec import structs

from clawtrio.automation.hooks import AgentHook, Hooks, WakeHook
from clawtrio.automation.opening import Automation
from clawtrio.errors import ConfigError, InvalidRequest, ModelError
from clawtrio.gateway.access import Access, WrongSecret, is_same_secret
from clawtrio.gateway.front import Exchange, HttpError, Response, json_response
from clawtrio.gateway.hub import Gateway, HttpRoute
from clawtrio.gateway.protocol import Json
from clawtrio.gateway.secret import SharedSecret
from clawtrio.jsontext import decode_json

H = TypeVar("H", WakeHook, AgentHook)


def hook_routes(gateway: Gateway, automation: Automation) -> list[HttpRoute]:
    config, hooks = gateway.config, Hooks(gateway.engine, automation)
    token, path = (config.hooks.token or "").strip(), "/" + config.hooks.path.strip().strip("/")
    if not token or is_same_secret(token, gateway.access.secret.value):
        raise ConfigError(f"{config.path}: hooks.enabled needs a hooks.token that is not the gateway's own secret.")
    if path == "/":
        raise ConfigError(f"{config.path}: hooks.path must be a path below /, such as /hooks.")
    # It counts wrong guesses apart, so that a broken sender cannot lock an operator out.
    access = Access(config.gateway, SharedSecret("token", token), loopback_only=False)

    async def wake(hook: WakeHook) -> Json:
        await hooks.wake(hook)
        return {"mode": hook.mode}

    async def agent(hook: AgentHook) -> Json:
        return {"runId": await hooks.agent(hook)}

    serve_wake = partial(_serve, access, msgspec.json.Decoder(WakeHook), automation.share("wake hook", wake))
    serve_agent = partial(_serve, access, msgspec.json.Decoder(AgentHook), automation.share("agent hook", agent))
    return [
        HttpRoute("POST", f"{path}/wake", serve_wake, public=True),
        HttpRoute("POST", f"{path}/agent", serve_agent, public=True),
    ]


async def _serve(
    access: Access,
    decoder: msgspec.json.Decoder[H],
    accept: Callable[[H], Awaitable[Json]],
    gateway: Gateway,
    exchange: Exchange,
) -> Response:
    try:
        access.check_secret(exchange.peer, [exchange.bearer, exchange.headers.get("x-openclaw-token", "").strip()])
    except WrongSecret as error:
        if error.retry_after_s:
            raise HttpError(429, str(error), {"retry-after": str(error.retry_after_s)}) from None
        message = "unauthorized: give hooks.token as a bearer token or in x-openclaw-token"
        raise HttpError(401, message, {"www-authenticate": "Bearer"}) from None
    body = await exchange.read_body(gateway.config.hooks.max_body_bytes)
    try:
        hook = decode_json(body.removeprefix(b"\xef\xbb\xbf"), decoder)
        if key := exchange.headers.get("idempotency-key") or exchange.headers.get("x-openclaw-idempotency-key"):
            hook = structs.replace(hook, idempotency_key=key)
        return json_response({"ok": True, **await accept(hook)})
    except (msgspec.DecodeError, InvalidRequest, ModelError) as error:
        return json_response({"ok": False, "error": str(error)}, 400)
