"""What all the sessions of one engine share."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Literal

import trio
from msgspec import Struct

from clawtrio.clock import Clock
from clawtrio.config.resolved import Agent, Config
from clawtrio.engine.approvals import Approvals
from clawtrio.engine.delivery import Delivery
from clawtrio.engine.ledger import Ledger
from clawtrio.engine.prompts import SystemPrompts
from clawtrio.envelope import Inbound, Sender
from clawtrio.keys import agent_of, canonical_key
from clawtrio.messages import Message
from clawtrio.providers.models import Models
from clawtrio.queue.lanes import Lanes
from clawtrio.runtimes.choice import Runtimes
from clawtrio.runtimes.meter import Meter
from clawtrio.storage.api import Storage
from clawtrio.tools.toolbox import Toolbox

Trigger = Literal["threshold", "overflow", "manual"]


class Compaction(Struct, frozen=True, kw_only=True):
    """What a `session_before_compact` hook is shown."""

    session_key: str
    trigger: Trigger
    messages: tuple[Message, ...]
    """What the summary will replace."""
    previous_summary: str | None
    tokens_before: int
    focus: str | None


BeforeCompact = Callable[[Compaction], Awaitable[str | bool | None]]
"""Returns None or True to go ahead, False to veto, or the summary to use."""

RightsCheck = Callable[[Inbound], Sender | None]
"""The rights that a message's sender has now. None means that the sender is no longer let in."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Core:
    config: Config
    clock: Clock
    nursery: trio.Nursery
    storage: Storage
    models: Models
    meter: Meter
    runtimes: Runtimes
    toolbox: Toolbox
    prompts: SystemPrompts
    lanes: Lanes
    ledger: Ledger
    approvals: Approvals
    delivery: Delivery
    before_compact: BeforeCompact | None
    started_s: float = field(default_factory=trio.current_time)
    unpaused: trio.Event = field(default_factory=trio.Event)
    rights_checks: dict[str, RightsCheck] = field(default_factory=dict)
    """By the part of a sender's id before the colon."""
    stop_notes: list[trio.Event] = field(default_factory=list)
    """One for each `engine.note_stop` that is under way."""
    channel_debounce_ms: dict[str, int] = field(default_factory=dict)

    def key(self, written: str) -> str:
        """The stored form of a session key. Raises `InvalidRequest` for a bad key or an unknown agent."""
        key = canonical_key(written, self.config.default_agent)
        self.agent(key)
        return key

    def agent(self, key: str) -> Agent:
        return self.config.agent(agent_of(key, self.config.default_agent))
