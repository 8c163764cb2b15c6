import pytest
import trio

from clawtrio.engine.cluster import sessions
from tests.support.postgres import LONG_LEASE_S, until
from tests.support.world import World


class Cluster:
    """Engines on one database, in this process. Each has its own state directory and its own scripted model."""

    def __init__(self, folder, url, nursery):
        self.url, self.nodes = url, []
        self._folder, self.nursery = folder, nursery

    async def add(self, config=None, lease_s=LONG_LEASE_S, **options):
        node = World(self._folder / f"node{len(self.nodes)}", self.nursery)
        self.nodes.append(node)
        config = {"messages": {"queue": {"debounceMs": 0}}, **(config or {})}
        config["clawtrio"] = {**config.get("clawtrio", {}), "database": {"leaseSeconds": lease_s}}
        await node.start(config, **{"database_url": self.url, **options})
        return node

    async def pair(self, config=None, **options):
        one, two = await self.add(config, **options), await self.add(config, **options)
        await until(lambda: one.engine._node.peers)
        return one, two


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    """On a slow machine a history would otherwise come without the turn that runs on another node."""
    monkeypatch.setattr(sessions, "HISTORY_PATIENCE_S", 60)


@pytest.fixture
async def cluster(tmp_path, database_url, nursery):
    cluster = Cluster(tmp_path, database_url, nursery)
    yield cluster
    with trio.CancelScope(shield=True):
        for node in cluster.nodes:
            await node.stop()
