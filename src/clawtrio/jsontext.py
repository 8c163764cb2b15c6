"""Text and JSON from JavaScript programs, which write half a surrogate pair when they cut a string inside an emoji."""

from __future__ import annotations

import re
from typing import Any, Final, TypeVar, overload

import msgspec

T = TypeVar("T")

# An escaped backslash and a whole pair are matched too, so that neither is taken for the start of a lone half.
_ESCAPE: Final = rb"\\(?:\\|u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|(u[dD][89a-fA-F][0-9a-fA-F]{2}))"


def well_formed(text: str) -> str:
    """Join the surrogate halves that meet, and turn the rest into U+FFFD."""
    if text.isascii():
        return text
    try:
        text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    return text


def escaped(text: str) -> str:
    """Text that can neither forge a line, nor drive a terminal, nor hide a part of itself from its reader."""
    return text if text.isprintable() else "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


@overload
def decode_json(data: bytes | str, decoder: None = None) -> Any: ...
@overload
def decode_json(data: bytes | str, decoder: msgspec.json.Decoder[T]) -> T: ...
def decode_json(data: bytes | str, decoder: msgspec.json.Decoder[Any] | None = None) -> Any:
    """Decode JSON, reading a lone surrogate escape as U+FFFD. Any bad input raises `msgspec.DecodeError`."""
    decode = msgspec.json.decode if decoder is None else decoder.decode
    if isinstance(data, str):
        data = well_formed(data).encode()
    try:
        try:
            return decode(data)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            repaired = re.sub(_ESCAPE, lambda found: rb"\ufffd" if found[1] else found[0], data)
            if repaired == data:
                raise
            return decode(repaired)
    except RecursionError:
        raise msgspec.DecodeError("JSON is nested too deeply") from None
    except UnicodeDecodeError:
        raise msgspec.DecodeError("JSON is not valid UTF-8") from None
