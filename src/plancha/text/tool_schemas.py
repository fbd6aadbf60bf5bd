"""Tools' JSON schemas: the types that they give arguments, and a form that any template takes."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from plancha.text import loose_json
from plancha.text.loose_json import Number

Schema = Mapping[str, Any]

_KINDS = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}
_IMPLIED_KINDS = {"properties": "object", "items": "array", "prefixItems": "array"}
_MAX_OPTIONS = 256  # for one value, so that chains of references cannot make the work quadratic


class Unquoted(str):
    """A value between tags. Only the schema can tell whether it is text."""


class SchemaTypes:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._known: dict[tuple[int, ...], list[Schema]] = {}

    def options(self, schemas: Iterable[object]) -> list[Schema]:
        """What the schemas allow, through references and unions, in the order of writing."""
        pending = [each for each in schemas if isinstance(each, Mapping)][::-1]
        if (key := tuple(map(id, pending))) not in self._known:
            found: dict[int, Schema] = {}
            while pending and len(found) < _MAX_OPTIONS:
                if isinstance(schema := pending.pop(), Mapping) and id(schema) not in found:
                    found[id(schema)] = schema
                    pending.append(self._target(schema.get("$ref")))
                    for union in ("anyOf", "oneOf", "allOf"):
                        pending += _list(schema.get(union))[::-1]
            self._known[key] = list(filter(_kinds, found.values()))
        return self._known[key]

    def conform(self, value: Any, schemas: Iterable[object]) -> Any:
        """The value with the schemas' types, wherever it can be read as such. Nothing is lost."""
        options = self.options(schemas)
        readings = _meanings(value)
        fitting = (each for each in readings if any(_fits(each, option) for option in options))
        typed = (each for each in readings if any(_has_kind(each, option) for option in options))
        is_open = isinstance(value, Unquoted) and not options
        value = next(fitting, next(typed, readings[-1] if is_open else value))
        if isinstance(value, list):
            return [
                self.conform(item, (_item(option, place) for option in options))
                for place, item in enumerate(value)
            ]
        return self.conform_members(value, options) if isinstance(value, dict) else value

    def conform_members(self, value: dict[str, Any], schemas: Iterable[object]) -> dict[str, Any]:
        options = self.options(schemas)
        options = [each for each in options if _is_variant(value, each)] or options
        return {
            key: self.conform(item, (_property(option, key) for option in options))
            for key, item in value.items()
        }

    def _target(self, reference: object) -> Any:
        if not (isinstance(reference, str) and reference.startswith("#")):
            return None
        target: Any = self._root
        for step in reference.split("/")[1:]:
            target = _mapping(target).get(step.replace("~1", "/").replace("~0", "~"))
        return target


def plain_tool(tool: Schema) -> Schema:
    """The tool with one type for each schema, and the other keywords in its description."""
    root = _mapping(_mapping(tool.get("function")).get("parameters"))
    types, written = SchemaTypes(root), set[int]()

    def plain(given: object, kind: str = "") -> dict[str, Any]:
        first = next((each for each in types.options([given]) if _kinds(each) != ["null"]), {})
        # A definition is written out once, or references could make the schema endless.
        schema = {**({} if id(first) in written else first), **_mapping(given)}
        written.add(id(first))
        kind = kind or next((each for each in _kinds(first) if each != "null"), "string")
        result: dict[str, Any] = {"type": kind}
        if kind == "object":
            properties = _mapping(schema.pop("properties", None))
            result["properties"] = {key: plain(each) for key, each in properties.items()}
            result["required"] = list(map(str, _list(schema.pop("required", None))))
        elif kind == "array":
            result["items"] = plain(schema.pop("items", None))
        elif kind == "string" and all(isinstance(v, str) for v in _list(schema.get("enum")) or [0]):
            result["enum"] = schema.pop("enum")
        description = str(schema.pop("description", None) or "")
        shown = ("$defs", "definitions", *(["type"] if schema.get("type") == kind else []))
        if rest := {key: each for key, each in schema.items() if key not in shown}:
            description = f"{description} {json.dumps(rest, ensure_ascii=False)}".lstrip()
        return result | {"description": description}

    function = {**_mapping(tool.get("function")), "parameters": plain(root, "object")}
    function["description"] = str(function.get("description", ""))
    return {"type": "function", "function": function}


def _meanings(value: Any) -> list[Any]:
    """What a model may have meant by a value, the likeliest first."""
    if not isinstance(value, str):
        whole = [value.whole()] if isinstance(value, Number) else []
        return [value] if value is None else [value, *whole, loose_json.write(value)]
    try:
        parsed = loose_json.parse(value)
    except loose_json.Malformed:
        return [value]
    if isinstance(parsed, str):  # the quotes are part of the text
        return [value]
    if isinstance(value, Unquoted) and (parsed is None or isinstance(parsed, list | dict)):
        return [parsed, value, parsed]
    return [value, *([parsed.whole()] if isinstance(parsed, Number) else []), parsed]


def _kind(value: object) -> str:
    if isinstance(value, Number):
        return "integer" if value.text.lstrip("-").isdigit() else "number"
    return next((name for kind, name in _KINDS.items() if isinstance(value, kind)), "number")


def _kinds(schema: Schema) -> list[str]:
    if "type" in schema:
        return [each for each in _list(schema["type"]) or [schema["type"]] if isinstance(each, str)]
    implied = [kind for key, kind in _IMPLIED_KINDS.items() if key in schema]
    return list(map(_kind, _values(schema)[:_MAX_OPTIONS])) or implied


def _values(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else _list(schema.get("enum"))


def _has_kind(value: object, schema: Schema) -> bool:
    kind, kinds = _kind(value), _kinds(schema)
    return kind in kinds or (kind == "integer" and "number" in kinds)


def _fits(value: object, schema: Schema) -> bool:
    values = _values(schema)
    plain = float(value.text) if isinstance(value, Number) else value
    return _has_kind(value, schema) and (not values or plain in values)


def _is_variant(value: dict[str, Any], schema: Schema) -> bool:
    """Whether the object's tag, if it has one, picks this member of a union."""
    tags = ((item, _values(_mapping(_property(schema, key)))) for key, item in value.items())
    return all(item in values for item, values in tags if values and isinstance(item, str))


def _property(schema: Schema, key: str) -> object:
    return _mapping(schema.get("properties")).get(key, schema.get("additionalProperties"))


def _item(schema: Schema, place: int) -> object:
    leading = _list(schema.get("prefixItems") or schema.get("items"))
    return leading[place] if place < len(leading) else schema.get("items")


def _mapping(value: object) -> Schema:
    return value if isinstance(value, Mapping) else {}


def _list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
