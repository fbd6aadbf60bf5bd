"""The torch back end as the runtime sees it. PyTorch is imported only once it is probed."""

import re
from importlib import import_module
from importlib.util import find_spec

from plancha import machine
from plancha.backends.config import DeviceConfig
from plancha.backends.loading import LoadedBackend, Neighbours, Workload
from plancha.capabilities import Feature, FromBackend
from plancha.errors import ModelError, first_line
from plancha.models.loading import LoadedModel

_LEAST_TORCH = (2, 11)


def is_worth_trying() -> bool:
    """A quick look for a GPU and the extra, as importing PyTorch takes seconds."""
    return machine.may_have_gpu() and bool(find_spec("torch") and find_spec("triton"))


def capabilities(device: DeviceConfig) -> Feature:
    provides = [
        FromBackend.ALL_HEADS,
        FromBackend.GPU,
        FromBackend.HOST_MEMORY,
        FromBackend.KV_CODING,
        FromBackend.RETENTION,
        FromBackend.WHOLE_PAGES,
    ]
    return Feature("the torch back end", provides=provides, decides=FromBackend)


def require_extra() -> None:
    remedy = "the torch back end needs an extra: pip install 'plancha[gpu]'"
    try:
        found = str(import_module("torch").__version__)
    except Exception as error:  # a broken CUDA install raises all kinds
        raise ModelError(f"{remedy} ({first_line(error)})") from error
    if tuple(map(int, re.findall(r"\d+", found)[:2])) < _LEAST_TORCH:
        raise ModelError(f"{remedy} (PyTorch {found} is too old)")


def probe(device: DeviceConfig) -> None:
    require_extra()
    from plancha.backends.torch import fitting

    fitting.probe(device)


def load(model: LoadedModel, workload: Workload, neighbours: Neighbours) -> LoadedBackend:
    from plancha.backends.torch import fitting

    return fitting.load(model, workload, neighbours)
