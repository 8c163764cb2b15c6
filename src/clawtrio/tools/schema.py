"""JSON Schemas of parameters, in the plain and short form that every model API takes."""

from __future__ import annotations

from collections.abc import Mapping
from inspect import Parameter
from typing import Any, Final

import msgspec

Schema = dict[str, Any]

UNLISTED: Final = msgspec.Meta(extra_json_schema={"unlisted": True})
"""Marks a parameter that is accepted, but not shown to the model."""


def object_schema(parameters: Mapping[str, Parameter]) -> Schema:
    schemas, definitions = msgspec.json.schema_components([each.annotation for each in parameters.values()])
    inliner = _Inliner(definitions)
    properties = {}
    for (name, parameter), schema in zip(parameters.items(), schemas, strict=True):
        if isinstance(parameter.default, (str, int, float)) and parameter.default:
            schema["default"] = msgspec.to_builtins(parameter.default)
        if "unlisted" not in schema:
            properties[name] = schema
    required = [name for name, parameter in parameters.items() if parameter.default is parameter.empty]
    whole: Schema = inliner.inline({"type": "object", "properties": properties, "required": required})
    if inliner.recursive:
        whole["$defs"] = {name: inliner.inline(schema, tuple(definitions)) for name, schema in definitions.items()}
    return whole


class _Inliner:
    """Replaces references by what they name. Only a type that contains itself keeps one."""

    def __init__(self, definitions: dict[str, Schema]) -> None:
        self._definitions = definitions
        self.recursive = False

    def inline(self, schema: Any, inside: tuple[str, ...] = ()) -> Any:
        if isinstance(schema, list):
            return [self.inline(each, inside) for each in schema]
        if not isinstance(schema, dict):
            return schema
        result = {key: value for key, value in schema.items() if key not in ("title", "discriminator")}
        if name := result.get("$ref", "").rpartition("/")[2]:
            if name in inside:
                self.recursive = True
                return result
            del result["$ref"]
            return self.inline(self._definitions[name] | result, (*inside, name))
        required = result.pop("required", ())
        for key in result.keys() & {"items", "prefixItems", "anyOf", "additionalProperties"}:
            result[key] = self.inline(result[key], inside)
        if "properties" in result:
            result["properties"] = {
                name: self.inline(each if name in required else _without_null(each), inside)
                for name, each in result["properties"].items()
            }
        if required:
            result["required"] = required
        if "enum" in result and all(isinstance(choice, str) for choice in result["enum"]):
            result["type"] = "string"
        return result


def _without_null(schema: Schema) -> Schema:
    """What can be left out need not be described as nullable too."""
    choices = [choice for choice in schema.get("anyOf", ()) if choice != {"type": "null"}]
    rest = {key: value for key, value in schema.items() if key != "anyOf" and (key, value) != ("default", None)}
    if len(choices) == 1:
        return dict(choices[0]) | rest
    return {"anyOf": choices} | rest if choices else rest
