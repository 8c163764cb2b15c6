"""Limits on what model calls may cost. Every call passes here, summaries and memory flushes too."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import date

from clawtrio.clock import Clock
from clawtrio.errors import LimitReached
from clawtrio.messages import AssistantMessage
from clawtrio.providers.api import Model, OnDelta, Request
from clawtrio.providers.models import Models
from clawtrio.storage.api import Records


class Meter:
    """A limit is checked before each call, so the call that crosses it is finished and paid for."""

    def __init__(
        self, models: Models, records: Records, clock: Clock, per_run_usd: float | None, per_day_usd: float | None
    ) -> None:
        self._models, self._records, self._clock = models, records, clock
        self._per_run_usd, self._per_day_usd = per_run_usd, per_day_usd
        self._spent_usd: dict[str, float] = {}  # One item: the last day on which anything was spent.

    async def load(self) -> None:
        if self._per_day_usd is not None:
            self._records.watch("spend", self._read_spend)
            await self._read_spend()

    async def _read_spend(self) -> None:
        self._spent_usd = await self._records.get("spend", "day") or {}

    def check_run(self, spent_usd: float) -> None:
        if self._per_run_usd is not None and spent_usd >= self._per_run_usd:
            raise LimitReached(f"This run cost ${spent_usd:.2f}, and spend.perRunUsd is ${self._per_run_usd:.2f}.")

    async def complete(
        self,
        models: Sequence[Model],
        request: Request,
        on_delta: OnDelta,
        *,
        on_retry: Callable[[], None] | None = None,
        profile: str | None = None,
    ) -> AssistantMessage:
        self.check_day()
        answer = await self._models.complete(models, request, on_delta, on_retry=on_retry, profile=profile)
        await self.count(answer.usage.cost.total)
        return answer

    def check_day(self, uncounted_usd: float = 0.0) -> None:
        limit_usd = self._per_day_usd
        if limit_usd is not None and (spent_usd := self._spent_today_usd() + uncounted_usd) >= limit_usd:
            raise LimitReached(f"Today's model calls cost ${spent_usd:.2f}, and spend.perDayUsd is ${limit_usd:.2f}.")

    def budget_usd(self) -> float | None:
        """What a run that begins now may cost."""
        left_today = None if self._per_day_usd is None else self._per_day_usd - self._spent_today_usd()
        return min((limit for limit in (self._per_run_usd, left_today) if limit is not None), default=None)

    async def count(self, cost_usd: float) -> None:
        if self._per_day_usd is not None and cost_usd:
            today = self._today()

            def add(spent_usd: dict[str, float] | None) -> dict[str, float]:
                return {today: (spent_usd or {}).get(today, 0.0) + cost_usd}

            self._spent_usd = add(self._spent_usd)  # It counts even if it cannot be stored.
            self._spent_usd = await self._records.update("spend", "day", add)

    def _spent_today_usd(self) -> float:
        return self._spent_usd.get(self._today(), 0.0)

    def _today(self) -> str:
        return date.fromtimestamp(self._clock() / 1000).isoformat()


def out_of_steps(max_steps: int) -> LimitReached:
    return LimitReached(f"Stopped after {max_steps} model calls without an answer (the maxSteps setting).")
