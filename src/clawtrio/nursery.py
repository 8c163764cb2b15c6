"""A nursery for the background tasks of a context manager."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio


@asynccontextmanager
async def open_plain_nursery() -> AsyncIterator[trio.Nursery]:
    """A nursery that cancels its tasks when the body ends, and raises a lone exception as it is, not in a group."""
    try:
        async with trio.open_nursery() as nursery:
            try:
                yield nursery
            finally:
                nursery.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        # Beside a real error, the cancellations that an outer scope caused say nothing, and that scope stays cancelled.
        errors = [error for error in group.exceptions if not isinstance(error, trio.Cancelled)] or group.exceptions[:1]
        if len(errors) > 1:
            raise
        lone = errors[0]
    else:
        return
    context = lone.__context__
    try:
        raise lone
    finally:
        lone.__context__ = context  # Raising it again would put whatever is being handled in the place of its own.
