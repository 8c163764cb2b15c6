import pytest
import trio

from tests.support.world import World


class Cluster:
    """Engines on one database, in this process. Each has its own state directory and its own scripted model."""

    def __init__(self, folder, url, nursery):
        self.url, self.nodes = url, []
        self._folder, self._nursery = folder, nursery

    async def add(self, config=None, lease_s=10, **options):
        node = World(self._folder / f"node{len(self.nodes)}", self._nursery)
        self.nodes.append(node)
        config = {"messages": {"queue": {"debounceMs": 0}}, **(config or {})}
        config["clawtrio"] = {**config.get("clawtrio", {}), "database": {"leaseSeconds": lease_s}}
        await node.start(config, **{"database_url": self.url, **options})
        return node

    async def pair(self, config=None, **options):
        return await self.add(config, **options), await self.add(config, **options)


@pytest.fixture
async def cluster(tmp_path, database_url, nursery):
    cluster = Cluster(tmp_path, database_url, nursery)
    yield cluster
    with trio.CancelScope(shield=True):
        for node in cluster.nodes:
            await node.stop()
