"""JSON as other programs really store it, and as every program can read it.

msgspec does the work. It refuses lone surrogates, invalid UTF-8, NaN and byte order marks, and those go to `json`.
"""

from __future__ import annotations

import math
import re
from typing import Any

import msgspec

MAX_DEPTH = 192  # No less than what the scanner lets through unflagged.


def decode(data: bytes | bytearray | memoryview, *, is_deep: bool = False) -> Any:
    """Decode what the scanner took for JSON. Containers below `MAX_DEPTH` become null if `is_deep`."""
    if is_deep:
        data = _flatten(bytes(data))
    try:
        return msgspec.json.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError):
        import json

        return _mend(json.loads(str(data, "utf-8-sig", "replace"), parse_int=_integer))


def encode(value: Any) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        return msgspec.json.encode(_mend(value))


def _integer(digits: str) -> int | float:
    # Python refuses to convert thousands of digits to an int.
    return int(digits) if len(digits) < 100 else float(digits)


def _mend(value: Any) -> Any:
    """Join the halves of surrogate pairs that meet, replace the others, and drop numbers that JSON does not have."""
    match value:
        case str():
            return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        case float() if not math.isfinite(value):
            return None
        case dict():
            return {_mend(key): _mend(item) for key, item in value.items()}
        case list() | tuple():
            return tuple(map(_mend, value)) if isinstance(value, tuple) else list(map(_mend, value))
        case msgspec.Struct():
            return type(value)(**_mend(msgspec.structs.asdict(value)))
    return value


def _flatten(data: bytes) -> bytes:
    parts, depth, kept_from = [], 0, 0
    for token in re.finditer(rb'"(?:[^"\\]++|\\.)*+"|([\[{])|([\]}])', data):
        if token[1]:
            depth += 1
            if depth == MAX_DEPTH + 1:
                parts += [data[kept_from : token.start()], b"null"]
        elif token[2]:
            depth -= 1
            if depth == MAX_DEPTH:
                kept_from = token.end()
    return b"".join([*parts, data[kept_from:]])
