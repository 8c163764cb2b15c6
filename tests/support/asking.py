"""Asks models the way the engine does, for the tests of providers."""

from contextlib import asynccontextmanager
from types import SimpleNamespace

from clawtrio.config.load import load_config
from clawtrio.messages import UserMessage
from clawtrio.providers.api import Request
from clawtrio.providers.models import open_models

NOW_MS = 1_800_000_000_000
WEATHER = SimpleNamespace(
    name="get_weather",
    description="Get the weather in a city",
    parameters={"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
)


class Asker:
    def __init__(self, models, agent):
        self.models, self.agent = models, agent
        self.deltas = []
        """Those of the latest question that were not taken back."""

    async def __call__(self, *messages, system="You are helpful.", profile=None, **options):
        """A string stands for a user's message."""
        chain = self.models.chain(self.agent)
        messages = [UserMessage(message) if isinstance(message, str) else message for message in messages or ["hi"]]
        request = Request(model=chain[0], system=system, messages=messages, **options)
        self.deltas = deltas = []
        return await self.models.complete(chain, request, deltas.append, on_retry=deltas.clear, profile=profile)

    def streamed(self, kind="text"):
        return "".join(delta.text for delta in self.deltas if delta.kind == kind)


@asynccontextmanager
async def open_asker(state_dir, settings, environ=None, providers=None):
    config = load_config(state_dir, settings, environ or {})
    async with open_models(config, lambda: NOW_MS, providers or {}) as models:
        yield Asker(models, config.agent(config.default_agent))
