"""How a request names its session."""

from __future__ import annotations

from clawtrio.engine.engine import Engine
from clawtrio.errors import InvalidRequest
from clawtrio.gateway.protocol import Params
from clawtrio.keys import agent_of, canonical_key


def full_key(engine: Engine, key: str | None, agent_id: str | None) -> str:
    """A short key belongs to `agent_id`, and no key means that agent's main session."""
    if not agent_id:
        return engine.sessions.key(key or "")
    agent = engine.config.agent(agent_id).id
    key = engine.sessions.key(canonical_key(key or "", agent))
    if agent_of(key, agent) != agent:
        raise InvalidRequest(f"The session {key} does not belong to the agent {agent}.")
    return key


async def key_by(engine: Engine, field: str, value: str) -> str:
    """The one session whose `sessionId` or `label` is `value`."""
    rows = (await engine.sessions.page(search=value, limit=1000)).rows
    found = [row.key for row in rows if row.stored.get(field) == value]
    if len(found) != 1:
        raise InvalidRequest(f"{'More than one' if found else 'No'} session has the {field} {value[:100]!r}.")
    return found[0]


class Keyed(Params, frozen=True, kw_only=True):
    key: str
    agent_id: str | None = None

    def full(self, engine: Engine) -> str:
        return full_key(engine, self.key, self.agent_id)
