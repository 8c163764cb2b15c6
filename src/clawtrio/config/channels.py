"""The settings of chat services, and of who may talk through them.

A field that is None is inherited: an account's from its service, a topic's from its group, a group's from `"*"`.
"""

from typing import Annotated, Any, Final, Literal, TypeVar

from msgspec import Meta, Struct, structs

from clawtrio.config.schema import Secret

Names = tuple[str, ...]
DmScope = Literal["main", "per-peer", "per-channel-peer", "per-account-channel-peer"]
DmPolicy = Literal["pairing", "allowlist", "open", "disabled"]
GroupPolicy = Literal["allowlist", "open", "disabled"]
StreamMode = Literal["off", "partial", "block", "progress", "quiet"]

S = TypeVar("S", bound=Struct)

SERVICES: Final = ("telegram", "slack", "discord", "whatsapp", "signal", "imessage", "matrix")
DEFAULT_ACCOUNT: Final = "default"


def overlay(base: S, over: Struct | None) -> S:
    """`base`, with each field that `over` sets."""
    given = structs.asdict(over) if over else {}
    return structs.replace(base, **{name: value for name, value in given.items() if value is not None})


class RoomRules(Struct, frozen=True, rename="camel"):
    enabled: bool | None = None
    allow: bool | None = None
    """An older name for `enabled`."""
    group_policy: GroupPolicy | None = None
    require_mention: bool | None = None
    allow_from: Names | None = None
    users: Names | None = None
    """Another name for `allow_from`."""
    roles: Names | None = None
    agent_id: str | None = None
    system_prompt: str | None = None
    tools: Any = None
    tools_by_sender: Any = None
    """Neither is served, so either one switches off every tool in the room."""


class Room(RoomRules, frozen=True):
    topics: dict[str, RoomRules] | None = None
    channels: dict[str, RoomRules] | None = None
    """Of a Discord server."""


class DirectRules(Struct, frozen=True, rename="camel"):
    enabled: bool = True
    policy: DmPolicy | None = None
    allow_from: Names | None = None


class Streaming(Struct, frozen=True, rename="camel"):
    mode: StreamMode | None = None


class AccountSettings(Struct, frozen=True, rename="camel"):
    enabled: bool | None = None
    dm_policy: DmPolicy | None = None
    allow_from: Names | None = None
    dm: DirectRules | None = None
    group_policy: GroupPolicy | None = None
    group_allow_from: Names | None = None
    allowlist_only: bool | None = None
    require_mention: bool | None = None
    groups: dict[str, Room] | None = None
    rooms: dict[str, Room] | None = None
    channels: dict[str, Room] | None = None
    guilds: dict[str, Room] | None = None
    """Each service has its own word for `groups`."""
    streaming: StreamMode | bool | Streaming | None = None
    block_streaming: bool | None = None
    text_chunk_limit: Annotated[int, Meta(ge=200)] | None = None
    media_max_mb: Annotated[float, Meta(ge=0)] | None = None
    actions: dict[str, Any] | None = None
    api_root: str | None = None
    # Telegram and Slack
    bot_token: Secret | None = None
    token_file: str | None = None
    link_preview: bool | None = None
    app_token: Secret | None = None
    # Discord
    token: Secret | None = None
    # Matrix and WhatsApp
    access_token: Secret | None = None
    homeserver: str | None = None
    auto_join: Literal["off", "allowlist", "always"] | None = None
    auto_join_allowlist: Names | None = None
    phone_number_id: str | None = None
    app_secret: Secret | None = None
    verify_token: Secret | None = None
    # Signal
    account: str | None = None
    http_url: str | None = None
    http_host: str | None = None
    http_port: int | None = None
    ignore_attachments: bool | None = None
    # iMessage
    cli_path: str | None = None
    db_path: str | None = None
    include_attachments: bool | None = None
    attachment_roots: Names | None = None


class ServiceSettings(AccountSettings, frozen=True):
    accounts: dict[str, AccountSettings] | None = None
    default_account: str | None = None


class ChannelDefaults(Struct, frozen=True, rename="camel"):
    group_policy: GroupPolicy | None = None


class Channels(Struct, frozen=True, rename="camel"):
    defaults: ChannelDefaults | None = None
    telegram: ServiceSettings | None = None
    slack: ServiceSettings | None = None
    discord: ServiceSettings | None = None
    whatsapp: ServiceSettings | None = None
    signal: ServiceSettings | None = None
    imessage: ServiceSettings | None = None
    matrix: ServiceSettings | None = None


class GroupChat(Struct, frozen=True, rename="camel"):
    mention_patterns: Names | None = None


class BoundPeer(Struct, frozen=True, rename="camel"):
    kind: Literal["direct", "dm", "group", "channel"]
    id: str


class BindingMatch(Struct, frozen=True, rename="camel"):
    channel: str
    account_id: str = DEFAULT_ACCOUNT
    peer: BoundPeer | None = None
    guild_id: str | None = None
    team_id: str | None = None
    roles: Names = ()


class BoundSession(Struct, frozen=True, rename="camel"):
    dm_scope: DmScope | None = None


class Binding(Struct, frozen=True, rename="camel"):
    agent_id: str
    match: BindingMatch
    type: str = "route"
    session: BoundSession = BoundSession()
