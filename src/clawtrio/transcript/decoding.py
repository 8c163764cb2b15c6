"""From a stored line to its message, typed or as it was stored. No JSON is too odd for either."""

from __future__ import annotations

from datetime import UTC, datetime
from functools import cache
from typing import Any, TypeVar, cast

import msgspec

from clawtrio.messages import Message
from clawtrio.transcript.scanner import BRANCH_SUMMARY, COMPACTION, CUSTOM_MESSAGE, DEEP, MESSAGE, Line

S = TypeVar("S", bound=msgspec.Struct)

# The entries that become messages: their role, and the fields that they hand on.
_MADE_FROM_ENTRY = {
    CUSTOM_MESSAGE: ("custom", ("customType", "content", "display", "details")),
    BRANCH_SUMMARY: ("branchSummary", ("summary", "fromId")),
    COMPACTION: ("compactionSummary", ("summary", "tokensBefore")),
}


class Stored(msgspec.Struct, rename="camel"):
    message: Message
    run_ids: tuple[str, ...] = ()


_decode_regular = msgspec.json.Decoder(Stored).decode


def stored_message(line: Line) -> dict[str, Any] | None:
    """The message of an entry in pi's shape, with every field. None if it has none."""
    if line.kind == MESSAGE:
        return _message_in(line.fields())
    if line.kind not in _MADE_FROM_ENTRY:
        return None
    fields = line.fields()
    if line.kind == BRANCH_SUMMARY and not fields.get("summary"):
        return None
    role, names = _MADE_FROM_ENTRY[line.kind]
    handed_on = {name: fields[name] for name in names if name in fields}
    return {"role": role, **handed_on, "timestamp": epoch_ms(fields.get("timestamp")) or 0}


def typed_message(line: Line) -> Stored | None:
    """None if the entry has no message, or one with an unknown role."""
    if line.kind != MESSAGE:
        fields: dict[str, Any] = {"message": stored_message(line)}
    else:
        if not line.flags & DEEP:
            try:
                return _decode_regular(line.raw)
            except (msgspec.DecodeError, UnicodeDecodeError):
                pass
        fields = line.fields()
    if not _message_in(fields):
        return None
    stored = coerce(fields, Stored)
    return stored if stored.message is not None else None


def epoch_ms(iso_time: object) -> int | None:
    """None for anything but an ISO time. One without a zone is taken as UTC."""
    try:
        time = datetime.fromisoformat(cast(str, iso_time))
    except (TypeError, ValueError):
        return None
    return round((time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp() * 1000)


def _message_in(fields: dict[str, Any]) -> dict[str, Any] | None:
    message = fields.get("message")
    if not isinstance(message, dict):
        return None
    if message.get("role") == "hookMessage":  # Its name until version 3.
        message["role"] = "custom"
    return message


def coerce(value: Any, cls: type[S]) -> S:
    """The nearest `cls` to a JSON value. What is missing or makes no sense gets its default, or else is empty."""
    return cast(S, _coerce(value, _shape_of(cls)))


@cache
def _shape_of(cls: type) -> msgspec.inspect.Type:
    return msgspec.inspect.type_info(cls)


def _coerce(value: Any, shape: msgspec.inspect.Type) -> Any:
    shapes = msgspec.inspect
    match shape:
        case shapes.StrType():
            return value if isinstance(value, str) else str(value) if isinstance(value, int | float) else ""
        case shapes.IntType():
            return int(_number(value))
        case shapes.FloatType():
            return float(_number(value))
        case shapes.BoolType():
            return value is True
        case shapes.DictType():
            return value if isinstance(value, dict) else {}
        case shapes.StructType():
            return _coerce_struct(value if isinstance(value, dict) else {}, shape)
        case shapes.VarTupleType():
            items = value if isinstance(value, list) else [value] if value else []
            coerced = (_coerce(item, shape.item_type) for item in items)
            return tuple(item for item in coerced if item is not None)
        case shapes.UnionType():
            return _coerce_union(value, shape.types)
    return value


def _number(value: Any) -> float:
    return value if type(value) in (int, float) and abs(value) < 1e15 else 0


def _coerce_struct(value: dict[str, Any], shape: msgspec.inspect.StructType) -> Any:
    given = (field for field in shape.fields if field.required or value.get(field.encode_name) is not None)
    return shape.cls(**{field.name: _coerce(value.get(field.encode_name), field.type) for field in given})


def _coerce_union(value: Any, shapes: tuple[msgspec.inspect.Type, ...]) -> Any:
    tagged = {shape.tag: shape for shape in shapes if isinstance(shape, msgspec.inspect.StructType) and shape.tag}
    if not tagged:  # Either `X | None`, or content: a string or blocks.
        wants_last = isinstance(value, list | dict) and isinstance(shapes[-1], msgspec.inspect.VarTupleType)
        return _coerce(value, shapes[-1 if wants_last else 0])

    fields = value if isinstance(value, dict) else {"text": value}
    for tag, shape in tagged.items():
        if fields.get(shape.tag_field) == tag:
            return _coerce_struct(fields, shape)
    # A bare string, or a block of a type that is not known here, may still have words in it.
    has_words = "text" in tagged and isinstance(fields.get("text"), str)
    return _coerce_struct(fields, tagged["text"]) if has_words else None
