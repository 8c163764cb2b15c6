"""The manual's configs load, and the keys that it names exist."""

import json
import re
from functools import cache
from typing import Any, get_args, get_origin

import msgspec
import pyjson5
import pytest

from clawtrio.config.agents import AgentEntry
from clawtrio.config.load import load_config
from clawtrio.config.settings import OwnSettings, Settings
from tests.docs.manual import ROOT, pieces

DOTTED = re.compile(r"[a-z]\w*(?:\[\])?(?:\.(?:[\w-]+|<\w+>|\*)(?:\[\])?)+")
FILE_NAME = re.compile(r".*\.(?:md|py|json5?|jsonl|sqlite|log|sql|js)")
ABOUT_OTHER_KEYS = re.compile(r"not served|no effect|2026\.9", re.IGNORECASE)


@cache
def fields_of(kind):
    return {field.encode_name: field.type for field in msgspec.structs.fields(kind)}


def has_key(kind, parts):
    if not parts or kind is Any:
        return True
    if get_origin(kind) is dict:
        return has_key(get_args(kind)[1], parts[1:])
    if isinstance(kind, type) and issubclass(kind, msgspec.Struct):
        is_any = parts[0][0] in "*<"
        return any(has_key(inner, parts[1:]) for name, inner in fields_of(kind).items() if is_any or name == parts[0])
    return any(has_key(inner, parts) for inner in get_args(kind) if not isinstance(inner, str | msgspec.Meta))


def sections(kind):
    if isinstance(kind, type) and issubclass(kind, msgspec.Struct):
        return {kind}.union(*map(sections, fields_of(kind).values()))
    return set().union(*map(sections, get_args(kind)))


def parts_of(text):
    return text.replace("[]", "").strip(".…").split(".")


@pytest.mark.parametrize("block", pieces("json5"), ids=str)
def test_a_config_loads_and_all_of_it_is_served(block, tmp_path):
    is_own = not pyjson5.decode(block.text).keys().isdisjoint(fields_of(OwnSettings).keys() - fields_of(Settings))
    (tmp_path / "clawtrio").mkdir()
    (tmp_path / ("clawtrio/config.json5" if is_own else "openclaw.json")).write_text(block.text)
    environ = {name: f"value-of-{name}" for name in re.findall(r"\b[A-Z][A-Z_]{3,}\b", block.text)}
    config = load_config(tmp_path, None, {**environ, "HOME": str(tmp_path)})
    assert (config.unserved, config.warnings) == ((), ())


@pytest.mark.parametrize("block", pieces("json"), ids=str)
def test_json_is_json(block):
    assert json.loads(block.text)


def test_keys_that_are_named_in_full():
    """Methods and events have dots too. They are known by standing in the source as they are written."""
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    roots = {*fields_of(Settings), *fields_of(OwnSettings), "compaction", "contextPruning", "heartbeat", "sandbox"}
    named = [
        (span, name)
        for span in pieces("span")
        if (name := re.split("[: ]", span.text)[0]) and DOTTED.fullmatch(name) and parts_of(name)[0] in roots
        if not FILE_NAME.fullmatch(name) and f'"{name.rstrip("*")}' not in source
        if not ABOUT_OTHER_KEYS.search(span.heading + span.around)
    ]
    assert len(named) > 50
    kinds = (Settings, OwnSettings, AgentEntry)
    assert not [f"{span} {name}" for span, name in named if not any(has_key(each, parts_of(name)) for each in kinds)]


def test_keys_in_tables_of_settings():
    kinds = sections(Settings) | sections(OwnSettings)
    named = [span for span in pieces("span") if span.columns[:1] == ("Key",) and "Default" in span.columns]
    assert len(named) > 50
    assert not [
        f"{span} {span.text}" for span in named if not any(has_key(each, parts_of(span.text)) for each in kinds)
    ]


def test_every_setting_that_only_clawtrio_has_is_in_the_manual():
    words = {word for span in pieces("span") for word in re.findall(r"\w+", span.text)}
    assert not fields_of(OwnSettings).keys() - words
