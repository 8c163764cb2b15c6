import pyjson5
import pytest

from clawtrio.cli.json5_edit import with_value
from clawtrio.config.load import load_config
from tests.support.commands import open_terminal
from tests.support.model_servers import open_model_server

KEY = "sk-typed-0123456789"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", {"a": {"b": 1}}),
        ("// only { a note", {"a": {"b": 1}}),
        ("{/* a: { */}", {"a": {"b": 1}}),
        ("{a: 'x // }', c: [{a: 2}, [']'],],}", {"a": {"b": 1}, "c": [{"a": 2}, ["]"]]}),
        ('{\'a\'/**/:{b:0x10,d:"\\""}} // end', {"a": {"b": 1, "d": '"'}}),
        ("{a: {b: 5}, a: {c: null}}", {"a": {"b": 1, "c": None}}),
        ("{A: {B: {c: 1}}}", {"A": {"B": 1}}),
    ],
)
def test_one_value_is_changed(text, expected):
    assert pyjson5.loads(with_value(text, ("a", "b"), 1)) == expected


async def test_an_existing_config_keeps_all_that_it_had(async_cli, state):
    original = '\ufeff// mine\r\n{\r\n  agents: { $include: "./agents.json5" }, /* kept */\r\n  unknown: 1,\r\n}\r\n'
    (state / "real.json5").write_bytes(original.encode())
    (state / "openclaw.json").symlink_to("real.json5")
    (state / "agents.json5").write_text("{defaults: {model: {primary: 'ollama/old', fallbacks: ['ollama/spare']}}}")
    (state / ".env").write_text("# note\nOTHER=1\nexport MY_BOX_API_KEY=old")
    async with open_model_server(lambda call: call.say("Hello")) as server:
        flags = ("setup", "--key-stdin", "--base-url", f"{server.url}/v1", "--model")
        for name in ("my-box/one", "my-box/two", "my-box/two"):
            result = await async_cli(*flags, name, stdin=f"{KEY}\r\n".encode())
            assert result.code == 0, result.err
    assert [(call.model, call.key) for call in server.calls] == [("one", KEY), ("two", KEY), ("two", KEY)]

    text, config = (state / "real.json5").read_bytes().decode(), load_config(state)
    rest = iter(text)
    assert all(char in rest for char in original)
    assert "\n" not in text.replace("\r\n", "")
    assert KEY not in text + result.out
    assert (config.agent("main").model, config.agent("main").fallbacks) == ("my-box/two", ("ollama/spare",))
    assert [model.id for model in config.models.providers["my-box"].models] == ["two", "one"]
    assert (state / ".env").read_text() == f"# note\nOTHER=1\nexport MY_BOX_API_KEY='{KEY}'"
    assert (state / ".env").stat().st_mode & 0o777 == 0o600
    first, _ = sorted(state.glob("openclaw.json.bak.*"))
    assert first.read_bytes() == original.encode()


async def test_nothing_is_saved_unless_the_model_answers(async_cli, state):
    async with open_model_server(lambda call: call.fail(401, f"Incorrect key {KEY}")) as server:
        flags = ("--model", "local/m", "--base-url", f"{server.url}/v1", "--key-stdin")
        result = await async_cli("setup", *flags, stdin=KEY.encode())
    assert result.code == 1
    assert "Incorrect key" in result.err
    assert KEY not in result.err
    assert list(state.iterdir()) == []


def test_a_broken_config_is_left_alone(cli, state):
    (state / "openclaw.json").write_text("{agents: ")
    assert cli("setup", "--model", "ollama/m", "--no-check").code == 78
    assert (state / "openclaw.json").read_text() == "{agents: "


async def test_the_dialogue(state):
    async with open_model_server(lambda call: call.say("Hello")) as server, open_terminal(state, "setup") as terminal:
        answers = {"Provider": "Other", "Base URL": f"{server.url}/v1", "Model:": "m", "window": "", "API key": KEY}
        for question, answer in answers.items():
            await terminal.shows(question)
            await terminal.type(f"{answer}\r")
        await terminal.shows("It answers.")
    assert KEY not in terminal.text
    assert load_config(state).models.providers["local"].api_key == server.calls[0].key == KEY
