"""Seeded damage to bytes, JSON and tensors, in any format."""

import json
import math
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

import plancha

EDGES = [0, 1, 2, 3, 31, 33, 255, 256, 257, 1 << 16, 1 << 20, 1 << 24, 1 << 26]
EDGES += [(1 << bits) + step for bits in (31, 32, 63) for step in (-1, 0)] + [-1, -(1 << 31)]
FLOATS = [0.0, -0.0, 0.5, 1.0, -1.0, 1e-45, 1e-30, 1e30, 3e38, math.inf, -math.inf, math.nan]
TEXTS = ["", " ", "\0", "a\nb", "..", "/", "(", "{{", "é", "\ud800", "x" * 5000]
# As floats of any width, these are zeros, NaNs, infinities and huge or tiny values.
PATTERNS = [b"\0", b"\xff", b"\x7f", b"\x80", b"\0\0\x80\x7f", b"\0\x7c", b"\x01\0\0\0"]


@cache
def words(*patterns):
    """The names that some of our source spells out, among which are the keys that it reads."""
    files = [path for each in patterns for path in Path(plancha.__file__).parent.glob(each)]
    return sorted({w for path in files for w in re.findall(r'"([\w.-]{3,})"', path.read_text())})


def edge(rng, value):
    """A whole number that is near this one, or at some boundary."""
    near = [value - 1, value + 1, value - 32, value + 32, value * 2, value // 2]
    return rng.choice(near if rng.random() < 0.5 else EDGES)


def place(rng, size):
    """Most often near the start, where headers are."""
    return rng.randrange(min(size, rng.choice([64, 1000, 8000, size])) or 1)


def flip(rng, content):
    damaged = bytearray(content or b"\0")
    for _ in range(rng.choice([1, 1, 3])):
        damaged[place(rng, len(damaged))] ^= rng.choice([1, 2, 4, 8, 16, 32, 64, 128, 255])
    return bytes(damaged)


def cut(rng, content):
    at = place(rng, len(content))
    return content[: rng.choice([at, max(0, len(content) - 1 - at)])]


def overwrite(rng, content):
    """As in a file that had its full size before all of it was written."""
    at, size = place(rng, len(content)), rng.choice([4, 8, 4096, len(content)])
    return (content[:at] + (rng.choice(PATTERNS) * size)[:size] + content[at + size :])[
        : len(content)
    ]


def splice(rng, content):
    """As when a download is resumed from the wrong byte."""
    at = place(rng, len(content))
    return content[:at] + content[max(0, at + rng.choice([-4096, -32, -1, 1, 32, 4096])) :]


def damage_bytes(rng, content):
    return rng.choice([flip, flip, cut, overwrite, splice])(rng, content)


def other_value(rng, value, names):
    """Usually one of the same type."""
    if rng.random() < 0.3:
        value = rng.choice([0, 1.0, True, "", [], [1, 2], [1.0], ["a"], [[]], {}, None])
    match value:
        case bool():
            return not value
        case int():
            return rng.choice([edge(rng, value)] * 9 + [10**400])
        case float():
            return rng.choice(FLOATS)
        case str():
            return rng.choice(rng.choice([TEXTS, names]))
        case [*items] if items:
            at = rng.randrange(len(items))
            changed = [*items[:at], other_value(rng, items[at], names), *items[at + 1 :]]
            return rng.choice([changed, changed, changed, items[:at], items * 2, items[::-1]])
        case dict():
            return other_mapping(rng, value, names)
    return value


def other_mapping(rng, values, names):
    """With one key changed, dropped or added."""
    if not values or rng.random() < 0.3:
        return values | {
            rng.choice(names): other_value(rng, rng.choice([4, 1.0, False, ""]), names)
        }
    weights = [4 if isinstance(each, dict) else 1 for each in values.values()]
    [key] = rng.choices(list(values), weights)
    if rng.random() < 0.1:
        return {name: each for name, each in values.items() if name != key}
    return values | {key: other_value(rng, values[key], names)}


def damage_json(rng, content):
    names = words("models/*.py", "weights/*.py", "text/tokenizer.py")
    return json.dumps(other_mapping(rng, json.loads(content), names)).encode()


class Stored(NamedTuple):
    type: object
    shape: tuple
    data: bytes


def other_tensors(rng, tensors, blocks):
    """With one tensor changed, and its bytes cut or repeated to suit.

    `blocks` has the columns and the bytes of each type's block.
    """
    name, other = (rng.choice(list(tensors)) for _ in range(2))
    rest = {key: each for key, each in tensors.items() if key != name}
    type, shape, data = tensors[name]
    match rng.choice(["drop", "rename", "swap", "type", "shape", "shape", "size", "values"]):
        case "drop":
            return rest
        case "rename":
            endings = [rng.choice(words("weights/*.py")), rng.choice(TEXTS), "bias"]
            renamed = rng.choice([f"{name.rpartition('.')[0]}.{each}" for each in endings])
            return rng.choice([rest, tensors]) | {renamed: tensors[rng.choice([name, other])]}
        case "swap":
            type, shape, data = tensors[other]
        case "type":
            type = rng.choice(list(blocks))
        case "shape":
            flat, empty = (math.prod(shape),), (0, rng.choice(EDGES) % (1 << 64))
            shapes = [(), flat, shape[::-1], shape[1:], (1, *shape), (*shape, 1), (2, *shape)]
            shape = rng.choice([*shapes, empty, empty[::-1]])
        case "size" if shape:
            at = rng.randrange(len(shape))
            size = rng.choice([0, 1, shape[at] // 2, shape[at] + 1, shape[at] + 32, 2 * shape[at]])
            shape = (*shape[:at], size, *shape[at + 1 :])
        case "values":
            data = rng.choice([rng.choice(PATTERNS), rng.randbytes(1001), flip(rng, data)])
    columns, block_bytes = blocks[type]
    size = math.prod(shape) // columns * block_bytes
    return tensors | {name: Stored(type, shape, (data * (size // len(data) + 1))[:size])}
