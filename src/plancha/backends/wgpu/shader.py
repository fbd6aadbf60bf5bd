"""Putting a shader together from files of WGSL, and matching its names with arguments.

A file declares its storage with no binding, and the argument of that name fills it. A `View` named
x also defines `x_at(row)`. Numbers with upper-case names become constants, and so another shader.
The rest become fields of `settings`, so that layers and models share what has been compiled.
"""

import re
import struct
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from plancha.backends.wgpu.device import Buffer

_STORAGE = re.compile(r"^var<storage(, read_write)?> (\w+):", re.MULTILINE)
_LARGEST_FLOAT = 3e38

WITH_SUBGROUPS = """
fn subgroup_width() -> u32 { return subgroupAdd(1u); }
fn shuffled(x: vec4f, stride: u32) -> vec4f { return subgroupShuffleXor(x, stride); }
"""
WITHOUT_SUBGROUPS = """
fn subgroup_width() -> u32 { return 1; }
fn shuffled(x: vec4f, stride: u32) -> vec4f { return x; }
"""


class View(NamedTuple):
    """Rows of 32-bit numbers. The sizes count numbers."""

    buffer: Buffer
    start: int
    stride: int


Argument = View | Buffer | int | float


class Kernel(NamedTuple):
    source: str
    settings: bytes
    buffers: list[tuple[Buffer, bool]]  # each with whether it is written


def assemble(names: str, definitions: str, arguments: Mapping[str, Argument]) -> Kernel:
    """`names` are those of the files, and `definitions` is WGSL that goes before them."""
    lines, buffers, fields = [definitions], {}, dict[str, int | float]()
    for name, argument in arguments.items():
        if isinstance(argument, View):
            buffers[name] = argument.buffer
            fields |= {f"{name}_offset": argument.start, f"{name}_stride": argument.stride}
            place = f"settings.{name}_offset + row * settings.{name}_stride"
            lines.append(f"fn {name}_at(row: u32) -> u32 {{ return {place}; }}")
        elif isinstance(argument, Buffer):
            buffers[name] = argument
        elif name.isupper():
            literal = str(argument).lower() if isinstance(argument, bool) else f"{argument}u"
            lines.append(f"const {name} = {literal};")
        else:
            fields[name] = argument
    kinds = {name: "f32" if isinstance(x, float) else "u32" for name, x in fields.items()}
    lines.append(f"struct Settings {{ {', '.join(map(': '.join, kinds.items()))} }}")
    lines.append("@group(1) @binding(0) var<uniform> settings: Settings;")
    source, bindings = _with_bindings("\n".join(lines), names)
    settings = b"".join(map(_packed, fields.values()))
    settings += bytes(-len(settings) % 16)
    return Kernel(source, settings, [(buffers[name], writes) for name, writes in bindings])


def _packed(number: float) -> bytes:
    if isinstance(number, float):
        return struct.pack("<f", min(number, _LARGEST_FLOAT))
    return struct.pack("<I", number)


@cache
def _with_bindings(head: str, names: str) -> tuple[str, list[tuple[str, bool]]]:
    bindings = []

    def numbered(match: re.Match[str]) -> str:
        bindings.append((match[2], bool(match[1])))
        return f"@group(1) @binding({len(bindings)}) {match[0]}"

    folder = files("plancha.backends.wgpu") / "shaders"
    texts = ((folder / f"{name}.wgsl").read_text("ascii") for name in ("batch", *names.split()))
    return _STORAGE.sub(numbered, "\n".join([head, *texts])), bindings
