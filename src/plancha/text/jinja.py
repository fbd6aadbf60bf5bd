"""The Jinja of chat templates: transformers', with what llama.cpp's templates also count on."""

import json
from collections.abc import Iterator
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


def compile_template(source: str) -> jinja2.Template:
    environment = _Sandbox(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[loopcontrols, _GenerationTag],
        optimized=False,  # or a list would become a constant
    )
    environment.filters |= {"tojson": _to_json, "from_json": json.loads}
    environment.globals["raise_exception"] = _raise_exception
    return environment.from_string(source)


class _OwnList(list[Any]):
    """A list that the template made itself, and so may change."""


class _Generator(CodeGenerator):
    def visit_List(self, node: nodes.List, frame: Frame) -> None:
        self.write("environment.own_list(")
        super().visit_List(node, frame)
        self.write(")")


class _Sandbox(ImmutableSandboxedEnvironment):
    """A sandbox in which a template may change its own lists, but nothing that it is given."""

    code_generator_class = _Generator
    own_list = _OwnList

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        is_own_list = isinstance(obj, _OwnList) and attr in ("append", "extend", "insert", "pop")
        return is_own_list or super().is_safe_attribute(obj, attr, value)


class _GenerationTag(Extension):
    """The tag that marks the assistant's words for training. Here it changes nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, default=_drained, **options)


def _drained(value: object) -> list[Any]:
    if not isinstance(value, Iterator):  # as filters such as `map` give
        raise TypeError(f"{type(value).__name__} cannot be written as JSON")
    return list(value)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
