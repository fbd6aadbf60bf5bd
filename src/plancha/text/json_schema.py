"""Taking out of a JSON schema what need not, or cannot, be enforced."""

from collections.abc import Callable
from typing import Any

Schema = dict[str, Any]

# Given a free choice of white space, small models can fall into writing nothing else.
JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

_HOLD_SCHEMAS = {
    *("additionalItems", "additionalProperties", "allOf", "anyOf", "contains", "else", "if"),
    *("items", "not", "oneOf", "prefixItems", "propertyNames", "then"),
    *("unevaluatedItems", "unevaluatedProperties"),
}
_NAME_SCHEMAS = {"$defs", "definitions", "dependentSchemas", "patternProperties", "properties"}
_ANNOTATIONS = {
    *("$comment", "$vocabulary", "contentSchema", "default", "deprecated", "description"),
    *("examples", "title"),
}
# Keywords that llguidance lacks, by the one type that they apply to.
_TYPE_OF = {
    **dict.fromkeys(["contains", "unevaluatedItems", "uniqueItems"], "array"),
    **dict.fromkeys(["dependencies", "dependentRequired", "dependentSchemas"], "object"),
    **dict.fromkeys(["propertyNames", "unevaluatedProperties"], "object"),
}
# JSON Schema's own. Any other, such as OpenAPI's int32 or password, is only a note.
_FORMATS = (
    *("date", "date-time", "duration", "email", "hostname", "idn-email", "idn-hostname", "ipv4"),
    *("ipv6", "iri", "iri-reference", "json-pointer", "regex", "relative-json-pointer", "time"),
    *("uri", "uri-reference", "uri-template", "uuid"),
)


def simplified(schema: Schema) -> Any:
    """A schema that accepts the same values, without the keywords that constrain nothing."""

    def simplify(node: Schema) -> Schema | bool:
        if _accepts_all(node.get("not")):  # as Zod writes an optional value
            return False
        return {key: value for key, value in node.items() if not _is_vacuous(key, node)}

    return _rewritten(schema, simplify)


def without(schema: Schema, is_unwanted: Callable[[str, Any], bool]) -> Any:
    """A schema that lacks, at every level, the keywords picked out by their name and value."""
    return _rewritten(schema, lambda node: {k: v for k, v in node.items() if not is_unwanted(k, v)})


def _rewritten(node: Any, change: Callable[[Schema], Schema | bool]) -> Any:
    if isinstance(node, list):
        return [_rewritten(each, change) for each in node]
    if not isinstance(node, dict):
        return node
    inner = {key: _rewritten(node[key], change) for key in node.keys() & _HOLD_SCHEMAS}
    for key in node.keys() & _NAME_SCHEMAS:
        if isinstance(node[key], dict):
            inner[key] = {name: _rewritten(each, change) for name, each in node[key].items()}
    return change(node | inner)


def _accepts_all(node: object) -> bool:
    return node is True or node == {}


def _is_vacuous(keyword: str, node: Schema) -> bool:
    value, types = node[keyword], node.get("type")
    types = types if isinstance(types, list) else [types]
    if keyword in _TYPE_OF and all(types) and _TYPE_OF[keyword] not in types:
        return True
    match keyword:
        case "format":
            return value not in _FORMATS
        case "propertyNames":
            return _accepts_all(value) or value == {"type": "string"}
        case "uniqueItems":
            return value is False or node.get("maxItems") in (0, 1)
        case "not":
            return value is False
        case "if" | "then" | "else":
            branches = (node.get(each, True) for each in ("then", "else"))
            return "if" not in node or all(map(_accepts_all, branches))
        case "contains" | "minContains" | "maxContains":
            is_unbounded = node.get("minContains") == 0 and "maxContains" not in node
            return "contains" not in node or is_unbounded
        case "unevaluatedProperties":
            return _accepts_all(value) or "additionalProperties" in node
        case "unevaluatedItems":
            return _accepts_all(value) or isinstance(node.get("items"), dict | bool)
        case "dependencies" | "dependentRequired" | "dependentSchemas":
            return isinstance(value, dict) and all(
                each == [] or _accepts_all(each) for each in value.values()
            )
    return keyword in _ANNOTATIONS
