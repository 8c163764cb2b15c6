"""Removes what has expired. Every node does, since doing it twice does no harm."""

from __future__ import annotations

import logging
from contextlib import suppress
from functools import partial
from typing import Final

import trio

from clawtrio.errors import Unavailable
from clawtrio.storage.local.upkeep import DAY_MS, ONE_OFF_RUNS, beyond_limits, forget_deleted
from clawtrio.storage.postgres.claims import Claims
from clawtrio.storage.postgres.mirror import Mirror
from clawtrio.storage.postgres.node import LeaseLost, Node

log = logging.getLogger("clawtrio.storage")

_EXPIRE_OUTCOMES: Final = """
DELETE FROM outcomes WHERE seq IN (SELECT seq FROM outcomes ORDER BY seq LIMIT 1000) AND ended_at < $1 RETURNING 1
"""
_EXPIRE_RUNS: Final = """
DELETE FROM sessions WHERE updated_at BETWEEN 1 AND $1 AND key LIKE ANY (string_to_array($2, ' '))
    AND NOT EXISTS (SELECT FROM leases WHERE name = key)
"""
_OLDEST_FIRST: Final = """
SELECT key, updated_at, position('"pinnedAt":'::bytea IN body) FROM sessions WHERE store = $1 ORDER BY updated_at
"""


async def sweep(node: Node, claims: Claims, mirror: Mirror) -> None:
    config, now, database = claims.folders.config, claims.clock(), node.database
    expired = now - int(config.own.outcome_retention_days * DAY_MS)
    while await database.ask(_EXPIRE_OUTCOMES, expired):
        await trio.lowlevel.checkpoint()
    await database.ask(_EXPIRE_RUNS, expired, " ".join(ONE_OFF_RUNS).replace("*", "%").replace("?", "_"))
    await database.ask("DELETE FROM parcels WHERE sent_at < now() - interval '1 minute'")
    await mirror.remove_deleted()
    await forget_deleted(config.own_dir, partial(mirror.of_all, fill=False))
    if (rules := config.session.maintenance) is None:
        return
    for store in set(claims.folders.stores.values()):
        before = now - int(rules.prune_after.total_seconds() * 1000)
        rows = await database.ask(_OLDEST_FIRST, store)
        doomed = await trio.to_thread.run_sync(beyond_limits, rows, before, rules.max_entries)
        if doomed and rules.mode == "warn":
            log.warning("session.maintenance would remove %d sessions of agent %s.", len(doomed), store)
            continue
        for key, updated_at in doomed:
            with suppress(Unavailable, LeaseLost), node.term.scope():  # A session that is in use stays.
                await _remove_if_idle(claims, key, updated_at)


async def _remove_if_idle(claims: Claims, key: str, updated_at: int) -> None:
    if not claims.leases.get(key):
        async with claims.leases.holding(key) as lease:
            if lease.row and lease.row.updated_at == updated_at:
                async with claims.claim(key) as claim:
                    await claim.delete()
