"""Outcomes and replies, as the function `settle` takes them."""

from __future__ import annotations

from collections.abc import Sequence

from clawtrio.envelope import Outcome, Outgoing
from clawtrio.storage.local.turns import encode


def endings(outcomes: Sequence[Outcome], outbox: Sequence[Outgoing]) -> tuple[str, str] | tuple[None, None]:
    if not (outcomes or outbox):
        return None, None
    ended = [(each.run_id, each.session_key, each.ended_at, encode(each).decode()) for each in outcomes]
    replies = [(each.id, each.route.channel.replace("\0", "\ufffd"), encode(each).decode()) for each in outbox]
    return encode(ended).decode(), encode(replies).decode()
