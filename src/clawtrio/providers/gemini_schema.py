"""Narrows a JSON Schema to the part of OpenAPI that Gemini takes. One keyword outside it fails the whole request."""

from __future__ import annotations

from typing import Any, Final

Json = dict[str, Any]

_KEPT: Final = ("description", "minimum", "maximum", "minItems", "maxItems", "minLength", "maxLength", "nullable")
_TYPE_NAMES: Final = {str: "string", bool: "boolean", int: "integer", float: "number"}
MAX_DEPTH: Final = 24
MAX_REFERENCES: Final = 500
"""References are written out in place, so a few that name each other could otherwise grow without bound."""


def gemini_schema(schema: Json) -> Json:
    narrowed = _Narrower(schema).narrow(schema, ())
    if alternatives := narrowed.pop("anyOf", None):  # The root must be one object.
        merged = {name: value for choice in alternatives for name, value in choice.get("properties", {}).items()}
        narrowed |= {"type": "object", "properties": merged | narrowed.get("properties", {})}
    return narrowed


class _Narrower:
    def __init__(self, root: Json) -> None:
        self._root = root
        self._references = 0

    def narrow(self, schema: Any, path: tuple[str, ...]) -> Json:
        """`path` has an item for each level above: the reference that led there, if one did."""
        if not isinstance(schema, dict) or len(path) > MAX_DEPTH:
            return {}
        if "$ref" in schema or "allOf" in schema:
            return self._written_out(schema, path)
        path = (*path, "")
        narrowed = {name: schema[name] for name in _KEPT if name in schema}
        kinds = schema.get("type") or ("object" if "properties" in schema else "array" if "items" in schema else [])
        kinds = kinds if isinstance(kinds, list) else [kinds]
        choices = schema.get("anyOf") or schema.get("oneOf") or []
        if len(kinds) > 1:
            choices, kinds = [{**schema, "type": kind} for kind in kinds], []
        if kinds:
            narrowed |= {"type": kinds[0], **self._members(kinds[0], schema, path)}
        if choices and not narrowed.get("properties"):
            narrowed = self._union([self.narrow(choice, path) for choice in choices]) | narrowed
        return narrowed | _values(schema, narrowed)

    def _written_out(self, schema: Json, path: tuple[str, ...]) -> Json:
        rest = {name: value for name, value in schema.items() if name not in ("$ref", "allOf")}
        reference = str(schema.get("$ref", ""))
        parts = [self.narrow(part, (*path, "")) for part in schema.get("allOf", ())]
        if reference:
            self._references += 1
            is_endless = reference in path or self._references > MAX_REFERENCES
            parts.append({"type": "object"} if is_endless else self.narrow(self._find(reference), (*path, reference)))
        merged: Json = {}
        for part in (*parts, self.narrow(rest, path)):
            for name, value in part.items():
                if name in merged and name in ("properties", "required"):
                    value = merged[name] | value if name == "properties" else merged[name] + value
                merged[name] = value
        return merged

    def _find(self, reference: str) -> Any:
        node: Any = self._root
        for step in reference.split("/")[1:]:
            node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
        return node

    def _members(self, kind: str, schema: Json, path: tuple[str, ...]) -> Json:
        if kind == "array":
            items = schema.get("items") or schema.get("prefixItems")
            return {"items": self.narrow(items[0] if isinstance(items, list) else items, path) or {"type": "string"}}
        if kind != "object" or not schema.get("properties"):
            return {}
        properties = {name: self.narrow(value, path) for name, value in schema["properties"].items()}
        required = [name for name in schema.get("required", ()) if name in properties]
        return {"properties": properties, **({"required": required} if required else {})}

    def _union(self, choices: list[Json]) -> Json:
        real = [choice for choice in choices if choice.get("type") != "null"]
        nullable = {"nullable": True} if len(real) < len(choices) else {}
        if len(real) > 1 and all("enum" in choice for choice in real):
            real = [{"type": "string", "enum": [value for choice in real for value in choice["enum"]]}]
        return ({"anyOf": real} if len(real) > 1 else real[0] if real else {}) | nullable


def _values(schema: Json, narrowed: Json) -> Json:
    """Only strings can be enumerated. Other values are named in the description."""
    values = [value for value in schema.get("enum", [schema.get("const")]) if value is not None]
    if not values:
        return {}
    if all(isinstance(value, str) for value in values):
        return {"type": "string", "enum": values}
    description = f"{narrowed.get('description', '')} One of: {', '.join(map(str, values))}.".lstrip()
    return {"type": narrowed.get("type") or _TYPE_NAMES.get(type(values[0]), "string"), "description": description}
