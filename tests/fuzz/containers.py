"""Damage that knows the layouts of GGUF and safetensors.

Each method of theirs returns a damaged file. Those in EVIDENT leave a file that contradicts itself,
so it must be refused unless it gives the same answer as before.
"""

import json
import struct

import gguf
import numpy as np

from tests.fuzz.mutations import Stored, cut, edge, other_mapping, other_tensors, splice, words

Kind = gguf.GGUFValueType


class Container:
    EVIDENT = ("cut", "offset", "splice")

    def __init__(self, content, start):
        self._content, self._header, self._data = content, content[:start], content[start:]

    def cut(self, rng):
        return cut(rng, self._content)

    def splice(self, rng):
        return self._header + splice(rng, self._data)


class Gguf(Container):
    OTHERS = ("field", "field", "metadata", "metadata", "metadata", "tensor", "tensor")

    def __init__(self, path):
        reader = gguf.GGUFReader(path)
        super().__init__(path.read_bytes(), int(reader.data_offset))
        fields = reader.fields.values()
        self._values = {f.name: f.contents() for f in fields if not f.name.startswith("GGUF.")}
        self._tensors = {
            each.name: Stored(each.tensor_type, tuple(each.shape[::-1].tolist()), bytes(each.data))
            for each in reader.tensors
        }

        def places(parts):
            start = reader.data.ctypes.data
            return [(part.ctypes.data - start, part.itemsize) for part in parts if part.size]

        # Lengths, types, counts, first values and shapes, without the bulk of the vocabulary.
        entries = [each.field for each in reader.tensors]
        self._fields = places(part for each in [*fields, *entries] for part in each.parts[:7])
        self._offsets = places(each.parts[-1] for each in entries)

    def offset(self, rng):
        return self._change_number(rng, self._offsets)

    def field(self, rng):
        return self._change_number(rng, self._fields)

    def metadata(self, rng):
        known = words("weights/gguf*.py", "weights/checkpoint.py", "text/gguf_tokenizer.py")
        names = [prefix + name for prefix in ("", "llama.", "llama.rope.") for name in known]
        return self._write(other_mapping(rng, self._values, names), self._tensors)

    def tensor(self, rng):
        tensors = other_tensors(rng, self._tensors, gguf.GGML_QUANT_SIZES)
        return self._write(self._values, tensors)

    def _change_number(self, rng, places):
        at, size = rng.choice(places)
        number = edge(rng, int.from_bytes(self._content[at : at + size], "little")) % 256**size
        return self._content[:at] + number.to_bytes(size, "little") + self._content[at + size :]

    @staticmethod
    def _write(values, tensors):
        header, data = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(values)), b""
        for key, value in values.items():
            kind, packed = _pack(value)
            header += _pack(key)[1] + struct.pack("<I", kind) + packed
        for name, (kind, shape, content) in tensors.items():
            entry = struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], kind, len(data))
            header += _pack(name)[1] + entry
            data += content + bytes(-len(content) % 32)
        return header + bytes(-len(header) % 32) + data


def _pack(value):
    match value:
        case bool():
            return Kind.BOOL, bytes([value])
        case int():
            return Kind.INT64 if value < 0 else Kind.UINT64, struct.pack("<Q", value % (1 << 64))
        case float():
            return Kind.FLOAT32, np.float32(value).tobytes()
        case str():
            text = value.encode(errors="surrogatepass")
            return Kind.STRING, struct.pack("<Q", len(text)) + text
    items = list(map(_pack, value or []))
    kind = items[0][0] if items else Kind.INT32
    return Kind.ARRAY, struct.pack("<IQ", kind, len(items)) + b"".join(each for _, each in items)


class Safetensors(Container):
    OTHERS = ("length", "index", "index", "tensor", "tensor", "tensor", "tensor")
    _WIDTHS = (
        dict.fromkeys(["BOOL", "U8", "I8", "F8_E4M3", "F8_E8M0"], 1)
        | dict.fromkeys(["F16", "BF16", "I16"], 2)
        | {"F32": 4, "I32": 4, "I64": 8}
    )

    def __init__(self, path):
        content = path.read_bytes()
        super().__init__(content, 8 + int.from_bytes(content[:8], "little"))
        self._index = json.loads(self._header[8:])
        self._index.pop("__metadata__", None)

    def offset(self, rng):
        name, entry = rng.choice(list(self._index.items()))
        start, end = entry["data_offsets"]
        moved = edge(rng, start)
        entry = entry | {"data_offsets": [moved, moved + end - start]}
        return self._write(self._index | {name: entry}, self._data)

    def length(self, rng):
        size = edge(rng, len(self._header) - 8) % (1 << 64)
        return struct.pack("<Q", size) + self._content[8:]

    def index(self, rng):
        return self._write(other_mapping(rng, self._index, list(self._WIDTHS)), self._data)

    def tensor(self, rng):
        tensors = {
            name: Stored(e["dtype"], tuple(e["shape"]), self._data[slice(*e["data_offsets"])])
            for name, e in self._index.items()
        }
        blocks = {name: (1, width) for name, width in self._WIDTHS.items()}
        index, data = {}, b""
        for name, (dtype, shape, content) in other_tensors(rng, tensors, blocks).items():
            offsets = [len(data), len(data) + len(content)]
            index[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
            data += content
        return self._write(index, data)

    @staticmethod
    def _write(index, data):
        header = json.dumps(index).encode()
        return struct.pack("<Q", len(header)) + header + data
