"""Configs of the kinds that people have. Each file's first lines name the keys that must be listed as not served."""

import re
import socket
from pathlib import Path

import pytest

from clawtrio.engine.resets import reset_policy
from clawtrio.errors import ConfigError
from clawtrio.gateway.opening import open_gateway
from clawtrio.http import proxy_for
from clawtrio.providers.directory import Directory
from clawtrio.tools.secrets import child_environment

SAMPLES = Path(__file__).with_name("samples")


@pytest.fixture
def sample(load):
    def load_sample(name, overrides=None):
        text = (SAMPLES / f"{name}.json5").read_text()
        return load(
            text, overrides, **{variable: f"value-of-{variable}" for variable in re.findall(r"\$\{(\w+)\}", text)}
        )

    return load_sample


@pytest.mark.parametrize("path", sorted(SAMPLES.iterdir()), ids=lambda path: path.stem)
def test_what_is_not_served_is_listed_and_there_is_a_model(sample, path):
    config = sample(path.stem)
    listed = " ".join(re.findall(r"(?m)^// Not served: (.*)", path.read_text())).split()
    assert sorted(config.unserved) == sorted(listed)
    assert all(Directory(config, {}).chain(agent, None) for agent in config.agents_by_id.values())


@pytest.mark.parametrize("path", sorted(SAMPLES.iterdir()), ids=lambda path: path.stem)
async def test_a_gateway_starts_though_no_service_answers(sample, path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url, config = f"http://127.0.0.1:{deaf.getsockname()[1]}", sample(path.stem)
        models = [model for agent in config.agents_by_id.values() for model in Directory(config, {}).chain(agent, None)]
        nearby = {
            "gateway": {"port": 0, "bind": "loopback"},
            "channels": {name: {"apiRoot": url, "httpUrl": url} for name in config.chat_services},
            "models": {"providers": {model.provider: {"baseUrl": url} for model in models}},
        }
        async with open_gateway(sample(path.stem, nearby)) as gateway:
            assert gateway.port


@pytest.mark.parametrize(
    ("name", "agent", "off", "on"),
    [
        ("hardened", "main", "exec read write cron sessions_spawn sessions_send", "session_status"),
        ("family", "kids", "exec process write edit", "read"),
        ("family", "main", "", "exec write"),
        ("sandboxed", "main", "exec process cron", "read"),
        ("newer", "main", "memory_search", "exec"),
        ("newer", "notes", "exec", "memory_search"),
    ],
)
def test_tools_that_are_taken_away_stay_away(sample, name, agent, off, on):
    groups = {"read": ("fs",), "write": ("fs",), "exec": ("runtime",), "memory_search": ("memory",)}
    permits = sample(name).agent(agent).tools.permits
    assert [tool for tool in f"{off} {on}".split() if permits(tool, groups.get(tool, ()))] == on.split()


def test_the_settings_of_2026_9_hold_under_their_new_names(sample):
    config = sample("newer")
    main, notes = config.agent("main"), config.agent("notes")
    assert set(main.models) == {"anthropic/claude-sonnet-5", "openai/*", "openai/gpt-6-sol"}
    assert main.models["openai/gpt-6-sol"].alias == "gpt"
    assert set(notes.models) == {"anthropic/claude-sonnet-5", "anthropic/claude-opus-5"}
    assert (main.tools.exec.timeout_sec, main.timeout_seconds) == (60, 172_800)
    policy = reset_policy(config.session, "agent:main:main", "webchat")
    assert not policy.at_hour
    assert not policy.idle_minutes


def test_rules_for_one_direct_chat_close_that_accounts_direct_chats(sample):
    config = sample("two_bots")
    accounts = config.chat_services["telegram"].accounts
    assert (accounts["shop"].dm_policy, accounts["home"].dm_policy) == ("disabled", "pairing")
    assert any("accounts.shop.direct is not served" in warning for warning in config.warnings)


@pytest.mark.parametrize("rules", [{"enabled": False}, {"tools": {"deny": ["exec"]}}, {"dmPolicy": "disabled"}])
def test_an_account_cannot_open_what_its_service_had_to_close(load, rules):
    service = {"direct": {"7": rules}, "accounts": {"a": {"dmPolicy": "open"}}}
    telegram = load({"channels": {"telegram": service}}).chat_services["telegram"]
    assert (telegram.dm_policy, telegram.accounts["a"].dm_policy) == ("disabled", "disabled")


def test_a_proxy_for_all_traffic_is_used_or_nothing_starts(sample, load):
    environ = sample("company").environ
    assert environ["https_proxy"] == environ["HTTP_PROXY"] == "http://proxy.example:3128"
    assert "no_proxy" not in load({"proxy": {"proxyUrl": "http://p.example"}}, no_proxy="*").environ
    assert "HTTPS_PROXY" not in load({"proxy": {"enabled": False, "proxyUrl": "http://p.example"}}).environ
    with pytest.raises(ConfigError, match="proxy needs a proxyUrl"):
        load({"proxy": {"enabled": True}})


def test_a_command_does_not_go_round_a_proxy_whose_password_it_is_denied(load):
    config = load({"proxy": {"proxyUrl": "http://u:${PROXY_PASSWORD}@p.example"}}, PROXY_PASSWORD="a-long-password")
    given = child_environment(config)
    assert (proxy_for("https", "a.example", 443, given), "a-long" in str(given)) == ("http://p.example", False)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"tools": {"denny": ["exec"]}}, "tools.denny is not a setting, and looks like a misspelling of deny"),
        ({"tool": {"deny": ["exec"]}}, "misspelling of tools"),
        ({"agents": {"list": [{"id": "a", "sandbxo": {"mode": "all"}}]}}, "misspelling of sandbox"),
        ({"channels": {"slack": {"channels": {"C1": {"allow-from": ["U1"]}}}}}, "misspelling of allowFrom"),
    ],
)
def test_a_slip_of_the_finger_cannot_drop_a_restriction(load, config, message):
    with pytest.raises(ConfigError, match=message):
        load(config)
