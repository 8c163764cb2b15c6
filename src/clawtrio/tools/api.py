"""What a tool is, and what it is told about the call."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any, Protocol

from msgspec import Struct

from clawtrio.envelope import Inbound
from clawtrio.messages import Image, Text
from clawtrio.storage.rows import SessionRow

Content = tuple[Text | Image, ...]


class ToolContext(Protocol):
    """The run that calls a tool. A function gets it through a parameter of this type, which the model never sees."""

    @property
    def message(self) -> Inbound:
        """The message that began the run, with its run id, session key, sender and route."""

    @property
    def row(self) -> SessionRow: ...

    @property
    def agent_id(self) -> str: ...

    @property
    def workspace(self) -> Path: ...

    @property
    def tools(self) -> Sequence[Tool]:
        """What the run is offered. Work that a tool hands to another session should be offered no more."""

    def progress(self, text: str) -> None:
        """Show partial output. It also tells the watchdog that the tool is alive."""

    async def approve(self, action: str) -> bool:
        """Ask the owner whether `action` may be done. No answer in time is a no."""

    def waiting(self) -> AbstractAsyncContextManager[None]:
        """Give the run's lane slot back while the tool waits for another session or a person."""


class Tool(Struct, frozen=True, kw_only=True):
    name: str
    description: str
    parameters: dict[str, Any]
    """A JSON Schema."""
    run: Callable[[dict[str, Any], ToolContext], Awaitable[Content]]
    """Takes the arguments as the model gave them. `ToolError` is how it fails."""
    groups: tuple[str, ...] = ()
    """For the tool policy: `fs`, `runtime`, `sessions`, `memory`, `messaging`, `automation`, `mcp`."""
    owner_only: bool = True
    sequential: bool = False
    """Whether a batch with this tool in it runs one call at a time, in the model's order."""
    threaded: bool = False
    """Whether a call runs in a thread. That cannot be stopped, so a cancelled call is reported as abandoned."""
