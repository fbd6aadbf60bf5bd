"""Translating a request's constraints into llguidance's grammar notation."""

import json
from collections.abc import Callable
from typing import Any

import llguidance
from llguidance import LLMatcher

from plancha.text.argument_grammar import Notation, write_arguments
from plancha.text.json_schema import JSON_LAYOUT, Schema, simplified, without

# These become regular expressions, which is where most of a schema's cost can lie.
_COSTLY = {"format", "maxLength", "minLength", "multipleOf", "pattern", "patternProperties"}
# Each of these can be tried alone, as it refers to no other part of the schema.
_SELF_CONTAINED = {
    *("const", "enum", "exclusiveMaximum", "exclusiveMinimum", "maxItems", "maximum", "minItems"),
    *("minimum", "required", "type", *_COSTLY - {"patternProperties"}),
}


def write_source(spec: dict[str, Any], is_special: Callable[[str], bool]) -> str:
    """The grammar for `spec`: an `answer`'s form, a `reply`'s Lark or both, and its `tools`."""
    answer = spec["answer"] and _answer(spec["answer"], is_special)
    if not spec["reply"]:
        return str(answer)
    grammars = [{"name": "reply", "lark_grammar": spec["reply"]}]
    if answer and spec["must_call"]:  # there will be no answer, but a fault is still a fault
        if fault := LLMatcher.validate_grammar(answer):
            raise ValueError(fault)
    elif answer:
        grammars += _named("answer", answer)
    for index, (schema, is_strict) in enumerate(spec["tools"]):
        schema = {"type": "object", **schema}
        if not schema.get("properties") and schema.keys() <= {"type", "properties", "required"}:
            schema["additionalProperties"] = False
        schema = schema if is_strict else _loosened(schema, spec["is_retry"])
        source = _schema(schema, lenient=not is_strict)
        if spec["notation"] and not spec["is_retry"]:
            notation = Notation(*spec["notation"])
            source = write_arguments(simplified(schema), notation, is_strict=is_strict) or source
        grammars += _named(f"arguments_{index}", source)
    return json.dumps({"grammars": grammars}, ensure_ascii=False)


def _answer(form: dict[str, Any], is_special: Callable[[str], bool]) -> str:
    if form["regex"] is not None:
        # This reads \d as the ten ASCII digits, not as those of every script.
        return f"start: /{llguidance.regex_to_lark(form['regex'], 'd')}/"
    if form["grammar"] is not None:
        return llguidance.grammar_from("grammar", form["grammar"])
    if form["choice"] is not None:
        options = " | ".join(json.dumps(each, ensure_ascii=False) for each in form["choice"])
        return f"start: {options}"
    if form["structural_tag"] is not None:
        return _structural_tag(json.loads(form["structural_tag"]), is_special)
    schema = {"type": "object"} if form["json_object"] else form["json"]
    return _schema(json.loads(schema) if isinstance(schema, str) else schema)


def _structural_tag(spec: Any, is_special: Callable[[str], bool]) -> str:
    if not isinstance(spec, dict) or not {"structures", "triggers"} <= spec.keys():
        raise ValueError("a structural tag must have structures and triggers")
    tags = []
    for each in spec["structures"]:
        if not (trigger := next(filter(each["begin"].startswith, spec["triggers"]), None)):
            raise ValueError("each structure must begin with a trigger")
        schema = simplified(each["schema"]) | {"x-guidance": JSON_LAYOUT}
        tags.append(
            llguidance.StructTag(
                trigger=trigger, begin=each["begin"], grammar=schema, end=each["end"]
            )
        )
    are_special = all(is_special(tag.trigger) for tag in tags)
    return llguidance.StructTag.to_grammar(tags, assume_special=are_special)


def _schema(schema: Schema, **options: Any) -> str:
    text = json.dumps(simplified(schema))
    return LLMatcher.grammar_from_json_schema(text, overrides=JSON_LAYOUT | options)


def _loosened(schema: Schema, is_retry: bool) -> Schema:
    """A schema that is not `strict`, less whatever cannot be enforced."""
    if is_retry:
        schema = without(schema, lambda keyword, _: keyword in _COSTLY)
    if not _compiles(schema):
        schema = without(schema, _fails_alone)
    if not _compiles(schema):
        schema = without(schema, _ties_parts_together)
    return schema if _compiles(schema) else {"type": "object"}


def _compiles(schema: Schema) -> bool:
    try:
        return not LLMatcher.validate_grammar(_schema(schema, lenient=True))
    except ValueError:
        return False


def _fails_alone(keyword: str, value: Any) -> bool:
    return keyword in _SELF_CONTAINED and not _compiles({keyword: value})


def _ties_parts_together(keyword: str, value: Any) -> bool:
    return keyword in ("$ref", "allOf", "maxProperties", "minProperties", "patternProperties")


def _named(name: str, source: str) -> list[dict[str, Any]]:
    """A grammar in Lark or in llguidance's JSON, as one that others can refer to."""
    if not source.startswith("{"):
        return [{"name": name, "lark_grammar": source}]
    first, *others = json.loads(source)["grammars"]
    return [first | {"name": name}, *others]
