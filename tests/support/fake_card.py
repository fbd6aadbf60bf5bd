"""A stand-in for a CUDA card, over Triton's interpreter. Its graphs keep to the real ones' rules.

A capture runs no kernel and may read no result. A replay runs no Python of the back end's: it
repeats the captured ops on the same memory, with the same numbers as arguments.
"""

from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.interpreter import InterpretedFunction

from plancha.backends.torch import cache, fitting
from plancha.backends.torch.device import Device

_FORBIDDEN = ("_local_scalar_dense", "nonzero", "lift_fresh")


class Graph(TorchDispatchMode):
    replays = 0

    def __init__(self):
        super().__init__()
        self.work = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name, call = op.overloadpacket.__name__, partial(op, *args, **kwargs or {})
        assert name not in _FORBIDDEN, f"{name} cannot be captured"
        out = call()
        if "empty" in name:  # its memory will have had other uses
            self.work.append(lambda: out.view(torch.uint8).fill_(255))
        elif not op.is_view:
            self.work.append(lambda: out.copy_(call()))
        return out

    def replay(self):
        Graph.replays += 1
        for each in self.work:
            each()


@contextmanager
def capture(graph, pool, capture_error_mode):
    run = InterpretedFunction.run

    def note(*arguments, **options):
        graph.work.append(partial(run, *arguments, **options))

    with pytest.MonkeyPatch.context() as patch, graph:
        patch.setattr(InterpretedFunction, "run", note)
        yield


class Pretended(Device):
    is_cuda = True


def install(patch):
    """The card has 2 GiB, of which some is taken."""
    card = SimpleNamespace(free=3 << 29, pinned=[], refusal=0)
    runtime = SimpleNamespace(
        cudaHostRegister=lambda address, size, flags: card.pinned.append(size) or card.refusal
    )
    device = Pretended(torch.device("cpu"), torch.float16, uses_triton=True)
    patch.setattr(fitting, "choose_device", lambda *_: device)
    patch.setattr(cache, "_unpin", id)
    stand_ins = {
        "mem_get_info": lambda: (card.free, 2 << 30),
        "get_device_name": lambda: "a card",
        "cudart": lambda: runtime,
        "CUDAGraph": Graph,
        "graph": capture,
        "graph_pool_handle": object,
    }
    for name, stand_in in stand_ins.items():
        patch.setattr(torch.cuda, name, stand_in)
    return card
