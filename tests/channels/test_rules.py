"""Who is let in, and where their messages go, as tables."""

import pytest

from clawtrio.channels.access import Gate, phone_number
from clawtrio.channels.api import Incoming
from clawtrio.channels.opening import _accounts_of
from clawtrio.channels.routing import session_key
from clawtrio.config.load import load_config
from clawtrio.envelope import Route

DIRECT = {"chat": "7"}
GROUP = {"chat": "-5", "kind": "group"}
CHANNEL = {"chat": "C1", "kind": "channel", "space": "G1", "title": "general"}


def said(where, **more):
    return Incoming(**{"id": "1", "sender": "7", **where, **more})


def accounts(tmp_path, settings, **more):
    config = load_config(tmp_path, {"channels": {"telegram": settings}, **more}, {})
    return config, dict(_accounts_of(config, config.chat_services["telegram"]))


def gate(tmp_path, settings, **commands):
    config, found = accounts(tmp_path, settings, commands=commands)
    return Gate("telegram", next(iter(found.values())), config.commands)


@pytest.mark.parametrize(
    ("settings", "where", "verdict"),
    [
        ({}, DIRECT, "pair"),
        ({"allowFrom": [7]}, DIRECT, "admit"),
        ({"allowFrom": [" Telegram:7 "]}, DIRECT, "admit"),
        ({"allowFrom": ["slack:7", "accessGroup:all"]}, DIRECT, "pair"),
        ({"dmPolicy": "allowlist"}, DIRECT, "ignore"),
        ({"dmPolicy": "open"}, DIRECT, "ignore"),
        ({"dmPolicy": "open", "allowFrom": ["*"]}, DIRECT, "admit"),
        ({"dmPolicy": "open", "allowFrom": ["*"], "allowlistOnly": True}, DIRECT, "ignore"),
        ({"dmPolicy": "disabled", "allowFrom": [7]}, DIRECT, "ignore"),
        ({"dm": {"enabled": False}, "allowFrom": [7]}, DIRECT, "ignore"),
        ({"dm": {"allowFrom": [7]}}, DIRECT, "admit"),
        ({"allowFrom": [7], "accounts": {"a": {"dm": {"allowFrom": []}}}}, DIRECT, "pair"),
        ({}, GROUP, "ignore"),
        ({"allowFrom": [7]}, GROUP, "admit"),
        ({"allowFrom": [7], "groupAllowFrom": [8]}, GROUP, "ignore"),
        ({"allowFrom": [7], "groupPolicy": "disabled"}, GROUP, "ignore"),
        ({"allowFrom": [7], "groups": {"-6": {}}}, GROUP, "ignore"),
        ({"groups": {"*": {}}}, GROUP, "ignore"),
        ({"groups": {"-5": {"groupPolicy": "open"}}}, GROUP, "admit"),
        ({"groupPolicy": "open"}, GROUP, "admit"),
        ({"groupPolicy": "open", "groups": {"*": {"allowFrom": [8]}, "-5": {}}}, GROUP, "ignore"),
        ({"groupPolicy": "open", "groups": {"*": {}, "-5": {"enabled": False}}}, GROUP, "ignore"),
        (
            {"allowFrom": [7], "groups": {"-5": {"topics": {"3": {"enabled": False}}}}},
            GROUP | {"thread": "3"},
            "ignore",
        ),
        ({"allowFrom": [7], "groups": {"-5": {"topics": {"3": {"enabled": False}}}}}, GROUP | {"thread": "4"}, "admit"),
        ({"allowFrom": [7]}, CHANNEL, "ignore"),
        ({"channels": {"c1": {}}}, CHANNEL, "admit"),
        ({"channels": {"C1": {"users": [8]}}}, CHANNEL, "ignore"),
        ({"channels": {"#general": {}}}, CHANNEL, "ignore"),
        ({"channels": {"*": {}, "#general": {"allow": False}}}, CHANNEL, "ignore"),
        ({"guilds": {"G1": {}}}, CHANNEL, "admit"),
        ({"guilds": {"G1": {"channels": {"C2": {}}}}}, CHANNEL, "ignore"),
        ({"guilds": {"G1": {"roles": [55], "channels": {"C1": {}}}}}, CHANNEL, "ignore"),
        ({"guilds": {"G1": {"roles": [55], "channels": {"C1": {}}}}}, CHANNEL | {"roles": ("55",)}, "admit"),
    ],
)
def test_who_is_let_in(tmp_path, settings, where, verdict):
    assert gate(tmp_path, settings).verdict(said(where), ()) == verdict


def test_pairing_opens_direct_messages_and_nothing_else(tmp_path):
    rules = gate(tmp_path, {})
    assert (rules.verdict(said(DIRECT), {"7"}), rules.verdict(said(GROUP), {"7"})) == ("admit", "ignore")


@pytest.mark.parametrize(
    ("allowed", "owners", "is_owner"),
    [
        ([7], [], True),
        (["*"], [], False),
        ([7], ["*"], False),
        ([7], ["telegram:8"], False),
        ([7], ["discord:7"], False),
        ([], ["Telegram:7"], True),
        ([], [7], True),
        (["group:abc="], [], False),
    ],
)
def test_who_is_the_owner(tmp_path, allowed, owners, is_owner):
    rules = gate(tmp_path, {"allowFrom": allowed}, ownerAllowFrom=owners)
    assert rules.is_owner(said(GROUP, aliases=("group:abc=",))) == is_owner


@pytest.mark.parametrize(
    ("listed", "may"),
    [(None, True), ({"*": [7]}, True), ({"*": [7], "Telegram": [8]}, False), ({"slack": [7]}, False)],
)
def test_who_may_give_commands(tmp_path, listed, may):
    assert gate(tmp_path, {"allowFrom": [7]}, allowFrom=listed).may_command(said(DIRECT)) == may


def test_phone_numbers_are_read_as_people_write_them():
    assert {phone_number(text) for text in ("+1 (555) 010-0001", "15550100001")} == {"+15550100001"}
    assert phone_number("a@example.com") == "a@example.com"


def test_accounts_inherit_rules_but_not_tokens(tmp_path):
    named = {"Work": {"dmPolicy": "pairing"}, "off": {"enabled": False}}
    settings = {"botToken": "1:a", "dmPolicy": "open", "allowFrom": [7], "accounts": named, "defaultAccount": "work"}
    own = {"channels": {"telegram": {"accounts": {"Work": {"apiRoot": "http://proxy"}}}}}
    found = accounts(tmp_path, settings, clawtrio=own)[1]
    assert [(name, each.bot_token, each.dm_policy, each.allow_from, each.api_root) for name, each in found.items()] == [
        ("work", None, "pairing", ("7",), "http://proxy"),
        ("default", "1:a", "open", ("7",), None),
    ]


LINKS = {"identityLinks": {"Ada": ["Telegram:7", "slack:U1"]}}


@pytest.mark.parametrize(
    ("session", "where", "owner", "key"),
    [
        ({}, DIRECT, True, "agent:main:main"),
        ({}, DIRECT, False, "agent:main:telegram:direct:7"),
        ({"dmScope": "main"}, DIRECT, False, "agent:main:main"),
        ({"dmScope": "per-peer"}, DIRECT, True, "agent:main:direct:7"),
        ({"dmScope": "per-peer", **LINKS}, DIRECT, False, "agent:main:direct:ada"),
        ({"dmScope": "per-account-channel-peer"}, DIRECT, True, "agent:main:telegram:default:direct:7"),
        (LINKS, GROUP, True, "agent:main:telegram:group:-5"),
        ({}, GROUP | {"thread": "3"}, True, "agent:main:telegram:group:-5:topic:3"),
        ({}, DIRECT | {"thread": "3"}, True, "agent:main:main:thread:3"),
        ({"scope": "global"}, GROUP, False, "global"),
    ],
)
def test_session_keys(tmp_path, session, where, owner, key):
    config, route = load_config(tmp_path, {"session": session}, {}), Route(channel="telegram", account_id="default")
    assert session_key(config, route, said(where), owner=owner, thread_word="topic") == key


def test_the_closest_binding_wins_wherever_it_stands(tmp_path):
    closest_first = [
        {"peer": {"kind": "channel", "id": "T9"}},
        {"peer": {"kind": "group", "id": "C1"}},
        {"peer": {"kind": "channel", "id": "*"}},
        {"guildId": "G1", "roles": ["55"]},
        {"guildId": "G1"},
        {},
        {"accountId": "*"},
    ]
    others = [{"peer": {"kind": "direct", "id": "*"}}, {"accountId": "work"}, {"guildId": "G2"}, {"channel": "slack"}]
    message, route = said(CHANNEL, thread="T9", roles=("55",)), Route(channel="discord", account_id="default")
    for start in range(len(closest_first) + 1):
        matches = [("never", match) for match in others] + list(enumerate(closest_first))[start:][::-1]
        bindings = [{"agentId": f"a{name}", "match": {"channel": "discord", **match}} for name, match in matches]
        key = session_key(load_config(tmp_path, {"bindings": bindings}, {}), route, message, owner=False)
        assert key.split(":")[1] == (f"a{start}" if start < len(closest_first) else "main")
