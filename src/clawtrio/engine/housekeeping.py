"""Keeps one session's context within the window, without making the conversation wait."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable

import trio
from msgspec import Struct, structs

from clawtrio.clock import iso_time
from clawtrio.context.compaction import Plan, needs_compaction, plan_compaction, still_applies
from clawtrio.context.estimate import context_tokens
from clawtrio.context.summary import summary_prompt, with_file_lists
from clawtrio.engine.choices import is_verbose
from clawtrio.engine.core import Compaction, Core, Trigger
from clawtrio.engine.flush import Snapshot, flush_is_due, flush_memory
from clawtrio.engine.summaries import summarise
from clawtrio.engine.supervision import mark_of, unmarked, watched_part
from clawtrio.envelope import Inbound
from clawtrio.errors import ClawtrioError, InvalidRequest, Unavailable
from clawtrio.events import CompactionEnded, CompactionStarted, SessionChanged
from clawtrio.providers.api import OnDelta
from clawtrio.runtimes.api import Job
from clawtrio.storage.api import Claim
from clawtrio.transcript.branch import Branch
from clawtrio.transcript.entries import CompactionEntry
from clawtrio.transcript.file import new_entry_id

log = logging.getLogger("clawtrio.engine")

Spawn = Callable[[Callable[[], Awaitable[None]]], None]


class Compacted(Struct, frozen=True):
    summary: str
    first_kept_entry_id: str
    tokens_before: int
    tokens_after: int


class _Draft(Struct):
    """A summary that waits for a moment between two model calls."""

    snapshot: Snapshot
    trigger: Trigger
    plan: Plan
    summary: str
    from_hook: bool
    result: Compacted | None = None


def take_snapshot(claim: Claim, message: Inbound, job: Job) -> Snapshot:
    branch = structs.replace(claim.branch, items=claim.branch.items.copy())
    return Snapshot(message, job, claim.row, branch, context_tokens(branch, job.overhead_tokens), claim.size_bytes)


class Housekeeping:
    def __init__(self, core: Core, key: str, spawn: Spawn) -> None:
        self._core, self._key, self._spawn = core, key, spawn
        self._settings = core.agent(key).compaction
        self._background: trio.CancelScope | None = None
        self._manual: set[trio.CancelScope] = set()
        self._latest: Snapshot | None = None
        self._summarising: trio.Event | None = None
        self._draft: _Draft | None = None

    def cancel(self) -> None:
        for scope in filter(None, (self._background, *self._manual)):
            scope.cancel()
        self._background = None
        self._discard(self._draft)

    def consider(self, snapshot: Snapshot) -> None:
        """Start a flush, a summary or both in the background, if they are due."""
        self._latest = snapshot
        idle = self._background is None and self._summarising is None and self._draft is None
        if idle and (self._due_for_flush() or self._is_over_threshold(snapshot)):
            scope = self._background = trio.CancelScope()
            self._spawn(lambda: self._work_in_background(scope))

    async def make_room(self, claim: Claim, message: Inbound, job: Job, on_delta: OnDelta) -> bool:
        """Compact for a turn that cannot go on without it. Returns whether the context is smaller."""
        await self._summary_in_progress()
        if await self.commit_draft(claim):
            return True
        if self._background:  # It is flushing or has no lane yet, and a person is waiting.
            self._background.cancel()
            self._background = None
        await self._write_draft(take_snapshot(claim, message, job), "overflow", None, on_delta)
        return await self.commit_draft(claim)

    async def compact_now(self, look: Callable[[], Awaitable[Snapshot]], focus: str | None) -> Compacted | None:
        """None if there was nothing to summarise."""
        with trio.CancelScope() as scope:
            self._manual.add(scope)
            try:
                await self._summary_in_progress()
                if not self._draft:
                    snapshot = await look()
                    if snapshot.branch.compacted_through == len(snapshot.branch.items):
                        return None
                    await self._write_draft(snapshot, "manual", focus)
                return await self._commit_between_runs()
            finally:
                self._manual.discard(scope)
        raise Unavailable("The compaction was stopped, and nothing was changed.")

    async def commit_draft(self, claim: Claim) -> bool:
        """Store the summary that is ready, if its cut is still on the branch. Never call this during a model call."""
        draft = self._draft
        if draft is None or not still_applies(draft.plan, claim.branch):
            self._discard(draft)
            return False
        self._draft = self._latest = None
        plan, job, count = draft.plan, draft.snapshot.job, claim.row.compaction_count + 1
        place = new_entry_id(), claim.branch.cursor, iso_time(self._core.clock())
        cut = plan.first_kept_entry_id, draft.snapshot.tokens
        claim.append(CompactionEntry(*place, draft.summary, *cut, plan.files, draft.from_hook))
        result = Compacted(draft.summary, *cut, context_tokens(claim.branch, job.overhead_tokens))
        stale = dict.fromkeys(("inputTokens", "outputTokens", "cacheRead", "cacheWrite"))
        try:
            await claim.commit({"compactionCount": count, "totalTokens": result.tokens_after, **stale})
            draft.result = result
        finally:
            self._report_end(draft.snapshot, draft.trigger, completed=draft.result is not None)
        self._core.ledger.publish(SessionChanged(self._key, "", "compact"))
        if draft.trigger != "manual" and is_verbose(self._core.agent(self._key), claim.row):
            self._core.ledger.notify(draft.snapshot.message, f"🧹 Auto-compaction complete (count {count}).")
        return True

    def _due_for_flush(self) -> Snapshot | None:
        if (snapshot := self._latest) is None:
            return None
        if mark_of(snapshot.row) == "background" and (watched := watched_part(snapshot.branch)).items:
            snapshot = structs.replace(snapshot, row=unmarked(snapshot.row), branch=watched)
        return snapshot if flush_is_due(self._core, snapshot) else None

    def _is_over_threshold(self, snapshot: Snapshot) -> bool:
        return needs_compaction(snapshot.tokens, self._settings, snapshot.job.models[0].context_window)

    async def _work_in_background(self, scope: trio.CancelScope) -> None:
        try:
            with scope:
                slot = self._core.lanes.slot("housekeeping")
                async with slot:
                    if snapshot := self._due_for_flush():
                        changes = await flush_memory(self._core, snapshot, slot)
                        await trio.lowlevel.checkpoint_if_cancelled()  # The row may be gone, or another session's.
                        await self._core.storage.patch(self._key, changes)
                    # Turns may have ended during the flush, so `_latest` is read again.
                    if self._latest and self._is_over_threshold(self._latest):
                        await self._write_draft(self._latest, "threshold", None)
                await self._commit_between_runs()
        except ClawtrioError as error:
            log.warning("%s was not compacted, and keeps its whole context: %s", self._key, error)
        finally:
            if self._background is scope:
                self._background = None

    async def _commit_between_runs(self) -> Compacted | None:
        """A run that holds the claim meanwhile commits the draft itself, before its next model call."""
        draft = self._draft
        if draft is None:
            return None
        async with self._core.storage.claim(self._key) as claim:
            await self.commit_draft(claim)
        return draft.result

    async def _summary_in_progress(self) -> None:
        while self._summarising is not None:
            await self._summarising.wait()

    async def _write_draft(
        self, snapshot: Snapshot, trigger: Trigger, focus: str | None, on_delta: OnDelta = lambda _: None
    ) -> None:
        await self._summary_in_progress()
        window = snapshot.job.models[0].context_window
        branch = self._up_to_open_run(snapshot.branch)
        plan = plan_compaction(branch, self._settings, window)
        if plan is None and trigger != "threshold":
            plan = plan_compaction(branch, self._settings, window, keep_tokens=0)
        if plan is None or self._draft:
            return
        finished = self._summarising = trio.Event()
        self._core.ledger.publish(CompactionStarted(self._key, _waiting_run(snapshot, trigger), trigger))
        try:
            summary, from_hook = await self._summary_of(plan, snapshot, trigger, focus, on_delta)
            await trio.lowlevel.checkpoint_if_cancelled()
            self._draft = _Draft(snapshot, trigger, plan, with_file_lists(summary, plan.files), from_hook)
        finally:
            self._summarising = None
            finished.set()
            if self._draft is None:
                self._report_end(snapshot, trigger, completed=False)

    def _up_to_open_run(self, branch: Branch) -> Branch:
        """Recovery knows an unfinished run by its entries, so no cut may fall after the last of them."""
        for end in range(len(branch.items), 0, -1):
            if any(run_id in self._core.ledger.open for run_id in branch.items[end - 1].run_ids):
                return structs.replace(branch, items=branch.items[:end])
        return branch

    async def _summary_of(
        self, plan: Plan, snapshot: Snapshot, trigger: Trigger, focus: str | None, on_delta: OnDelta
    ) -> tuple[str, bool]:
        focus = "\n".join(filter(None, (self._settings.custom_instructions, focus))) or None
        compaction = Compaction(
            session_key=self._key,
            trigger=trigger,
            messages=tuple(plan.messages),
            previous_summary=plan.previous_summary,
            tokens_before=snapshot.tokens,
            focus=focus,
        )
        verdict = await self._ask_hook(compaction)
        if verdict is False:
            raise InvalidRequest("The session_before_compact hook vetoed the compaction.")
        if isinstance(verdict, str) and verdict.strip():
            return verdict, True

        def ask(piece: str, so_far: str | None) -> str:
            return summary_prompt(piece, so_far, focus, plan.splits_turn)

        agent, job, so_far = self._core.agent(self._key), snapshot.job, plan.previous_summary
        summary = await summarise(
            self._core, agent, job.models, plan.messages, ask, so_far, on_delta, profile=job.auth_profile
        )
        return summary, False

    async def _ask_hook(self, compaction: Compaction) -> str | bool | None:
        """A hook that fails or hangs is passed over."""
        if hook := self._core.before_compact:
            try:
                with trio.fail_after(self._settings.timeout_seconds):
                    return await hook(compaction)
            except Exception:
                log.exception("The session_before_compact hook failed")
        return None

    def _discard(self, draft: _Draft | None) -> None:
        if draft:
            self._draft = None
            self._report_end(draft.snapshot, draft.trigger, completed=False)

    def _report_end(self, snapshot: Snapshot, trigger: Trigger, completed: bool) -> None:
        run_id = _waiting_run(snapshot, trigger)
        self._core.ledger.publish(CompactionEnded(self._key, run_id, completed, will_retry=completed and bool(run_id)))


def _waiting_run(snapshot: Snapshot, trigger: Trigger) -> str:
    return snapshot.message.run_id if trigger == "overflow" else ""
