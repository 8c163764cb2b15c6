"""The settings that clawtrio serves, with their defaults. `openclaw.json` spells each name in camel case.

These types and their sections are the whole schema: to serve another key, add a field. A key without one is listed in
`Config.unserved`. None means that the key is not set, where that differs from every value.
"""

from typing import Annotated, Literal

from msgspec import Meta

from clawtrio.config.agents import Agents
from clawtrio.config.automation import CronSettings, Hooks
from clawtrio.config.channels import Binding, Channels
from clawtrio.config.gateway import GatewaySettings
from clawtrio.config.models import Auth, Models
from clawtrio.config.schema import Secret
from clawtrio.config.section import Dollars, Names, Positive, Seconds, Section
from clawtrio.config.sessions import Commands, Diagnostics, Messages, SessionSettings
from clawtrio.config.tools import Mcp, Plugins, Tools


class Settings(Section, frozen=True):
    """The root of `openclaw.json`."""

    models: Models = Models()
    auth: Auth = Auth()
    agents: Agents = Agents()
    tools: Tools = Tools()
    mcp: Mcp = Mcp()
    plugins: Plugins = Plugins()
    session: SessionSettings = SessionSettings()
    messages: Messages = Messages()
    commands: Commands = Commands()
    channels: Channels = Channels()
    bindings: tuple[Binding, ...] = ()
    diagnostics: Diagnostics = Diagnostics()
    cron: CronSettings = CronSettings()
    hooks: Hooks = Hooks()
    gateway: GatewaySettings = GatewaySettings()


class Spend(Section, frozen=True):
    per_run_usd: Dollars | None = None
    per_day_usd: Dollars | None = None


class Database(Section, frozen=True):
    url: Secret | None = None
    lease_seconds: Annotated[float, Meta(ge=0.5, le=3600)] = 10


class OwnSettings(Section, frozen=True):
    """The root of `<state>/clawtrio/config.json5`."""

    max_steps: Positive = 100
    max_pending: Positive = 100_000
    approval_timeout_seconds: Seconds = 300
    model_idle_seconds: Seconds = 120
    outcome_retention_days: Annotated[float, Meta(gt=0)] = 7
    context_cache_mb: Annotated[float, Meta(ge=0)] = 32
    spend: Spend = Spend()
    database: Database = Database()
    lanes: dict[str, Positive] = {}
    guest_tools: Names = ()
    channels: Channels = Channels()
    """Laid over the `channels` of `openclaw.json`, for the keys that OpenClaw would refuse."""
    log_format: Literal["text", "json"] = "text"
    log_level: Literal["debug", "info", "warning", "error"] = "info"
