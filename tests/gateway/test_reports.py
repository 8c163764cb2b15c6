"""What services add to `health` and `status`, and what the tree shows."""

from tests.support.gateway import MAIN, open_served


async def test_status_names_the_heartbeats_that_are_configured(tmp_path):
    async with open_served(tmp_path, {"agents": {"defaults": {"heartbeat": {"every": "2h"}}}}) as served:
        status = await (await served.connect()).call("status")
    assert status["heartbeat"]["agents"] == [
        {"agentId": "main", "enabled": True, "every": "120m", "everyMs": 7_200_000}
    ]


async def test_health_and_status_show_a_channel_that_cannot_start(tmp_path):
    async with open_served(tmp_path, {"channels": {"telegram": {"enabled": True}}}) as served:
        client = await served.connect()
        health, status = await client.call("health"), await client.call("status")
    assert not health["channels"]["telegram"]["connected"]
    assert status["channelSummary"] == [f"Telegram: {health['channels']['telegram']['lastError']}"]


async def test_the_tree_does_not_show_a_silent_reply(tmp_path):
    async with open_served(tmp_path) as served:
        client = await served.connect()
        served.model.steps.append("NO_REPLY")
        await client.ask("a chore")
        tree = await client.call("sessions.tree", key=MAIN)
    assert [entry["preview"] for entry in tree["entries"]] == ["a chore", ""]
