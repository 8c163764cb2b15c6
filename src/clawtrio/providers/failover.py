"""Decides when to try a model again, and remembers which models and keys to leave alone for a while. No I/O."""

from __future__ import annotations

from typing import Final, NamedTuple

from clawtrio.errors import ModelError, ModelFault
from clawtrio.providers.api import Model
from clawtrio.providers.credentials import Key

RETRY_DELAYS_S: Final[dict[ModelFault, tuple[float, ...]]] = {
    "rate_limit": (1, 4),
    "overloaded": (0.5, 2),
    "network": (0.25, 2),
    "timeout": (0.5,),
    "unknown": (0.5,),
}
LONGEST_WAIT_S: Final = 60
LONGEST_WAIT_WITH_FALLBACK_S: Final = 10
COOLDOWNS_S: Final = (30, 60, 300)
REFUSALS_BEFORE_PAUSE: Final = 3
PAUSE_S: Final = 30

KEY_FAULTS: Final = ("auth", "billing", "rate_limit", "overloaded")
"""Another key for the same model may do better."""


class Route(NamedTuple):
    model: Model
    key: Key

    @property
    def name(self) -> tuple[str, Key]:
        return self.model.ref, self.key


def retry_delay_s(error: ModelError, failures: int, *, has_other_key: bool, has_fallback: bool) -> float | None:
    """How long to wait before the same route is tried again after this many failures, or None to move on."""
    delays = RETRY_DELAYS_S.get(error.fault, ())
    if failures > len(delays):
        return None
    if (has_other_key and error.fault in KEY_FAULTS) or (has_fallback and error.fault == "timeout"):
        return None
    delay = max(delays[failures - 1], error.retry_after_s or 0)
    return delay if delay <= (LONGEST_WAIT_WITH_FALLBACK_S if has_fallback else LONGEST_WAIT_S) else None


class Trouble(NamedTuple):
    error: ModelError
    streak: int
    """Requests in a row that ended in this fault."""
    avoid_until: float
    """Other routes go first until then."""
    closed_until: float
    """No request is sent until then. It is never far off, so that a repaired account is soon noticed."""


class Health:
    """It is keyed by the secret itself, so a new key starts with a clean record."""

    MAX_RECORDS: Final = 1000

    def __init__(self) -> None:
        self._troubles: dict[tuple[str, Key], Trouble] = {}

    def trouble(self, route: Route) -> Trouble | None:
        return self._troubles.get(route.name)

    def best_first(self, routes: list[Route], now: float) -> list[Route]:
        if not self._troubles:
            return routes
        return sorted(routes, key=lambda route: (found := self.trouble(route)) is not None and found.avoid_until > now)

    def succeeded(self, route: Route) -> None:
        self._troubles.pop(route.name, None)

    def failed(self, route: Route, error: ModelError, now: float) -> None:
        if error.fault in ("bad_request", "unknown"):  # One conversation's trouble must not divert the others.
            return
        last = self._troubles.pop(route.name, None)
        streak = last.streak + 1 if last and last.error.fault == error.fault else 1
        closed_s = min(error.retry_after_s or 0, COOLDOWNS_S[-1])
        if error.fault in ("auth", "billing") and streak >= REFUSALS_BEFORE_PAUSE:
            closed_s = PAUSE_S
        avoid_s = max(COOLDOWNS_S[min(streak, len(COOLDOWNS_S)) - 1], closed_s)
        self._troubles[route.name] = Trouble(error, streak, now + avoid_s, now + closed_s)
        if len(self._troubles) > self.MAX_RECORDS:
            del self._troubles[next(iter(self._troubles))]
