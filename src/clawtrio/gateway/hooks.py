"""`POST /hooks/wake`, `POST /hooks/agent` and the paths of `hooks.mappings`, behind a token of their own."""

from __future__ import annotations

import logging
from typing import Final
from urllib.parse import parse_qsl, unquote

import msgspec
from msgspec import structs

from clawtrio.automation import mappings
from clawtrio.automation.hooks import AgentHook, Hooks, WakeHook
from clawtrio.automation.opening import Automation
from clawtrio.clock import iso_time
from clawtrio.config.automation import HookMapping
from clawtrio.errors import ConfigError, InvalidRequest, ModelError
from clawtrio.gateway.access import Access, WrongSecret, is_same_secret
from clawtrio.gateway.front import Exchange, HttpError, Response, json_response
from clawtrio.gateway.hub import Gateway, HttpRoute
from clawtrio.gateway.protocol import Json
from clawtrio.gateway.secret import SharedSecret
from clawtrio.jsontext import decode_json

log = logging.getLogger("clawtrio.gateway")

_KINDS: Final[dict[str, type[WakeHook | AgentHook]]] = {"wake": WakeHook, "agent": AgentHook}
_TOKEN_HEADERS: Final = ("authorization", "x-openclaw-token")


class HookServer:
    def __init__(self, gateway: Gateway, automation: Automation) -> None:
        config, self._clock = gateway.config, gateway.engine.clock
        token, self._path = (config.hooks.token or "").strip(), "/" + config.hooks.path.strip().strip("/")
        self._mappings = mappings.mappings_of(config.hooks)
        if not token or is_same_secret(token, gateway.access.secret.value):
            raise ConfigError(f"{config.path}: hooks.enabled needs a hooks.token that is not the gateway's own secret.")
        if self._path == "/":
            raise ConfigError(f"{config.path}: hooks.path must be a path below /, such as /hooks.")
        for mapping in self._mappings:
            if mapping.transform:
                log.warning(
                    "The hook mapping %r has a transform, which is not served.", mapping.id or mapping.match.path
                )
        # It counts wrong guesses apart, so that a broken sender cannot lock an operator out.
        self._access = Access(config.gateway, SharedSecret("token", token), loopback_only=False)
        self._has_prefixes = bool(config.hooks.allowed_session_key_prefixes)
        hooks = Hooks(gateway.engine, automation)
        self._wake, self._agent = automation.share("wake hook", hooks.wake), automation.share("agent hook", hooks.agent)

    @property
    def routes(self) -> list[HttpRoute]:
        names = ["*"] if self._mappings else _KINDS
        return [HttpRoute("POST", f"{self._path}/{name}", self._serve, public=True) for name in names]

    async def _serve(self, gateway: Gateway, exchange: Exchange) -> Response:
        self._check_token(exchange)
        body = await exchange.read_body(gateway.config.hooks.max_body_bytes)
        try:
            payload = decode_json(body.removeprefix(b"\xef\xbb\xbf").strip() or b"{}")
            return json_response({"ok": True, **await self._accept(self._request(exchange, payload))})
        except (msgspec.DecodeError, InvalidRequest, ModelError) as error:
            return json_response({"ok": False, "error": str(error)}, 400)

    def _check_token(self, exchange: Exchange) -> None:
        try:
            given = [exchange.bearer, exchange.headers.get("x-openclaw-token", "").strip()]
            self._access.check_secret(exchange.peer, given)
        except WrongSecret as error:
            if error.retry_after_s:
                raise HttpError(429, str(error), {"retry-after": str(error.retry_after_s)}) from None
            message = "unauthorized: give hooks.token as a bearer token or in x-openclaw-token"
            raise HttpError(401, message, {"www-authenticate": "Bearer"}) from None

    def _request(self, exchange: Exchange, payload: object) -> mappings.Request:
        path = unquote(exchange.path.removeprefix(self._path)).strip("/")
        headers = {name: value for name, value in exchange.headers.items() if name not in _TOKEN_HEADERS}
        return mappings.Request(path, iso_time(self._clock()), headers, dict(parse_qsl(exchange.query)), payload)

    async def _accept(self, request: mappings.Request) -> Json:
        key = request.headers.get("idempotency-key") or request.headers.get("x-openclaw-idempotency-key")
        if kind := _KINDS.get(request.path):
            hook, has_own_session = msgspec.convert(request.payload, kind), False
            key = key or hook.idempotency_key
        else:
            mapping = self._mapping_for(request)
            hook = mappings.hook_for(mapping, request)
            has_own_session = not mappings.lets_request_choose_session(mapping)
            key = key or (request.payload.get("idempotencyKey") if isinstance(request.payload, dict) else None)
            key = key and f"{request.path} {key}"  # Two services may count alike.
        if isinstance(hook := structs.replace(hook, idempotency_key=key), WakeHook):
            await self._wake(hook)
            return {"mode": hook.mode}
        return {"runId": await self._agent(hook, has_own_session)}

    def _mapping_for(self, request: mappings.Request) -> HookMapping:
        mapping = next((each for each in self._mappings if mappings.matches(each, request)), None)
        if mapping is None:
            raise HttpError(404, "No item of hooks.mappings matches this request.")
        if mapping.transform:
            raise HttpError(501, "This mapping has a transform, which is not served.")
        if mappings.lets_request_choose_session(mapping) and not self._has_prefixes:
            raise InvalidRequest("A sessionKey with a placeholder needs hooks.allowedSessionKeyPrefixes")
        return mapping
