"""A grammar for a call's arguments in a notation other than JSON: tags, Python's or Gemma's.

It covers the schemas that tools usually have, and never allows what a schema does not. For any
other there is JSON, which every notation's parser reads too.
"""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from plancha.text.dialects import MARKER, CallStyle
from plancha.text.json_schema import JSON_LAYOUT, Schema
from plancha.text.reply_grammar import literal

_KEY = re.compile(r"[\w.+$-]{1,128}", re.ASCII)
_ROOT_KEYWORDS = {"$defs", "$schema", "definitions"}
_OBJECT_KEYWORDS = {"additionalProperties", "properties", "required", "type"}
_STRING_KEYWORDS = {"maxLength", "minLength", "type"}
_MAX_DEPTH = 8
_DEFINITION = re.compile(r"#/(\$defs|definitions)/([^/~%]+)")


class Notation(NamedTuple):
    """What a grammar's process needs of a style. It travels as JSON."""

    key_head: str  # the tags around a value, if it has them
    value_tail: str
    quote: str
    special_ids: Mapping[str, int | None]

    @classmethod
    def of(cls, style: CallStyle, special_ids: Mapping[str, int | None]) -> "Notation | None":
        head, tail = (style.tags.head, style.tags.tail) if style.tags else ("", "")
        return cls(head, tail, style.quote, special_ids) if style.has_own_arguments else None


class _NeedsJsonError(Exception):
    pass


def write_arguments(schema: Any, notation: Notation, *, is_strict: bool) -> str | None:
    """Lark, or None if only JSON will do."""
    try:
        return _Writer(schema, notation, is_strict).write()
    except (_NeedsJsonError, TypeError, AttributeError):  # a malformed schema is refused as JSON
        return None


class _Writer:
    def __init__(self, root: Schema, notation: Notation, is_strict: bool) -> None:
        self._root = root
        self._notation = notation
        self._is_strict = is_strict
        self._rules: dict[str, str] = {}  # each body's name
        self._definitions: dict[str, str] = {}  # each one's body, by its name

    def write(self) -> str:
        references = re.findall(r'"\$ref": "([^"]*)"', json.dumps(self._root))
        root = {key: each for key, each in self._root.items() if key not in _ROOT_KEYWORDS}
        if not (all(map(_DEFINITION.fullmatch, references)) and _is_record(root)):
            raise _NeedsJsonError
        if self._notation.quote:
            start = self._quoted(root)
        elif self._notation.key_head:
            tagged = {key: self._tagged(key, each) for key, each in _properties(root).items()}
            start = self._members(root, tagged, "")
        else:
            named = {
                key: f'"{key}=" {self._python(each)}' for key, each in _properties(root).items()
            }
            start = self._members(root, named, '", "')
        rules = self._definitions | {name: body for body, name in self._rules.items()}
        return "\n".join([f"start: {start}", *(f"{name}: {body}" for name, body in rules.items())])

    def _members(self, schema: Schema, members: Mapping[str, str], separator: str) -> str:
        """In order, with any that are not required left out."""
        first = later = '""'
        for key, member in reversed([*members.items()]):
            is_optional = key not in schema.get("required", ())
            first = self._rule(f"{member} {later}" + f" | {first}" * is_optional)
            later = self._rule(f"({separator} {member}){'?' * is_optional} {later}")
        return first

    def _tagged(self, key: str, schema: Any) -> str:
        """Text stands as it is, and anything else is JSON."""
        tail, options = self._notation.value_tail, self._options(schema)
        head = self._literal(self._notation.key_head.replace("KEY", key))
        texts = [each for each in options if each.get("type", "string") == "string"]
        if any(not isinstance(each.get("type", ""), str) for each in options):
            raise _NeedsJsonError
        if not texts:
            return f"{head} {self._json(schema)} {self._literal(tail)}"
        others = [each for each in options if each not in texts]
        if all("enum" in each for each in texts) and all(
            each == {"type": "null"} for each in others
        ):
            words = [word for each in texts for word in _words(each)] + ["null"] * len(others)
            return f"{head} ({' | '.join(self._literal(word + tail) for word in words)})"
        # Only the schema tells the text 5 from the number, and it may then read what is not valid.
        is_clear = not self._is_strict or all(each == {"type": "null"} for each in others)
        if len(texts) > 1 or not is_clear or (others and texts[0].keys() - {"type"}):
            raise _NeedsJsonError
        tags = (self._notation.key_head.partition("KEY")[0].strip(), *MARKER.findall(tail))
        return f"{head} {self._text_through(texts[0], tail, *tags)}"

    def _python(self, schema: Any) -> str:
        return '("True" | "False")' if schema == {"type": "boolean"} else self._json(schema)

    def _quoted(self, schema: Any) -> str:
        """Strings stand between marks of their own, and keys are bare and in alphabetical order."""
        if isinstance(schema, dict) and schema.keys() == {"$ref"}:
            if (name := f"definition_{schema['$ref'].encode().hex()}") not in self._definitions:
                self._definitions[name] = ""  # it may refer to itself
                self._definitions[name] = self._quoted(self._target(schema["$ref"]))
            return name
        if not isinstance(schema, dict):
            return self._json(schema)
        quote, kind = self._notation.quote, schema.get("type")
        if len(options := _union(schema)) > 1:
            return self._rule(" | ".join(map(self._quoted, options)))
        if kind == "string" and schema.keys() == {"type", "enum"}:
            return f"({' | '.join(self._literal(quote + word + quote) for word in _words(schema))})"
        if kind == "string" and schema.keys() <= _STRING_KEYWORDS:
            return f"{self._literal(quote)} {self._text_through(schema, quote, quote)}"
        if kind == "array" and schema.keys() == {"type", "items"}:
            item = self._rule(self._quoted(schema["items"]))
            return f'"[" ({item} ("," {item})*)? "]"'
        if _is_record(schema):
            ordered = sorted(_properties(schema).items(), key=lambda item: item[0].lower())
            members = {key: f'"{key}:" {self._quoted(each)}' for key, each in ordered}
            return '"{" ' + self._members(schema, members, '","') + ' "}"'
        return self._json(schema)

    def _text_through(self, schema: Schema, ending: str, *excluded: str) -> str:
        """Text with none of the notation's marks. As lexemes are greedy, it has its ending."""
        if schema.keys() - _STRING_KEYWORDS:
            raise _NeedsJsonError
        lengths = f"{schema.get('minLength', 0):d},{schema.get('maxLength', '')}"
        marks = " | ".join(json.dumps(each) for each in excluded if each)
        words = self._literal(ending)
        text, _, rest = words.partition("<[") if "<[" in words else (words, "", "")
        body = f"(/(?s:.{{{lengths}}})/ & ~(/(?s:.*)/ ({marks}) /(?s:.*)/)) {text}"
        return self._rule(body, "TEXT") + f" <[{rest}" * bool(rest)

    def _options(self, schema: Any, depth: int = 0) -> list[Schema]:
        """What a schema allows, as several that each have one type, or none at all."""
        if schema is True:
            return [{}]
        if depth > _MAX_DEPTH or not isinstance(schema, dict):
            raise _NeedsJsonError
        if schema.keys() == {"$ref"}:
            return self._options(self._target(schema["$ref"]), depth + 1)
        if len(options := _union(schema)) > 1:
            return [each for option in options for each in self._options(option, depth + 1)]
        return options

    def _target(self, reference: str) -> Any:
        _, section, name = reference.split("/")
        return self._root.get(section, {}).get(name)

    def _json(self, schema: Any) -> str:
        if not isinstance(schema := {} if schema is True else schema, dict):
            raise _NeedsJsonError
        if "$ref" in json.dumps(schema):
            schema = schema | {key: self._root[key] for key in _ROOT_KEYWORDS & self._root.keys()}
        layout = {"x-guidance": JSON_LAYOUT | {"lenient": not self._is_strict}}
        return self._rule(f"%json {json.dumps(schema | layout)}")

    def _literal(self, text: str) -> str:
        return literal(text, self._notation.special_ids.get)

    def _rule(self, body: str, kind: str = "rule") -> str:
        return self._rules.setdefault(body, f"{kind}_{len(self._rules)}")


def _union(schema: Schema) -> list[Any]:
    if schema.keys() == {"anyOf"}:
        return list(schema["anyOf"]) if len(schema["anyOf"]) > 1 else [schema]
    if schema.keys() == {"type"} and isinstance(schema["type"], list):
        return [{"type": kind} for kind in schema["type"]]
    if schema.keys() <= {"const", "type"} and isinstance(schema.get("const"), str):
        return [{"type": "string", "enum": [schema["const"]]}]
    return [schema]


def _properties(schema: Schema) -> dict[str, Any]:
    return dict(schema.get("properties", {}))


def _is_record(schema: Schema) -> bool:
    """Whether it is an object whose keys are all known, and can stand bare."""
    keys = _properties(schema).keys()
    return (
        schema.get("type") == "object"
        and schema.keys() <= _OBJECT_KEYWORDS
        and bool(keys or schema.get("additionalProperties") is False)
        and schema.get("additionalProperties", False) is False
        and set(schema.get("required", ())) <= keys
        and all(map(_KEY.fullmatch, keys))
    )


def _words(schema: Schema) -> list[str]:
    words = schema["enum"]
    if (
        schema.keys() - {"type", "enum"}
        or not words
        or any(type(w) is not str or "<" in w for w in words)
    ):
        raise _NeedsJsonError
    return list(words)
