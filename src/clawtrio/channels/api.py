"""What a chat service implements, and what it is given.

A channel only translates. Who may talk, sessions, typing, drafts, splitting, retries and reconnecting are done for it.
"""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol

from msgspec import Struct

from clawtrio.config.channels import AccountSettings
from clawtrio.config.resolved import Config
from clawtrio.envelope import Route
from clawtrio.errors import DeliveryError
from clawtrio.http import HttpClient
from clawtrio.storage.api import Records


class File(Struct, frozen=True):
    """An attachment. It is fetched only if its sender is let in."""

    ref: str
    """Whatever the channel's `fetch` needs."""
    name: str | None = None
    mime_type: str | None = None


class Incoming(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A message from a person. Ids are as the service spells them."""

    id: str
    """Unique within its chat, and the same each time that the service delivers it."""
    chat: str
    sender: str
    text: str = ""
    kind: Literal["direct", "group", "channel"] = "direct"
    thread: str | None = None
    to: str | None = None
    """Where the answer goes, if that is spelled otherwise than `chat`."""
    mentioned: bool = False
    """Whether it names the bot, or answers one of the bot's messages."""
    files: tuple[File, ...] = ()
    sender_name: str | None = None
    aliases: tuple[str, ...] = ()
    """Other names by which an allow list may mean this sender here. Never one that the sender can choose."""
    roles: tuple[str, ...] = ()
    space: str | None = None
    """The Discord server or Slack workspace."""
    title: str | None = None


class Span(Struct, frozen=True):
    """A style on a stretch of text, counted in UTF-16 units."""

    style: str
    start: int
    length: int
    detail: str = ""
    """A link's address, or a code block's language."""


class Part(Struct, frozen=True):
    """One message, in a service's format and within its length limit."""

    text: str
    spans: tuple[Span, ...] = ()
    html: str = ""


class Upload(Struct, frozen=True):
    """A file to send."""

    name: str
    """Only letters, digits and `_.-`."""
    mime_type: str
    data: bytes
    path: Path


class WebRequest(Struct, frozen=True):
    method: str
    query: str
    headers: Mapping[str, str]
    body: bytes


class Link(Protocol):
    """A channel's side of the shared layer."""

    id: str
    """Of the account."""
    settings: AccountSettings
    config: Config
    http: HttpClient
    records: Records

    def require(self, key: str, value: str | None, variable: str | None = None) -> str:
        """A setting's value, else that of an environment variable. Raises `ConfigError` if there is neither."""

    def connected(self) -> None: ...

    async def receive(self, message: Incoming) -> bool:
        """Returns once the message is on disk, or False if it is not to be answered. Acknowledge it only then."""

    def skipping_malformed(self) -> AbstractContextManager[None]:
        """Around the reading of one event, so that an odd one, or one from a chat that is gone, blocks no other."""

    async def recall(self) -> Any:
        """What `remember` last stored, also before a restart."""

    async def remember(self, position: object) -> None: ...

    def undelivered(self, route: Route, why: str) -> None:
        """Show in the status that a chat cannot be reached."""


class Channel(ABC):
    """One account on a chat service. Its methods fail with `DeliveryError`."""

    name: ClassVar[str]
    limit: ClassVar[int] = 4000
    """The UTF-16 units in one message."""
    limit_bytes: ClassVar[int] = sys.maxsize
    """For a service that counts UTF-8 instead."""
    limit_spans: ClassVar[int] = sys.maxsize
    can_edit: ClassVar[bool] = False
    """Whether `edit` and `delete` are implemented, which drafts need."""
    typing_lasts_s: ClassVar[float] = 5
    debounce_ms: ClassVar[int | None] = None
    thread_word: ClassVar[str] = "thread"
    """In the session keys of a group's threads."""

    def __init__(self, link: Link) -> None:
        self.link = link

    @abstractmethod
    async def listen(self) -> None:
        """Connect, call `link.connected()`, and pass messages to `link.receive`. When it ends it is called again."""

    @abstractmethod
    async def send(self, route: Route, part: Part, key: str) -> str:
        """Returns the new message's id. A second try has the same `key`, for a service that can ignore a repeat."""

    async def send_file(self, route: Route, file: Upload) -> None:
        raise DeliveryError("this channel cannot send files", permanent=True)

    def edit_every_s(self, route: Route) -> float:
        """The pause between two states of a draft."""
        return 1.5

    async def edit(self, route: Route, message_id: str, part: Part) -> None:
        raise NotImplementedError

    async def delete(self, route: Route, message_id: str) -> None:
        raise NotImplementedError

    async def typing(self, route: Route) -> None:  # noqa: B027 (not every service has it)
        """Show that an answer is on its way, for `typing_lasts_s`."""

    async def stop_typing(self, route: Route) -> None:  # noqa: B027
        """For a service on which a message does not end it."""

    async def fetch(self, file: File, max_bytes: int) -> bytes:
        raise DeliveryError("this channel cannot fetch files")

    async def webhook(self, request: WebRequest) -> tuple[int, bytes]:
        """The status and body with which to answer a request from the service."""
        return 404, b""

    def format(self, markdown: str) -> Part:
        """Runs in a worker thread."""
        return Part(markdown)

    def normal_id(self, written: str) -> str:
        """One spelling for all the ways in which people write a sender's id. `written` is in lower case."""
        return written
