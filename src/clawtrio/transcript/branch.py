"""The live part of a transcript: what its active branch puts in the model's context."""

from __future__ import annotations

from msgspec import Struct

from clawtrio.errors import InvalidRequest
from clawtrio.messages import Message
from clawtrio.transcript import lenient_json
from clawtrio.transcript.decoding import coerce, typed_message
from clawtrio.transcript.entries import CompactionEntry, Entry, FileLists
from clawtrio.transcript.scanner import BEST_ISA, COMPACTION, DAMAGED, MAX_LINE_BYTES, Isa, Line, index_lines
from clawtrio.transcript.source import Source
from clawtrio.transcript.tree import Tree


class Item(Struct, frozen=True):
    """A message of the context, and the entry that it came from."""

    entry_id: str
    message: Message
    run_ids: tuple[str, ...] = ()
    size_bytes: int = 0
    """Of its stored line."""


class Branch(Struct):
    items: list[Item] = []
    """In order. After a compaction the first one is its summary."""
    cursor: str | None = None
    """The parent of the next entry: the leaf, and never a marker or a side entry that follows it."""
    compacted_through: int = 0
    """How many of the items are older than the last compaction, with its summary. Their usage figures are stale."""
    files: FileLists = FileLists()
    """From the last compaction."""
    size_bytes: int = 0
    """Of the items, as they are stored."""
    unseen: tuple[tuple[str, int], ...] = ()
    """Live entries that are not an item in their place, each with the index of the next item. A cut may name one."""
    damaged_lines: int = 0
    """How many entries of the context could not be read."""

    def apply(self, entry: Entry) -> None:
        """Take in an entry that is being appended below `cursor`, with the same result as reading the file again.

        A compaction cannot bring back what an earlier one cut: it keeps nothing unless its first kept entry is live.
        Raises `InvalidRequest`, and changes nothing, if the entry is too long to be read again.
        """
        [line] = index_lines(lenient_json.encode(entry))
        if len(line.raw) > MAX_LINE_BYTES:
            raise InvalidRequest(f"An entry of a transcript may take {MAX_LINE_BYTES >> 20} MiB at most.")
        if isinstance(entry, CompactionEntry):
            self._cut_before(entry.first_kept_entry_id)
            self._summarise(line)
        else:
            self._extend([line])

    def _extend(self, lines: list[Line]) -> None:
        unseen = []
        for line in lines:
            if line.kind == DAMAGED or line.id is None:
                self.damaged_lines += line.kind == DAMAGED
                continue
            self.cursor = line.id
            if line.kind != COMPACTION and (stored := typed_message(line)):
                self.items.append(Item(line.id, stored.message, stored.run_ids, len(line.raw)))
                self.size_bytes += len(line.raw)
            else:
                unseen.append((line.id, len(self.items)))
        self.unseen += tuple(unseen)

    def _cut_before(self, first_id: str) -> None:
        """Drop everything before an entry, and so any summary."""
        # An item comes after the unseen entries that have its index.
        places = [(entry_id, index, rank) for rank, (entry_id, index) in enumerate(self.unseen)]
        places += [(item.entry_id, index, len(self.unseen)) for index, item in enumerate(self.items)]
        cut = next((place[1:] for place in places if place[0] == first_id), (len(self.items), len(self.unseen)))
        self.items = self.items[cut[0] :]
        self.unseen = tuple((place[0], place[1] - cut[0]) for place in places[: len(self.unseen)] if place[1:] >= cut)
        self.size_bytes = sum(item.size_bytes for item in self.items)

    def _summarise(self, compaction: Line) -> None:
        """Put a compaction's summary in front of the items, which are what it keeps."""
        self._extend([compaction])
        summary = typed_message(compaction)
        assert summary is not None
        assert compaction.id is not None
        self.items = [Item(compaction.id, summary.message, (), len(compaction.raw)), *self.items]
        self.unseen = tuple((entry_id, index + 1) for entry_id, index in self.unseen)
        self.size_bytes += len(compaction.raw)
        self.compacted_through = len(self.items)
        self.files = coerce(compaction.fields().get("details"), FileLists)


def read_branch(source: Source, at: str | None = None, *, isa: Isa = BEST_ISA) -> Branch:
    """The context at the leaf, or at an earlier entry. Raises `InvalidRequest` if there is no entry `at`."""
    tree = Tree(source, isa)
    lines, compaction = tree.live(tree.tip(at))
    branch = Branch()
    if compaction:
        place = lines.index(compaction)
        branch._extend(lines[:place])
        branch._summarise(compaction)
        lines = lines[place + 1 :]
    branch._extend(lines)
    return branch
