"""The way in to every model: finds it by name, and gets an answer through retries, other keys and fallbacks."""

from __future__ import annotations

import importlib
import logging
import math
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Final, cast
from urllib.parse import urlsplit

import trio
from msgspec.structs import replace

from clawtrio.clock import Clock
from clawtrio.config.resolved import Agent, Config
from clawtrio.config.secrets import MIN_SECRET_CHARS
from clawtrio.context.images import with_fewer_images
from clawtrio.context.mend import mend
from clawtrio.context.shrink import Shrinker
from clawtrio.errors import ModelError
from clawtrio.http import HttpClient, is_loopback
from clawtrio.jsontext import well_formed
from clawtrio.messages import AssistantMessage
from clawtrio.providers.api import Delta, Model, OnDelta, Provider, Request
from clawtrio.providers.catalog import PROVIDERS, priced
from clawtrio.providers.credentials import Key, Keyring
from clawtrio.providers.directory import Directory
from clawtrio.providers.failover import KEY_FAULTS, LONGEST_WAIT_S, Health, Route, retry_delay_s
from clawtrio.providers.faults import check_answer, outgrown_rate, refuses_images, refuses_thinking
from clawtrio.providers.remote import Access, Api, Remote, output_limit

API_MODULES: Final = {
    "openai-completions": "openai_chat",
    "openai-responses": "openai_responses",
    "anthropic-messages": "anthropic",
    "google-generative-ai": "gemini",
    "ollama": "ollama",
}
LOCAL_PATIENCE_FACTOR: Final = 10
"""A model on this machine may read a long prompt for many minutes before its first word."""

_log = logging.getLogger(__name__)


@asynccontextmanager
async def open_models(config: Config, clock: Clock, providers: Mapping[str, Provider] = {}) -> AsyncIterator[Models]:
    """`providers` are the caller's own, by the name that comes before the slash in a model's name."""
    async with HttpClient(config.environ) as http:
        models = Models(config, clock, providers, http)
        await models._prepare()
        yield models


class Models:
    def __init__(self, config: Config, clock: Clock, providers: Mapping[str, Provider], http: HttpClient) -> None:
        self.http = http
        self._config = config
        self._clock = clock
        self._own = {name.lower(): provider for name, provider in providers.items()}
        self._directory = Directory(config, self._own)
        self._keyring = Keyring(config, clock)
        self._health = Health()
        self._shrinker = Shrinker()
        self._apis: dict[str, Api] = {}

    def resolve(self, ref: str, agent: Agent) -> Model:
        """The model that `provider/id`, an alias or a bare id means. Raises `InvalidRequest`, with the choices."""
        return self._directory.resolve(ref, agent)

    def available(self, agent: Agent) -> list[Model]:
        return self._directory.available(agent)

    def chain(self, agent: Agent, chosen: str | None = None) -> list[Model]:
        """The primary and its fallbacks, or the chosen model alone. Raises `ModelError` if there is none."""
        return self._directory.chain(agent, chosen)

    def patience_s(self, model: Model) -> float:
        """For how long the model may send nothing new before its call is given up."""
        if configured := self._directory.provider(model.provider).timeout_seconds:
            return configured
        is_local = is_loopback(_host(self._directory.base_url(model.provider, model.id)))
        own = self._config.own
        is_default = own.model_idle_seconds == type(own)().model_idle_seconds
        return own.model_idle_seconds * (LOCAL_PATIENCE_FACTOR if is_local and is_default else 1)

    async def complete(
        self,
        chain: Sequence[Model],
        request: Request,
        on_delta: OnDelta,
        *,
        on_retry: Callable[[], None] | None = None,
        profile: str | None = None,
    ) -> AssistantMessage:
        """One answer from the first model that gives one, or one `ModelError`. `request.messages` is mended here.

        `on_retry` says that the deltas so far are void. It is called before another attempt, and before an overflow
        is raised, since the caller will then make the next attempt. `profile` is the auth profile to try first.
        """
        if all(model.runtime for model in chain):
            raise ModelError(
                f"{chain[0].runtime} only runs whole turns, and keeps its own context. This needs a model with an API.",
                "not_found",
            )
        chain = [model for model in chain if not model.runtime]
        relay = _Relay(on_delta, on_retry)
        routes = [Route(model, key) for model in chain for key in await self._keys(model, profile)]
        routes = self._health.best_first(routes, trio.current_time())
        if any(model.sees_images for model in chain):
            request = replace(request, messages=await self._shrinker.fit(request.messages))
        failures: dict[str, ModelError] = {}
        while routes:
            route, *routes = routes
            try:
                return await self._persist(route, routes, replace(request, model=route.model), relay)
            except ModelError as error:
                if error.fault == "overflow":
                    relay.take_back()
                    raise
                if error.fault in ("auth", "billing"):
                    self._keyring.forget()
                elif error.fault not in KEY_FAULTS or route.model.ref in failures:
                    routes = [other for other in routes if other.model is not route.model]
                failures[route.model.ref] = error
        # The primary's fault is the one to act on, whichever model was tried first.
        errors = [(model.ref, failures[model.ref]) for model in chain]
        message = "\n".join(f"{ref}: {error}" for ref, error in errors)
        # A summary loses detail for good, so a small fallback is no reason for one while a better model may return.
        usable = next((error for _, error in errors if error.fault not in ("auth", "billing", "not_found")), None)
        if usable and outgrown_rate(usable, request, has_waited=True):
            relay.take_back()
            raise ModelError(message, "overflow")
        raise ModelError(message, errors[0][1].fault, retry_after_s=errors[0][1].retry_after_s)

    async def _prepare(self) -> None:
        """Do now what the first turn would otherwise wait for."""
        for agent in self._config.agents_by_id.values():
            with suppress(ModelError):
                for model in self.chain(agent):
                    if model.provider not in self._own and not model.runtime:
                        await self._keyring.load(agent.id)
                        self._api(model)

    async def _keys(self, model: Model, profile: str | None) -> list[Key]:
        if model.provider in self._own:
            return [Key()]
        await self._keyring.load(model.agent_id)
        settings = self._directory.provider(model.provider)
        return self._keyring.keys(model.agent_id, model.provider, settings, profile) or [Key()]

    async def _persist(self, route: Route, others: list[Route], request: Request, relay: _Relay) -> AssistantMessage:
        """Try one model with one key for as long as that makes sense."""
        provider = self._provider(route)
        await self._wait_until_open(route, may_wait=not others)
        has_other_key = any(other.model is route.model for other in others)
        failures, keep_thinking = 0, True
        while True:
            relay.take_back()
            try:
                answer = await self._attempt(provider, request, relay, keep_thinking)
            except ModelError as raw:
                error = self._without_secrets(raw, route.key)
            else:
                self._health.succeeded(route)
                return answer
            if error.fault == "overflow":
                raise error
            _log.warning("%s failed (%s): %s", route.model.ref, error.fault, error)
            if keep_thinking and refuses_thinking(error):
                keep_thinking = False
                continue
            if refuses_images(error) and (fewer := with_fewer_images(request.messages)):
                request = replace(request, messages=fewer)
                continue
            if rate := outgrown_rate(error, request, has_waited=failures > 0):
                if output_limit(request) <= rate // 4:
                    raise error  # The route stays in good health, since it serves smaller requests.
                request = replace(request, max_tokens=rate // 4)  # Room for the answer counts against the rate too.
                continue
            failures += 1
            delay = retry_delay_s(error, failures, has_other_key=has_other_key, has_fallback=bool(others))
            if delay is None:
                self._health.failed(route, error, trio.current_time())
                raise error
            await trio.sleep(delay)

    async def _wait_until_open(self, route: Route, *, may_wait: bool) -> None:
        trouble = self._health.trouble(route)
        if trouble is None or (wait_s := trouble.closed_until - trio.current_time()) <= 0:
            return
        error = trouble.error
        if may_wait and error.fault not in ("auth", "billing") and wait_s <= LONGEST_WAIT_S:
            await trio.sleep(wait_s)
            return
        message = f"{error} (It will be asked again in {math.ceil(wait_s)} s at the earliest.)"
        raise ModelError(message, error.fault, retry_after_s=wait_s)

    async def _attempt(
        self, provider: Provider, request: Request, relay: _Relay, keep_thinking: bool
    ) -> AssistantMessage:
        model = request.model
        messages = mend(
            request.messages,
            api=model.api,
            provider=model.provider,
            model=model.id,
            sees_images=model.sees_images,
            keep_thinking=keep_thinking,
        )
        patience_s = self.patience_s(model)
        with relay.watch(patience_s):
            try:
                answer = await provider.complete(replace(request, messages=messages), relay.forward)
            except Exception as error:
                if isinstance(error, ModelError) or relay.is_forwarding:
                    raise
                # A user's provider, or an answer of a shape that nobody foresaw: the fallbacks still get their turn.
                _log.debug("%s raised", model.ref, exc_info=True)
                raise ModelError(f"{type(error).__name__}: {error}") from None
            check_answer(answer, model.full_window)
            return replace(answer, usage=priced(answer.usage, model.price), timestamp=self._clock())
        raise ModelError(f"The model sent nothing for {patience_s:g} s", "timeout")

    def _provider(self, route: Route) -> Provider:
        model, key = route
        if (own := self._own.get(model.provider)) is not None:
            return own
        api = self._api(model)
        settings = self._directory.provider(model.provider)
        if not (base_url := self._directory.base_url(model.provider, model.id)):
            raise ModelError(f"models.providers.{model.provider}.baseUrl is not set", "not_found")
        given = settings.headers | self._directory.settings(model.provider, model.id).headers
        headers = {name: value for name, value in given.items() if value}
        known = PROVIDERS.get(model.provider)
        if known and base_url == known.base_url and not (key.secret or headers or is_loopback(_host(base_url))):
            raise ModelError(
                f"There is no API key. Set {known.key_variables[0]}, or models.providers.{model.provider}.apiKey in "
                f"{self._config.path}. A sign-in by OAuth cannot be used.",
                "auth",
            )
        access = Access(base_url, key.secret, key.is_token or bool(settings.auth_header), headers)
        return Remote(api, access, self.http, self._clock)

    def _api(self, model: Model) -> Api:
        if model.api not in self._apis:
            if model.api not in API_MODULES:
                served = ", ".join(API_MODULES)
                raise ModelError(f"The api {model.api!r} is not served. These are: {served}.", "not_found")
            self._apis[model.api] = cast("Api", importlib.import_module(f"{__package__}.{API_MODULES[model.api]}"))
        return self._apis[model.api]

    def _without_secrets(self, error: ModelError, key: Key) -> ModelError:
        message = self._config.redact(str(error))
        if len(key.secret) >= MIN_SECRET_CHARS:
            message = message.replace(key.secret, "[redacted]")
        return ModelError(well_formed(message), error.fault, retry_after_s=error.retry_after_s)


class _Relay:
    """Passes deltas on to the caller, and moves the idle deadline with each."""

    def __init__(self, on_delta: OnDelta, on_retry: Callable[[], None] | None) -> None:
        self.is_forwarding = False
        """Stays true if the caller's `on_delta` raises, which is no fault of the model's."""
        self._on_delta = on_delta
        self._on_retry = on_retry
        self._has_forwarded = False
        self._scope = trio.CancelScope()
        self._patience_s = 0.0
        self._move_at = 0.0

    def watch(self, patience_s: float) -> trio.CancelScope:
        self._scope = trio.move_on_at(trio.current_time() + patience_s)
        self._patience_s, self._move_at = patience_s, -math.inf
        return self._scope

    def forward(self, delta: Delta) -> None:
        if not delta.text:
            return
        if (now := trio.current_time()) >= self._move_at:
            # Moving a deadline costs more than a delta, so it is moved a little too far, and less often.
            self._move_at = now + self._patience_s / 100
            self._scope.deadline = self._move_at + self._patience_s
        self._has_forwarded = self.is_forwarding = True
        self._on_delta(delta)
        self.is_forwarding = False

    def take_back(self) -> None:
        if self._has_forwarded and self._on_retry:
            self._on_retry()
        self._has_forwarded = False


def _host(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""
