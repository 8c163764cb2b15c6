import pytest

from clawtrio.config.load import load_config

KEY = "sk-stored-123456"
PROFILE = f'"a": {{"type": "api_key", "key": "{KEY}"'


@pytest.mark.parametrize(
    ("text", "is_readable"),
    [
        pytest.param('{"profiles": {' + PROFILE + ', "label": "\\ud83d"}}}', True, id="half an emoji"),
        pytest.param('{"profiles": {' + PROFILE + "},}}", False, id="trailing comma"),
        pytest.param('{"profiles": {' + PROFILE, False, id="cut off"),
        pytest.param('{"profiles": {' + PROFILE + ', "b": ' + "[" * 200_000, False, id="deep"),
        pytest.param(f"{{profiles: {{a: {{key: '{KEY}'}}}}}}", False, id="JSON5"),
    ],
)
def test_a_key_is_masked_whatever_is_wrong_with_its_file(tmp_path, text, is_readable):
    config = load_config(tmp_path, environ={})
    folder = config.agent("main").agent_dir
    folder.mkdir(parents=True)
    (folder / "auth-profiles.json").write_text(text)
    config.stored_secrets.refresh()
    assert config.redact(KEY) == "[redacted]"
    profiles, problems = config.stored_secrets.read_profiles(folder)
    assert (list(profiles), len(problems)) == ((["a"], 0) if is_readable else ([], 1))


def test_a_blank_file_holds_no_profiles(tmp_path):
    (tmp_path / "auth-profiles.json").write_text("\r\n")
    assert load_config(tmp_path, environ={}).stored_secrets.read_profiles(tmp_path) == ({}, [])
