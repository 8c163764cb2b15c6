"""`engine.nodes`: for work that must happen once, or everywhere, when several engines share a database.

This is the version for an engine that is alone, in which all of it comes to nothing. `cluster/nodes.py` has the other.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Nodes:
    """A function that is shared takes arguments by position, and its annotations say how they travel as JSON.

    Every node must share it under the same name.
    """

    are_several = False
    """Whether there can be other nodes."""

    def duty(
        self, name: str, opened: Callable[[], AbstractAsyncContextManager[None]]
    ) -> AbstractAsyncContextManager[None]:
        """Among the nodes that are inside this block, have one at a time inside `opened()`."""
        return opened()

    def on_duty(self, duty: str, name: str, function: Callable[P, Awaitable[T]]) -> Callable[P, Awaitable[T]]:
        """A function that calls `function` on the node that has the duty."""
        return function

    def everywhere(self, name: str, function: Callable[P, None]) -> Callable[P, None]:
        """A function that calls `function` here, and soon after on the other nodes that are in touch."""
        return function
