"""The storage interface. Every write is durable when it returns, and raises `StorageError` when it is not.

A write that has begun is not cancelled: it finishes or fails, so the caller always knows which.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar

from clawtrio.envelope import Inbound, Outcome, Outgoing
from clawtrio.storage.rows import RowChanges, RowPage, RowQuery, SessionRow
from clawtrio.transcript.branch import Branch
from clawtrio.transcript.entries import Entry
from clawtrio.transcript.history import HistoryPage
from clawtrio.transcript.source import Source
from clawtrio.transcript.texts import BranchPoint

if TYPE_CHECKING:
    from clawtrio.transcript.usage import UsageTotals

T = TypeVar("T")


class Claim(Protocol):
    """The sole right to write one session's transcript. Two keys that name one transcript wait for each other."""

    @property
    def row(self) -> SessionRow:
        """Always the latest, with what `Storage.patch` and hand edits have changed. `session_id` stays as claimed."""

    @property
    def branch(self) -> Branch:
        """With the entries that are not committed yet."""

    @property
    def size_bytes(self) -> int:
        """Of the whole stored transcript."""

    @property
    def unsaved(self) -> Sequence[Entry]:
        """What has been appended and is not known to be on disk."""

    def append(self, entry: Entry) -> None:
        """Add an entry below `branch.cursor`. It is lost unless `commit` follows."""

    async def commit(
        self, changes: RowChanges | None = None, outcomes: Sequence[Outcome] = (), outbox: Sequence[Outgoing] = ()
    ) -> None:
        """Sync the appended entries, and then write the rest as one transaction.

        After a failure the entries stay in `unsaved`, and the next commit writes each of them exactly once.
        """

    async def restart(self, fields: RowChanges) -> None:
        """Replace the row by `fields` and a new session id, and archive the transcript as `.reset.<time>`."""

    async def delete(self) -> list[Path]:
        """Remove the row, and archive the transcript as `.deleted.<time>`. Returns the archives."""

    async def branch_at(self, entry_id: str) -> Branch:
        """The context as it was at an earlier entry. Raises `InvalidRequest` if there is no such entry."""

    def move_to(self, branch: Branch) -> None:
        """Continue from a result of `branch_at`. The move is stored with the next entry."""

    async def adopt(self, parent: SessionRow, entry_id: str | None) -> None:
        """Begin this empty transcript with the context of another session, at its leaf or at one of its entries."""


class Records(Protocol):
    """Small JSON values by kind and id, for the layers above: devices, cron jobs, channel offsets, spend."""

    async def get(self, kind: str, record_id: str) -> Any | None: ...
    async def all(self, kind: str) -> dict[str, Any]: ...
    async def put(self, kind: str, record_id: str, value: Any) -> None:
        """`value` is anything that msgspec can encode. None removes the record."""

    async def update(self, kind: str, record_id: str, change: Callable[[Any | None], Any]) -> Any:
        """Store and return what `change` makes of a record, with no write in between. It may be called again."""

    def watch(self, kind: str, reload: Callable[[], Awaitable[None]]) -> None:
        """For whoever keeps records in memory: have `reload` called soon after another node has changed one."""


class Storage(Protocol):
    @property
    def records(self) -> Records: ...

    # Turns

    async def accept(self, message: Inbound) -> Inbound | Outcome | None:
        """Journal a message and return None. If its run id is known, write nothing and return what is held for it."""

    async def amend(self, message: Inbound) -> None:
        """Replace the pending message that has this one's run id."""

    async def settle(self, outcomes: Sequence[Outcome], outbox: Sequence[Outgoing] = ()) -> None:
        """End messages that never reached a transcript. The first outcome of a run id is the one that stands.

        Call it again after a `StorageError`. Outcomes that a full disk refused still take effect at the next start.
        """

    async def pending(self) -> list[Inbound]:
        """Every message without an outcome, in the order of acceptance."""

    async def turn(self, run_id: str) -> Inbound | Outcome | None: ...

    async def outcomes(self, session_key: str | None, limit: int) -> list[Outcome]:
        """The latest first."""

    # Replies to channels

    async def outbox(self) -> list[Outgoing]:
        """Everything not yet delivered, the oldest first."""

    async def delivered(self, outgoing_id: str) -> None: ...

    # Sessions

    def claim(self, key: str, fields: RowChanges | None = None) -> AbstractAsyncContextManager[Claim]:
        """Wait for a session's transcript, first come first served. A new session begins with `fields`.

        Leaving the block discards what was not committed.
        """

    async def row(self, key: str) -> SessionRow | None: ...

    async def rows(self, query: RowQuery) -> RowPage: ...

    async def patch(self, key: str, changes: RowChanges) -> SessionRow:
        """Change fields of a row, claimed or not, creating it if need be."""

    async def history(self, row: SessionRow, limit: int, before: str | None = None) -> HistoryPage:
        """A page of the active branch, compacted parts included, read from the tail."""

    async def tree(self, row: SessionRow, limit: int) -> list[BranchPoint]:
        """The latest places where a transcript branches."""

    async def read(self, row: SessionRow, reader: Callable[[Source], T]) -> T:
        """Run `reader` in a thread, on a session's transcript."""

    async def transcripts_of(self, row: SessionRow) -> dict[str, str]:
        """Paths to read on this machine, by session id: a session's transcript, and those from before its resets."""

    async def transcripts(self) -> dict[str, str]:
        """The same of all sessions, as each path with its session's key. A deleted session has none."""

    async def usage_by_agent(self) -> dict[str, UsageTotals]:
        """Of all transcripts and archives. Agents that share a folder are counted once, under the first of them."""

    async def usage(self, row: SessionRow) -> UsageTotals:
        """The tokens and cost of every model call in a session's transcript."""

    def watch_rows(self, on_change: Callable[[str, Literal["patch", "delete"]], None]) -> None:
        """Have `on_change` called with the key of each row that is edited from outside."""
