"""A server's tools and results, in the shapes that a model API takes. No I/O."""

from __future__ import annotations

import base64
import re
import zlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Final

import msgspec
from msgspec import Struct

from clawtrio.messages import Image, Text
from clawtrio.tools.api import Content

_IMAGE_TYPES: Final = ("image/png", "image/jpeg", "image/gif", "image/webp")
_MAX_IMAGE_CHARS: Final = 27_000_000


class Hello(Struct, frozen=True, rename="camel"):
    """The answer to `initialize` or to `server/discover`."""

    protocol_version: str = ""
    supported_versions: list[str] = []
    capabilities: dict[str, Any] = {}


class Listed(Struct, frozen=True, rename="camel"):
    name: str
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    execution: dict[str, Any] | None = None


class Listing(Struct, frozen=True, rename="camel"):
    tools: list[Listed] = []
    next_cursor: str | None = None


class Result(Struct, frozen=True, rename="camel"):
    content: list[dict[str, Any]] | None = None
    structured_content: Any = None
    is_error: bool | None = None
    result_type: str | None = None
    input_requests: Any = None
    request_state: str | None = None


def tool_name(server: str, name: str, taken: Collection[str]) -> str:
    """`<server>__<name>`, as far as model APIs allow it."""
    plain = re.sub(r"[^A-Za-z0-9_-]", "-", f"{server}__{name}")
    plain = plain if plain[0].isalpha() else f"mcp-{plain}"
    if len(plain) <= 64 and plain not in taken:
        return plain
    return f"{plain[:55]}-{zlib.crc32(f'{server} {name}'.encode()):08x}"


def parameters_of(listed: Listed) -> dict[str, Any]:
    schema = {key: value for key, value in (listed.input_schema or {}).items() if key != "$schema"}
    return {"properties": {}} | schema | {"type": "object"}


def routing_headers(request: Mapping[str, Any], schemas: Mapping[str, Any]) -> dict[str, str]:
    """What a stateless request repeats of its body, for proxies to route by."""
    headers, params = {"mcp-method": request.get("method", "")}, request.get("params", {})
    if request.get("method") == "tools/call":
        headers |= {"mcp-name": params["name"], **dict(_mirrored(schemas.get(params["name"]), params["arguments"]))}
    is_plain = r"(?!=\?base64\?)(?:[!-~](?:[ -~]*[!-~])?)?"
    return {
        name: value if re.fullmatch(is_plain, value) else f"=?base64?{base64.b64encode(value.encode()).decode()}?="
        for name, value in headers.items()
    }


def _mirrored(schema: Any, value: Any) -> Iterator[tuple[str, str]]:
    if not isinstance(schema, dict):
        return
    if isinstance(value, dict) and isinstance(properties := schema.get("properties"), dict):
        for name, item in value.items():
            yield from _mirrored(properties.get(name), item)
    elif isinstance(value, str | int) and (name := schema.get("x-mcp-header")):
        yield f"mcp-param-{name}", value if isinstance(value, str) else str(value).lower()


def content_of(result: Result) -> Content:
    if not result.content and result.structured_content is not None:
        return (Text(msgspec.json.encode(result.structured_content).decode()),)
    return tuple(map(_block, result.content or ()))


def _block(block: dict[str, Any]) -> Text | Image:
    kind = block.get("type")
    fields = block["resource"] if isinstance(block.get("resource"), dict) else block
    data, mime_type = fields.get("data") or fields.get("blob"), fields.get("mimeType")
    if isinstance(text := fields.get("text"), str):
        return Text(text)
    if mime_type in _IMAGE_TYPES and isinstance(data, str) and len(data) <= _MAX_IMAGE_CHARS:
        return Image(data, mime_type)
    if kind == "resource_link":
        return Text(f"[{fields.get('name')}]({fields.get('uri')})")
    return Text(f"[The tool returned {kind} content ({mime_type}) that cannot be shown.]")
