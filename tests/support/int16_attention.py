"""How the CPU rounds attention's inputs, stated in NumPy. See csrc/kernels/kv_int16.h."""

import numpy as np

from plancha.backends.reference import KERNELS, ReferenceBackend
from plancha.graph.nodes import Attend


def units_of(x):
    """For each dimension, that of its run of 32."""
    starts = np.arange(0, x.shape[-1], 32)
    lengths = np.sqrt(np.add.reduceat(np.square(x), starts, -1))
    units = np.maximum(lengths / 46330, np.maximum.reduceat(np.abs(x), starts, -1) / 32766)
    return units.repeat(32, -1)[..., : x.shape[-1]]


def attend_rounded(backend, node, *inputs):
    queries, keys, values = (x.reshape(len(x), -1, node.state.head_dim) for x in inputs)
    units = [
        units_of(queries),
        units_of(keys).max(-1, keepdims=True),
        np.abs(values).max(-1, keepdims=True) / 16383,
    ]
    rounded = (np.rint(x / u) * u for x, u in zip((queries, keys, values), units, strict=True))
    return ReferenceBackend.attend(backend, node, *(x.reshape(len(x), -1) for x in rounded))


def round_in_the_reference(monkeypatch):
    monkeypatch.setitem(KERNELS, Attend, attend_rounded)
