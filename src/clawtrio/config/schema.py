"""Turns parsed JSON into the types of `settings.py`, and finds the keys that have no field.

`msgspec.convert` alone would not do: it leaves mapping keys out of its errors, and quotes values, which may be secrets.
"""

import math
import re
from collections.abc import Callable
from datetime import timedelta
from types import NoneType, UnionType
from typing import Annotated, Any, Final, Literal, TypeVar, Union, cast, get_args, get_origin

import msgspec

from clawtrio.config.tree import Key, Table, merge

T = TypeVar("T")

Secret = Annotated[str, "secret"]
"""A string, or a reference to a variable or a file. Its value is kept out of errors and logs."""
Size = Annotated[int, "size"]
"""Bytes, written as a number or like `2mb`."""
Minutes = Annotated[timedelta, "m"]
"""A duration like `90s` or `1h30m`. A bare number is minutes."""
Days = Annotated[timedelta, "d"]
"""A duration in which a bare number is days."""
TimeOfDay = Annotated[int, "time of day"]
"""Minutes since midnight, written like `08:30`."""

_SECONDS: Final = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400}
_NUMBER: Final = r"(\d{1,15}(?:\.\d+)?)"
_KINDS: Final = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}
# Older and shorter names, each taken where its meaning is one of the choices.
_OLD_NAMES: Final = {
    "queue": "steer",
    "steer-backlog": "followup",
    "steer+backlog": "followup",
    "warn": "warning",
}


class BadValue(Exception):
    def __init__(self, key: Key, problem: str) -> None:
        super().__init__(problem)
        self.key = key


def parse_duration(text: str, bare_unit: str) -> timedelta:
    text = "".join(text.lower().split())
    text += bare_unit if text[-1:].isdigit() and not text.strip("0123456789.") else ""
    part = _NUMBER + "(ms|s|m|h|d)"
    if re.fullmatch(f"(?:{part})+", text):
        seconds = sum(float(number) * _SECONDS[unit] for number, unit in re.findall(part, text))
        if seconds < timedelta.max.total_seconds():
            return timedelta(seconds=seconds)
    raise ValueError("must be a duration such as 500ms, 30s, 5m, 1h or 7d")


def parse_size(text: str) -> int:
    if not (found := re.fullmatch(_NUMBER + r"\s*(?:([kmgt])i?)?b?", text.strip().lower())):
        raise ValueError("must be a size such as 512kb or 2mb")
    return int(float(found[1]) * 1024 ** " kmgt".index(found[2] or " "))


def parse_time_of_day(text: str) -> int:
    found = re.fullmatch(r"(\d\d?)(?::([0-5]\d))?", text.strip())
    if not found or (minutes := int(found[1]) * 60 + int(found[2] or 0)) > 24 * 60:
        raise ValueError("must be a time from 00:00 to 24:00")
    return minutes


class Builder:
    def __init__(self, reveal: Callable[[Key, Any], str | None]) -> None:
        self._reveal = reveal
        self.unknown: dict[Key, Any] = {}
        """The keys that have no field, and their values."""

    def build(self, kind: type[T], value: Any, key: Key = ()) -> T:
        """Raises `BadValue`. Tidies the keys of `value` in place, so that it can be merged with others afterwards."""
        return cast(T, self._any(kind, value, key))

    def _any(self, kind: Any, value: Any, key: Key) -> Any:
        origin, args = get_origin(kind), get_args(kind)
        if kind is Any:
            return value
        if kind == Secret:
            return self._reveal(key, value)
        if origin in (Union, UnionType):
            choices = [choice for choice in args if choice is not NoneType]
            fitting = [choice for choice in choices if isinstance(value, _json_type(choice))]
            return self._any((fitting or choices)[0], value, key)
        if origin is tuple:
            items = value if isinstance(value, list) else [value]
            return tuple(self._any(args[0], item, (*key, at)) for at, item in enumerate(items))
        if _json_type(kind) is dict:
            if not isinstance(value, dict):
                raise BadValue(key, "must be an object")
            if origin is not dict:
                return self._struct(kind, value, key)
            if args[1] is Any:
                return value
            given = {name: item for name, item in value.items() if item is not None}
            built = {name: self._any(args[1], item, (*key, name)) for name, item in given.items()}
            return {name: item for name, item in built.items() if item is not None}
        try:
            return _scalar(kind, value)
        except ValueError as problem:
            raise BadValue(key, str(problem)) from None

    def _struct(self, kind: type[msgspec.Struct], given: dict[str, Any], key: Key) -> Any:
        fields = {_plain(field.encode_name): field for field in msgspec.structs.fields(kind)}
        if isinstance(given, Table):
            _tidy(given, {plain: field.encode_name for plain, field in fields.items()}, key)
        values = {}
        for name, item in given.items():
            if (field := fields.get(_plain(name))) is None:
                # Merely listed, a misspelt restriction would not hold. No key of OpenClaw's is so near to a field.
                if meant := next((each for plain, each in fields.items() if _is_slip(_plain(name), plain)), None):
                    raise BadValue(
                        (*key, name), f"is not a setting, and looks like a misspelling of {meant.encode_name}"
                    )
                self.unknown[*key, name] = item
            elif item is not None:
                values[field.name] = self._any(field.type, item, (*key, name))
        for field in fields.values():
            if field.required and field.name not in values:
                raise BadValue(key, f"needs the key {field.encode_name}")
        return kind(**values)


def _tidy(table: Table, spellings: dict[str, str], key: Key) -> None:
    """Drop the nulls, and give each key its usual spelling. Of two spellings from different files, the later wins."""
    tidy = Table()
    for name, value in table.items():
        usual, source = spellings.get(_plain(name), name), table.sources[name]
        if tidy.sources.get(usual) == source:
            raise BadValue((*key, name), f"is another spelling of {usual}, which is set too")
        if value is not None:
            tidy.put(usual, merge(tidy.get(usual), value), source)
    table.clear()
    table.update(tidy)
    table.sources = tidy.sources


def _plain(name: str) -> str:
    return name.replace("_", "").lower()


def _is_slip(written: str, known: str) -> bool:
    """Whether one letter is wrong, missing or extra, or two have changed places. Short names differ so anyway."""
    one, other = written, known
    while one and one[0] == other[:1]:
        one, other = one[1:], other[1:]
    is_swapped = one[:2] == other[1::-1] and one[2:] == other[2:]
    return len(known) > 3 and (one[1:] in (other, other[1:]) or one == other[1:] or is_swapped)


def _json_type(kind: Any) -> type:
    origin = get_origin(kind) or kind
    if origin is dict or (isinstance(origin, type) and issubclass(origin, msgspec.Struct)):
        return dict
    return {tuple: list, bool: bool, str: str}.get(origin, NoneType)


def _scalar(kind: Any, value: Any) -> Any:
    base, *notes = get_args(kind) if get_origin(kind) is Annotated else (kind,)
    if base is timedelta:
        return parse_duration(str(value), notes[0])
    if kind == Size:
        return parse_size(str(value))
    if kind == TimeOfDay:
        return parse_time_of_day(str(value))
    if get_origin(base) is Literal:
        return _choice(get_args(base), value)
    if base is str and type(value) is int:  # Ids of users and chats are often written as numbers.
        return str(value)
    if base is str and "\0" in str(value):
        raise ValueError("must not hold a NUL character")
    try:
        # Not strict, because `${PORT}` can only give text.
        result = msgspec.convert(value.strip() if isinstance(value, str) else value, kind, strict=False)
        if not isinstance(result, float) or math.isfinite(result):
            return result
    except msgspec.ValidationError:
        pass
    words = {"gt": "above", "ge": "at least", "le": "at most"}
    bounds = [f"{words[op]} {limit}" for note in notes for op in words if (limit := getattr(note, op)) is not None]
    raise ValueError(", ".join([f"must be {_KINDS[base]}", *bounds]))


def _choice(choices: tuple[str, ...], value: Any) -> str:
    word = str(value).strip().lower()
    for candidate in (word, _OLD_NAMES.get(word)):
        if candidate in choices:
            return candidate
    raise ValueError(f"must be one of {', '.join(choices)}")
