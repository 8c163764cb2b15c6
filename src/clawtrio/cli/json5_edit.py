"""Changes one value of a JSON5 text, and leaves every other character as it is."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any, Final

from msgspec import Struct

_TOKEN: Final = re.compile(
    r"""(?:[\s\ufeff]|//[^\n\r\u2028\u2029]*|/\*.*?\*/)*+
    ("(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])*' | [^\s,:{}\[\]/]+ | .)""",
    re.DOTALL | re.VERBOSE,
)


class _Node(Struct):
    start: int
    end: int
    members: dict[str, _Node] = {}
    """By their names in lower case."""


def with_value(text: str, path: Sequence[str], value: Any, *, into_list: bool = False) -> str:
    """`text`, which is valid, with `value` at `path`. With `into_list` it becomes the first item of the list there.

    What is missing is added beside any `$include`, where it outranks the included.
    """
    if not _TOKEN.match(text):  # Nothing but comments.
        text += "\n{}\n" if text else "{}\n"
    node, rest = _parse(text, 0), list(path)
    while rest and rest[0].lower() in node.members:
        node = node.members[rest.pop(0).lower()]
    if into_list and not rest and text[node.start] == "[":
        return _with_first(text, node, json.dumps(value))
    value = [value] if into_list else value
    is_new_member = bool(rest) and text[node.start] == "{"
    for name in reversed(rest[is_new_member:]):
        value = {name: value}
    if is_new_member:
        return _with_first(text, node, f"{json.dumps(rest[0])}: {json.dumps(value, indent=2)}")
    return text[: node.start] + json.dumps(value) + text[node.end :]


def _with_first(text: str, container: _Node, item: str) -> str:
    newline, at = "\r\n" if "\r\n" in text else "\n", container.start + 1
    margin: str = newline + re.findall(r"(?m)^[ \t]*", text[:at])[-1]
    lines = margin + "  " + item.replace("\n", margin + "  ")
    is_empty = _token(text, at).end() == container.end
    return text[:at] + lines + (margin if is_empty else ",") + text[at:]


def _parse(text: str, at: int) -> _Node:
    first = _token(text, at)
    node = _Node(first.start(1), first.end())
    while first[1] in ("{", "["):
        token = _token(text, node.end)
        node.end = token.end()
        if token[1] in ("}", "]"):
            break
        if token[1] != "," and first[1] == "[":
            node.end = _parse(text, token.start()).end
        elif token[1] != ",":
            member = node.members[token[1].strip("'\"").lower()] = _parse(text, _token(text, token.end()).end())
            node.end = member.end
    return node


def _token(text: str, at: int) -> re.Match[str]:
    found = _TOKEN.match(text, at)
    assert found, "The text has been parsed before."
    return found
