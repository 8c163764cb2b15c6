"""The settings of the listener and of who may connect."""

from typing import Annotated, Literal

from msgspec import Meta

from clawtrio.config.schema import Secret
from clawtrio.config.section import Names, Positive, Section, Switch


class RateLimit(Section, frozen=True):
    max_attempts: Positive = 10
    window_ms: Positive = 60_000
    lockout_ms: Positive = 300_000


class GatewayAuth(Section, frozen=True):
    mode: Literal["none", "token", "password", "trusted-proxy"] | None = None
    token: Secret | None = None
    password: Secret | None = None
    rate_limit: RateLimit = RateLimit()


class Tls(Section, frozen=True):
    enabled: bool = False
    cert_path: str | None = None
    key_path: str | None = None


class ControlUi(Section, frozen=True):
    enabled: bool = True
    allowed_origins: Names = ()
    dangerously_disable_device_auth: bool = False


class Endpoints(Section, frozen=True):
    chat_completions: Switch = Switch()


class Http(Section, frozen=True):
    endpoints: Endpoints = Endpoints()


class GatewaySettings(Section, frozen=True):
    mode: Literal["local", "remote"] = "local"
    """Accepted, and without effect. The `remote` that goes with it is listed as not served."""
    bind: Literal["loopback", "lan", "auto", "tailnet", "custom"] = "loopback"
    custom_bind_host: str | None = None
    port: Annotated[int, Meta(ge=0, le=65_535)] = 18_789
    auth: GatewayAuth = GatewayAuth()
    tls: Tls = Tls()
    control_ui: ControlUi = ControlUi()
    http: Http = Http()
