import json
import re
import subprocess
import sys
from datetime import timedelta

import pytest

from clawtrio.config.load import load_config
from clawtrio.errors import ConfigError

SECRET = "sk-very-secret-value"


def test_no_file_gives_the_defaults_and_creates_nothing(tmp_path):
    config = load_config(environ={"HOME": str(tmp_path)})
    assert config.path == tmp_path / ".openclaw/openclaw.json"
    assert config.own_dir == tmp_path / ".openclaw/clawtrio"
    assert (config.gateway.port, config.gateway.bind, config.messages.queue.mode) == (18789, "loopback", "steer")
    assert config.tools.exec.security is config.session.dm_scope is config.session.maintenance is None
    assert config.unserved == config.warnings == ()
    assert not list(tmp_path.iterdir())


def test_the_environment_says_where_state_and_config_are(tmp_path):
    (tmp_path / "other.json").write_text('{"gateway": {"port": 7}}')
    environ = {"HOME": str(tmp_path), "OPENCLAW_STATE_DIR": "~/state", "OPENCLAW_CONFIG_PATH": "~/other.json"}
    config = load_config(environ=environ)
    assert (config.state_dir, config.gateway.port) == (tmp_path / "state", 7)
    assert load_config(tmp_path / "embedded", environ=environ).path == tmp_path / "embedded/openclaw.json"


@pytest.mark.parametrize(
    "text",
    [
        '{"gateway": {"port": 7, "bind": "lan"}}',
        '\ufeff\r\n{\r\n"gateway": {"port": 7,\r\n"bind": "lan"}}\r\n\r\n',
        "// mine\r\n{gateway: {port: 0x7, /* here */ bind: 'lan',},}",
        '{"Gateway": {"PORT": "7", "bind": " LAN ", "auth": null}}',
    ],
)
def test_a_file_reads_the_same_however_it_was_typed(load, text):
    config = load(text)
    assert (config.gateway.port, config.gateway.bind, config.unserved) == (7, "lan", ())


def test_plain_json_does_not_import_the_json5_parser(tmp_path):
    (tmp_path / "openclaw.json").write_text("{}")
    code = "import sys, clawtrio.config.load as m; m.load_config(sys.argv[1]); sys.exit('pyjson5' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)


def test_overrides_are_laid_over_the_file(load):
    file = {"gateway": {"port": 7, "bind": "lan"}, "tools": {"deny": ["a"]}}
    config = load(file, {"gateway": {"port": 8}, "tools": {"deny": ("b",)}})
    assert (config.gateway.port, config.gateway.bind, config.tools.deny) == (8, "lan", ("b",))


def test_keys_without_a_field_are_listed(load):
    config = load({"$schema": "x", "meta": {}, "browser": {}, "agents": {"list": [{"id": "a", "identity": {}}]}})
    assert config.unserved == ("browser", "agents.list[0].identity")


@pytest.mark.parametrize(
    ("written", "seconds"), [("90s", 90), ("1h30m", 5400), (" 0.5 H", 1800), ("250ms", 0.25), (2, 120), ("2", 120)]
)
def test_durations(load, written, seconds):
    config = load({"agents": {"defaults": {"contextPruning": {"ttl": written}}}})
    assert config.agent("main").context_pruning.ttl == timedelta(seconds=seconds)


@pytest.mark.parametrize(("written", "size"), [("2mb", 2**21), ("1.5 KiB", 1536), (100, 100), ("0", 0)])
def test_sizes(load, written, size):
    config = load({"compaction": {"memoryFlush": {"forceFlushTranscriptBytes": written}}})
    assert config.agent("main").compaction.memory_flush.force_flush_transcript_bytes == size


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"gateway": {"port": SECRET}}, "gateway.port must be a whole number, at least 0, at most 65535"),
        ({"gateway": {"auth": {"mode": SECRET}}}, "gateway.auth.mode must be one of none, token"),
        ({"gateway": {"auth": SECRET}}, "gateway.auth must be an object"),
        ({"gateway": {"auth": {"token": [SECRET]}}}, "gateway.auth.token must be text or a secret reference"),
        ({"gateway": {"port": 1, "Port": 2}}, "gateway.Port is another spelling of port"),
        ({"models": {"providers": {"p": {"models": [{}]}}}}, "models.providers.p.models[0] needs the key id"),
        ({"session": {"maintenance": {"pruneAfter": "9" * 15}}}, "session.maintenance.pruneAfter must be a duration"),
        ({"compaction": {"reserveTokens": -1}}, "compaction.reserveTokens must be a whole number, at least 0"),
        ({"agents": {"defaults": {"userTimezone": "../x"}}}, "agents.defaults.userTimezone must be a time zone"),
        ({"agents": {"list": [{"id": "A"}, {"id": "a"}]}}, "agents.list[1].id is the id of an earlier agent"),
        ({"agents": {"defaults": {"workspace": "a\0b"}}}, "agents.defaults.workspace must not hold a NUL"),
        ({"tools": {"byProvider": {"p": 1}}}, "tools.byProvider.p must be an object"),
        ("{agents: {defaults: {timeoutSeconds: Infinity}}}", "agents.defaults.timeoutSeconds must be a number"),
        (f"{{\n  gateway: {{\n    token: {SECRET}\n}}}}", "line 3, column"),
        ("[]", "must hold one object"),
        pytest.param("[" * 100_000, "is nested too deeply", id="deep"),
        pytest.param('{"a":' * 70 + "1" + "}" * 70, "a.a.a is nested more than 64", id="nested"),
        pytest.param(" " * 2**21 + "{}", "is larger than 2 MB", id="large"),
    ],
)
def test_an_error_names_the_file_and_the_place_and_no_value(load, tmp_path, config, message):
    with pytest.raises(ConfigError) as caught:
        load(config)
    assert str(caught.value).startswith(f"{tmp_path}/openclaw.json: {message}")
    assert SECRET not in str(caught.value)


@pytest.mark.parametrize("text", ["", "\n", "// nothing yet\n"])
def test_a_file_with_nothing_in_it_sets_nothing(load, text):
    assert load(text).gateway.port == 18789


def test_includes_merge_in_order_and_join_lists(load, tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/a.json5").write_text("{deny: ['a'], profile: 'coding', exec: {$include: 'exec.json5'}}")
    (tmp_path / "parts/exec.json5").write_text("{ask: 'always', security: 'deny'}")
    (tmp_path / "b.json").write_text('{"deny": ["b"], "profile": "minimal"}')
    tools = load({"tools": {"$include": ["parts/a.json5", "b.json"], "deny": ["c"], "exec": {"ask": "off"}}}).tools
    assert (tools.deny, tools.profile, tools.exec.ask, tools.exec.security) == (tuple("abc"), "minimal", "off", "deny")


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ('{"port": "x"}', "part.json: gateway.port must be"),
        ("{\n,}", "part.json: line 2"),
        ('{"$include": "openclaw.json"}', "part.json: gateway.$include: openclaw.json includes itself"),
        ('{"$include": "../outside.json"}', "is outside the config's folder"),
        ('{"$include": "gone.json"}', "there is no file"),
        ('{"$include": 1}', "must be a path"),
    ],
)
def test_an_error_in_an_included_file_names_that_file(load, tmp_path, part, message):
    (tmp_path / "part.json").write_text(part)
    with pytest.raises(ConfigError, match=re.escape(message)):
        load({"gateway": {"$include": "part.json", "bind": "lan"}})


def test_an_include_may_come_from_a_listed_root(load, tmp_path_factory):
    shared = tmp_path_factory.mktemp("shared")
    (shared / "port.json").write_text("7")
    config = load({"gateway": {"port": {"$include": f"{shared}/port.json"}}}, OPENCLAW_INCLUDE_ROOTS=str(shared))
    assert config.gateway.port == 7


def test_variables_come_from_the_process_then_dotenv_then_the_config(load, tmp_path):
    lines = ["\ufeffA=file", "# note", "export B = 'fi le' # note", 'D="x\\ny"', "E=a#b # note", "F=", "G=last"]
    (tmp_path / ".env").write_bytes("\r\n".join(lines).encode())
    file = {"env": {"B": "no", "vars": {"C": "${A}!"}}, "session": {"store": "${A} ${B} ${C} $${A} ${a} ${UNSET}"}}
    config = load(file, A="process")
    assert config.session.store == "process fi le process! ${A} ${a} ${UNSET}"
    assert [config.environ[name] for name in "DEFG"] == ["x\ny", "a#b", "", "last"]
    assert config.warnings == (f"{config.path}: session.store uses the variable UNSET, which is not set.",)


def test_an_unset_variable_never_becomes_a_password(load):
    assert load({"gateway": {"auth": {"token": "${UNSET}"}}}).gateway.auth.token is None


def test_secret_references(load, tmp_path):
    (tmp_path / "vault.json").write_text(json.dumps({"keys": {"a/b": "from-json"}}))
    (tmp_path / "one").write_text("from-file\r\n")
    references = {
        "env": {"source": "env", "provider": "default", "id": "MINE"},
        "json": {"source": "file", "provider": "vault", "id": "/keys/a~1b"},
        "file": {"source": "file", "provider": "one", "id": "value"},
        "gone": {"source": "file", "provider": "vault", "id": "/nothing"},
        "exec": {"source": "exec", "provider": "x", "id": "y"},
        "store": {"source": "store", "provider": "default", "id": "Y"},
    }
    sources = {"vault": {"path": "vault.json"}, "one": {"path": "one", "mode": "singleValue"}}
    providers = {name: {"apiKey": reference} for name, reference in references.items()}
    config = load({"secrets": {"providers": sources}, "models": {"providers": providers}}, MINE="from-env")
    keys = [provider.api_key for provider in config.models.providers.values()]
    assert keys == ["from-env", "from-json", "from-file", None, None, None]
    assert ["only env and file are served" in warning for warning in config.warnings] == [False, True, True]
    assert config.secret_names == {"MINE"}
    assert config.redact("from-env from-json from-file") == "[redacted] [redacted] [redacted]"


def test_secrets_are_known_wherever_they_came_from(load):
    headers = {"Authorization": "Bearer ${HEAD}", "X-Title": "my-own-title"}
    file = {
        "models": {"providers": {"p": {"apiKey": "none", "headers": headers, "baseUrl": "${URL}"}}},
        "plugins": {"entries": {"x": {"config": {"botToken": "${BOT}"}}}},
        "gateway": {"auth": {"token": SECRET}},
    }
    config = load(file, HEAD="header-value", BOT="bot-value", URL="http://model", COPY=SECRET, GROQ_API_KEY="gsk-12345")
    assert config.secret_names == {"HEAD", "BOT", "COPY", "GROQ_API_KEY"}
    assert config.redact(f"header-value bot-value {SECRET} gsk-12345").split() == ["[redacted]"] * 4
    assert config.redact("none my-own-title http://model") == "none my-own-title http://model"
    assert SECRET not in repr(config)


def test_own_settings_have_their_own_file_and_no_unknown_keys(load, tmp_path):
    own = tmp_path / "clawtrio/config.json5"
    own.parent.mkdir()
    own.write_text("{maxSteps: 5, spend: {perDayUsd: 2}, lanes: {reports: 3}}")
    settings = load({}, {"clawtrio": {"max_steps": 6, "spend": {"perRunUsd": 0.5}}}).own
    assert (settings.max_steps, settings.lanes, settings.max_pending) == (6, {"reports": 3}, 100_000)
    assert (settings.spend.per_run_usd, settings.spend.per_day_usd) == (0.5, 2)
    own.write_text("{spend: {perWeekUsd: 2}}")
    with pytest.raises(ConfigError, match=r"config\.json5: spend\.perWeekUsd is not a setting"):
        load({})


def test_the_current_folders_dotenv_gives_keys_and_named_values_and_steers_nothing(tmp_path, monkeypatch):
    state, here = tmp_path / ".openclaw", tmp_path / "checkout"
    state.mkdir()
    here.mkdir()
    (state / "openclaw.json").write_text('{"session": {"store": "${STORE}"}}')
    (state / ".env").write_text("A_API_KEY=mine")
    steering = ["OPENCLAW_STATE_DIR", "OPENCLAW_GATEWAY_TOKEN", "HTTPS_PROXY", "SSL_CERT_FILE", "BASH_ENV"]
    (here / ".env").write_text("".join(f"{name}=local\n" for name in [*steering, "STORE", "A_API_KEY", "B_API_KEY"]))
    monkeypatch.chdir(here)
    monkeypatch.setattr("os.environ", {"HOME": str(tmp_path)})
    config = load_config()
    assert (config.state_dir, config.session.store) == (state, "local")
    assert config.environ == {"HOME": str(tmp_path), "A_API_KEY": "mine", "B_API_KEY": "local"}


def test_what_only_says_where_a_secret_is_is_no_secret(load):
    places = {"GIT_CONFIG_KEY_0": "safe.directory", "PASSWORD_STORE_DIR": "/home/ada", "SSH_KEY_PATH": "/home/ada/id"}
    config = load({"models": {"providers": {"openai": {"apiKey": "OPENAI_API_KEY"}}}}, **places, A_KEY_2="sk-01234567")
    assert (config.secret_names, config.secret_values) == ({"A_KEY_2"}, ("sk-01234567",))


def test_a_remote_gateway_is_listed_as_not_served_and_its_token_stays_secret(load):
    config = load({"gateway": {"mode": "remote", "remote": {"token": "remote-0123456789"}}})
    assert (config.unserved, config.secret_values) == (("gateway.remote",), ("remote-0123456789",))


def test_the_current_folder_cannot_keep_a_config_from_loading(tmp_path, monkeypatch):
    (here := tmp_path / "here").mkdir()
    (here / ".env").write_bytes(b"NAME=caf\xe9")
    monkeypatch.chdir(here)
    assert load_config(tmp_path).state_dir == tmp_path
    (here / ".env").unlink()
    here.rmdir()
    assert load_config(tmp_path).state_dir == tmp_path
