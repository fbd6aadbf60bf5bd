"""Which keywords are a reason to refuse a schema."""

import json

import jsonschema
import pytest

from plancha import RequestError, SamplingParams, StructuredOutputsParams
from plancha.text.dialects import Dialect
from plancha.text.json_schema import simplified
from plancha.text.tools import Function, ReplyForm
from tests.support.models import byte_ids
from tests.support.scripted import scripted_generator

VALUES = [None, 1, "a", "b", [], [1], [1, 1], ["a"], {}, {"a": 1}, {"a": 1, "b": "c"}, {"b": []}]
VACUOUS = [
    {"type": "object", "propertyNames": {"type": "string", "description": "Any name."}},
    {"propertyNames": True},
    {"type": "array", "uniqueItems": False},
    {"type": "array", "uniqueItems": True, "maxItems": 1},
    {"type": ["string", "null"], "uniqueItems": True, "propertyNames": {"maxLength": 0}},
    {"type": "integer", "format": "int32", "deprecated": True},
    {"type": "string", "format": "password", "contentSchema": {"type": "object"}},
    {"anyOf": [{"not": {}}, {"type": "string"}]},
    {"not": False},
    {"if": {"type": "string"}},
    {"then": {"type": "string"}, "else": False},
    {"minContains": 2},
    {"contains": {"type": "string"}, "minContains": 0},
    {"unevaluatedProperties": True, "unevaluatedItems": {}},
    {"additionalProperties": {"type": "integer"}, "unevaluatedProperties": False},
    {"dependentRequired": {"a": []}, "dependentSchemas": {}},
    {"properties": {"title": False, "not": {}, "b": {"uniqueItems": False, "type": "array"}}},
    {"enum": [{"title": "x", "not": {}}, {"a": 1}]},
]
BINDING = [
    {"type": "array", "uniqueItems": True},
    {"type": "object", "propertyNames": {"pattern": "^a"}},
    {"not": {"type": "string"}},
    {"if": {"type": "string"}, "then": {"const": "a"}},
    {"contains": {"type": "string"}},
    {"dependentRequired": {"a": ["b"]}},
    {"type": "string", "format": "json-pointer"},
    {"type": "string", "pattern": "^(?!\\.)[a-z.]+$"},
    {"type": "string", "pattern": "^(a)\\1$"},
]
BROKEN = [
    {"type": "str"},
    {"required": True},
    {"$ref": "#/components/schemas/Missing"},
    {"type": "string", "minLength": "1"},
]


@pytest.fixture(scope="module")
def generator():
    return scripted_generator([1])


def accepts(generator, text, params=None, form=None):
    [choice] = generator.prepare([5], SamplingParams(structured_outputs=params), form=form)
    constraint = choice.request.constraint
    for token in [*byte_ids(text), 1]:
        if not constraint.allowed()[token // 8] >> token % 8 & 1:
            return False
        constraint.accept(token)
    return True


def can_call(generator, schema, arguments, strict):
    properties = {"x": schema, "code": {"type": "string", "pattern": "^[A-Z]+$"}}
    function = Function("f", {"properties": properties, "required": ["x", "code"]}, strict)
    dialect = Dialect.choose("")
    form = ReplyForm(dialect=dialect, start="answer", functions={"f": function}, must_call=True)
    return accepts(generator, dialect.calls.write([("f", json.dumps(arguments))]), form=form)


@pytest.mark.parametrize("schema", VACUOUS, ids=str)
def test_a_keyword_that_constrains_nothing_is_no_reason_to_refuse(generator, schema):
    validator = jsonschema.Draft202012Validator(schema)
    for value in VALUES:
        is_valid = validator.is_valid(value)
        assert jsonschema.Draft202012Validator(simplified(schema)).is_valid(value) == is_valid
    best = next(filter(validator.is_valid, reversed(VALUES)))
    assert accepts(generator, json.dumps(best), StructuredOutputsParams(json=schema))


@pytest.mark.parametrize("schema", BINDING + BROKEN, ids=lambda schema: str(schema)[:60])
def test_what_cannot_be_enforced_is_refused_unless_the_tool_is_loose(generator, schema):
    with pytest.raises(RequestError, match="is refused"):
        accepts(generator, "", StructuredOutputsParams(json=schema))
    with pytest.raises(RequestError, match="is refused"):
        can_call(generator, schema, {}, strict=True)
    value = {"array": [], "object": {}}.get(schema.get("type"), "a")
    assert can_call(generator, schema, {"x": value, "code": "AB"}, strict=False)
    assert not can_call(generator, schema, {"x": value}, strict=False)


def test_a_loose_tool_is_not_refused_for_a_pattern_that_costs_too_much(generator):
    schema = {"type": "string", "pattern": "^(" + "[ab]{0,9}c?" * 20_000 + ")$", "maxLength": 99}
    with pytest.raises(RequestError, match="is refused"):
        can_call(generator, schema, {}, strict=True)
    assert can_call(generator, schema, {"x": "xyz", "code": "AB"}, strict=False)


def test_a_loose_tool_keeps_the_keywords_beside_one_that_is_passed_over(generator):
    schema = {"type": "string", "pattern": "^(?!x)", "maxLength": 2}
    assert can_call(generator, schema, {"x": "xy", "code": "AB"}, strict=False)
    assert not can_call(generator, schema, {"x": "xyz", "code": "AB"}, strict=False)
    assert not can_call(generator, schema, {"x": "xy", "code": "ab"}, strict=False)
