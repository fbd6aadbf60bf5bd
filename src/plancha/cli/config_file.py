"""Reading `--config`: flags in YAML, whose values stay as they were typed.

YAML 1.1 reads 0123 as octal, 3.10 as 3.1, 12:30 as 750 and `no` as false. So here a bare word is
text, unless it is given to a switch or lies within a mapping, which stands for JSON.
"""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml

from plancha.errors import PlanchaError, brief, first_line
from plancha.files import user_path

# Each flag's words, of which a blank has none, or whether a switch is on.
Flags = dict[str, list[str] | bool]

_WORD_TAG = "!word"
_KEPT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")
_TRUTHS = yaml.SafeLoader.bool_values
_WHOLE = r"[-+]?(0|[1-9](_?[0-9])*)"
_NUMBER = rf"({_WHOLE}(\.[0-9]*)?|[-+]?\.[0-9]+)([eE][-+]?[0-9]+)?"


class _Word(str):
    """A scalar without quotes."""


class _Loader(yaml.SafeLoader):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        tag: str = super().resolve(kind, value, implicit)
        is_bare = kind is yaml.ScalarNode and implicit[0]
        return _WORD_TAG if is_bare and tag not in _KEPT_TAGS else tag

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(f"{brief(key.value)} is given twice", key.start_mark)
                seen.add(key.value)
        return node


_Loader.add_constructor(_WORD_TAG, lambda _, node: _Word(node.value))


def read_config(path: Path, takes_value: Callable[[str], bool]) -> tuple[Flags, list[Flags]]:
    """The flags that all models have, and those of each that is listed under `models`."""
    try:
        settings = yaml.load(user_path(path).read_bytes(), _Loader) or {}
        if not isinstance(settings, dict):
            raise PlanchaError(f"{path} must map flags to values, not hold {brief(settings)}")
        key = next((each for each in settings if str(each).lower() == "models"), None)
        if not isinstance(listed := settings.pop(key, None) or [], list):
            raise ValueError("models must be a list, each item a name or a model's flags")
        entries = [each if isinstance(each, dict) else {"model": each} for each in listed]
        return _flags(settings, takes_value), [_flags(each, takes_value) for each in entries]
    except (OSError, ValueError, yaml.YAMLError, RecursionError) as error:
        raise PlanchaError(
            f"cannot read {path}: {' '.join(str(error).split()) or first_line(error)}"
        ) from error


def _flags(settings: dict[Any, object], takes_value: Callable[[str], bool]) -> Flags:
    flags: Flags = {}
    for key, value in settings.items():
        if (name := str(key).lstrip("-").replace("_", "-").lower()) in flags:
            raise ValueError(f"{brief(name)} is given twice")
        if value is not None and "." in name:
            flags[name] = [_json(value)]
        elif not takes_value(name) and str(value).lower() in _TRUTHS:
            flags[name] = _TRUTHS[str(value).lower()]
        else:
            flags[name] = [] if value in (None, {}) else list(_words(value))
    return flags


def _words(value: object) -> Iterator[str]:
    for each in value if isinstance(value, list) else [value]:
        if isinstance(each, dict | list):
            yield _json(each)
        else:
            yield "" if each is None else str(each)


def _json(value: object) -> str:
    return json.dumps(_typed(value), default=str)


def _typed(value: object) -> object:
    match value:
        case dict():
            return {str(key): _typed(each) for key, each in value.items()}
        case list():
            return list(map(_typed, value))
        case _Word() if re.fullmatch(_WHOLE, value):
            return int(value)
        case _Word() if re.fullmatch(_NUMBER, value):
            return float(value)
        case _Word():
            return _TRUTHS.get(value.lower(), value)
    return value
