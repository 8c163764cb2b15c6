"""The way from the event loop to the disk."""

from __future__ import annotations

import sqlite3
from collections.abc import Callable
from typing import TypeVar

import trio

from clawtrio.storage.local import disk

T = TypeVar("T")


async def on_disk(work: Callable[..., T], *args: object) -> T:
    """Do blocking work in a thread. Once begun it is not cancelled, and the disk's faults are `StorageError`."""
    try:
        return await trio.to_thread.run_sync(work, *args)
    except (OSError, sqlite3.Error) as error:
        raise disk.refusal(error) from error
