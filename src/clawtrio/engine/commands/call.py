"""What a command is, and what it is given."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Struct

from clawtrio.config.resolved import Agent
from clawtrio.engine.core import Core
from clawtrio.engine.session import Session
from clawtrio.engine.sessions import Sessions
from clawtrio.envelope import Inbound
from clawtrio.keys import chat_type, is_common
from clawtrio.storage.rows import SessionRow

Access = Literal["anyone", "owner", "admin"]


@dataclass(frozen=True, slots=True)
class Call:
    core: Core
    sessions: Sessions
    session: Session
    message: Inbound
    arguments: str
    row: SessionRow | None

    @property
    def agent(self) -> Agent:
        return self.core.agent(self.session.key)

    async def choose(self, **choices: Any) -> SessionRow:
        return await self.sessions.patch(self.session.key, choices)


class Forward(Struct, frozen=True):
    """A command's result that is no reply: this text goes on to the model, under the same run id."""

    text: str


class Command(Struct, frozen=True):
    name: str
    arguments: str
    description: str
    run: Callable[[Call], Awaitable[str | Forward]]
    access: Access = "owner"
    in_own_chat: bool = False
    """Whether a guest may use it too, in a direct session that nobody shares."""
    aliases: tuple[str, ...] = ()
    slow: bool = False
    """Whether later messages go ahead while it runs."""

    def is_open_to(self, message: Inbound) -> bool:
        sender, key = message.sender, message.session_key
        alone = bool(message.route.to) and chat_type(key) == "direct" and not is_common(key)
        by_rights = {"anyone": True, "owner": sender.owner, "admin": sender.admin}[self.access]
        return by_rights or (self.in_own_chat and alone)
