"""The wgpu back end as the runtime sees it. The rest of it is imported only once it is probed."""

from importlib.util import find_spec

from plancha.backends.config import DeviceConfig
from plancha.backends.loading import LoadedBackend, Neighbours, Workload
from plancha.capabilities import Feature, FromBackend
from plancha.errors import ModelError
from plancha.models.loading import LoadedModel


def capabilities(device: DeviceConfig) -> Feature:
    provides = [FromBackend.ALL_HEADS, FromBackend.ENCODERS, FromBackend.WGPU]
    return Feature("the wgpu back end", provides=provides, decides=FromBackend)


def probe(device: DeviceConfig) -> None:
    require_extra()
    from plancha.backends.wgpu import starting

    starting.open_device(device)


def load(model: LoadedModel, workload: Workload, neighbours: Neighbours) -> LoadedBackend:
    from plancha.backends.wgpu import starting

    return starting.load(model, workload, neighbours)


def require_extra() -> None:
    if not find_spec("wgpu"):
        raise ModelError("the wgpu back end needs an extra: pip install 'plancha[wgpu]'")
