from zoneinfo import ZoneInfo

import pytest

from clawtrio.errors import InvalidRequest

TOOLS = {
    "read": ("fs",),
    "write": ("fs",),
    "exec": ("runtime",),
    "memory_get": ("memory",),
    "sessions_spawn": ("sessions",),
    "message": ("messaging",),
    "Lookup": (),
}
ALL = set(TOOLS)


def test_with_no_list_there_is_one_agent(load, tmp_path):
    config = load({"agents": {"defaults": {"model": " p/m ", "maxConcurrent": 9}}})
    agent = config.agent(config.default_agent)
    assert (agent.id, agent.model, agent.fallbacks, agent.timezone) == ("main", "p/m", (), None)
    assert (agent.workspace, agent.workspace_access) == (tmp_path / "workspace", "rw")
    assert agent.store_path == tmp_path / "agents/main/sessions/sessions.json"
    assert config.agents.defaults.max_concurrent == 9


def test_an_agent_is_its_own_settings_over_the_defaults(load, tmp_path):
    defaults = {
        "model": {"primary": "p/a", "fallbacks": ["p/b"]},
        "workspace": "~/work",
        "userTimezone": "europe/istanbul",
        "compaction": {"reserveTokens": 1, "memoryFlush": {"enabled": False}},
    }
    listed = [{"id": "Side Job", "model": "p/c", "compaction": {"reserveTokens": 2}}, {"id": "home", "default": True}]
    config = load(
        {
            "compaction": {"reserveTokens": 3, "keepRecentTokens": 4},
            "agents": {"defaults": defaults, "list": listed},
            "session": {"store": "~/stores/{agentId}/rows.json"},
        }
    )
    side, home = map(config.agent, config.agent_ids)
    assert (config.default_agent, side.id) == ("home", "side-job")
    assert (home.model, home.fallbacks, side.model, side.fallbacks) == ("p/a", ("p/b",), "p/c", ())
    assert (home.workspace, side.workspace) == (tmp_path / "home/work", tmp_path / "home/work/side-job")
    assert side.sessions_dir == tmp_path / "home/stores/side-job"
    assert [agent.compaction.reserve_tokens for agent in (home, side)] == [1, 2]
    assert (side.compaction.keep_recent_tokens, side.compaction.memory_flush.enabled) == (4, False)
    assert side.timezone == ZoneInfo("Europe/Istanbul")
    with pytest.raises(InvalidRequest, match=r"no agent 'main'\. The agents are: side-job, home"):
        config.agent("main")


def own(**settings):
    return {"agents": {"list": [{"id": "main", **settings}]}}


@pytest.mark.parametrize(
    ("config", "permitted"),
    [
        ({}, ALL),
        ({"tools": {"allow": ["group:fs", "look*"], "deny": ["WRITE"]}}, {"read", "Lookup"}),
        ({"tools": {"deny": "*"}}, set()),
        ({"tools": {"deny": ["bash"]}}, ALL - {"exec"}),
        ({"tools": {"profile": "coding"}}, ALL - {"message", "Lookup"}),
        ({"tools": {"profile": "minimal", "alsoAllow": ["read"]}}, {"read"}),
        ({"tools": {"profile": "minimal"}, **own(tools={"profile": "messaging"})}, {"message"}),
        ({"tools": {"allow": ["read", "exec"]}, **own(tools={"allow": ["read", "write"]})}, {"read"}),
        ({"tools": {"allow": ["read"]}, **own(tools={"alsoAllow": ["exec"]})}, {"read"}),
        ({"tools": {"deny": ["exec"]}, **own(tools={"allow": ["exec", "read"]})}, {"read"}),
        ({"Tools": {"Exec": {"Security": "Deny"}}}, ALL - {"exec"}),
        ({"tools": {"exec": {"security": "deny"}}, **own(tools={"exec": None})}, ALL - {"exec"}),
        ({"plugins": {"allow": ["memory-core"]}}, ALL),
        ({"plugins": {"allow": ["telegram"]}}, ALL - {"memory_get"}),
        ({"plugins": {"slots": {"memory": "none"}}}, ALL - {"memory_get"}),
        (own(memorySearch={"enabled": False}), ALL - {"memory_get"}),
    ],
)
def test_the_tool_policy(load, config, permitted):
    policy = load(config).agent("main").tools
    assert {name for name, groups in TOOLS.items() if policy.permits(name, groups)} == permitted


@pytest.mark.parametrize(
    ("config", "off"),
    [
        ({"agents": {"defaults": {"sandbox": {"mode": "non-main"}}}}, {"exec"}),
        ({"tools": {"exec": {"host": "sandbox", "security": "full"}}}, {"exec"}),
        ({"tools": {"exec": {"mode": "ask", "security": "full"}}}, {"exec"}),
        (
            {"tools": {"byProvider": {"a": {"deny": ["write"]}, "b": {"profile": "coding"}}}},
            {"write", "message", "Lookup"},
        ),
        (own(tools={"toolsBySender": {"*": {"deny": ["group:fs"]}}}), {"read", "write"}),
        ({"tools": {"sandbox": {"tools": {"deny": ["read"]}}}, **own(sandbox={"mode": "all"})}, {"read", "exec"}),
    ],
)
def test_a_restriction_that_is_not_served_fails_closed(load, config, off):
    loaded = load(config)
    assert {name for name, groups in TOOLS.items() if not loaded.agent("main").tools.permits(name, groups)} == off
    assert loaded.warnings


def test_other_restrictions_fail_closed_too(load):
    assert load(own(sandbox={"mode": "all"})).agent("main").workspace_access == "none"
    assert not load({"tools": {"elevated": {"allowFrom": {"telegram": [1]}}}}).agent("main").tools.elevated
    assert load({"gateway": {"auth": {"mode": "trusted-proxy"}}}).gateway.auth.mode == "token"


def test_one_agents_restriction_leaves_the_others_alone(load):
    listed = [{"id": "a", "tools": {"byProvider": {"p": {"deny": ["read"]}}, "exec": {"ask": "always"}}}, {"id": "b"}]
    config = load({"agents": {"list": listed}, "tools": {"exec": {"security": "full"}}})
    a, b = config.agent("a").tools, config.agent("b").tools
    assert (a.permits("read"), a.exec.security, a.exec.ask) == (False, "full", "always")
    assert (b.permits("read"), b.exec.security, b.exec.ask) == (True, "full", None)
