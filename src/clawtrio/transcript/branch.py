"""The live part of a transcript: what its active branch puts in the model's context."""

from __future__ import annotations

from msgspec import Struct

from clawtrio.transcript.entries import Entry, FileLists
from clawtrio.transcript.messages import Message


class Item(Struct, frozen=True):
    """A message of the context, and the entry that it came from."""

    entry_id: str
    message: Message
    run_ids: tuple[str, ...] = ()


class Branch(Struct):
    items: list[Item] = []
    """In order. After a compaction the first one is its summary."""
    cursor: str | None = None
    """The parent of the next entry."""
    compacted_through: int = 0
    """How many of the items are older than the last compaction, with its summary. Their usage figures are stale."""
    files: FileLists = FileLists()
    """From the last compaction."""

    def apply(self, entry: Entry) -> None:
        """Take in an entry that is being appended below `cursor`, with the same result as reading the file again."""
        raise NotImplementedError
