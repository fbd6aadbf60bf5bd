"""What the calibrated KV formats and InfiniGen know of a model, and its file."""

from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np

from plancha.errors import ModelError, first_line
from plancha.weights.formats import Floats
from plancha.weights.safetensors_file import read_safetensors, safetensors_bytes
from plancha.weights.tensor import Tensor

FORMAT_VERSION = 2
CENTROIDS = 16  # the native kernels are built for so many

_MAX_HADAMARD_ORDER = 128
_MISFIT = "the calibration is for a model with other layers or heads"


def hadamard_order(head_dim: int) -> int:
    """The largest power of two that divides a head."""
    return min(head_dim & -head_dim, _MAX_HADAMARD_ORDER)


def hadamard_matrix(head_dim: int) -> Floats:
    order, block = hadamard_order(head_dim), np.ones((1, 1))
    while len(block) < order:
        block = np.block([[block, block], [block, -block]])
    return np.kron(np.eye(head_dim // order), block / order**0.5).astype(np.float32)


@dataclass(frozen=True, eq=False)
class Calibration:
    """All is taken after RoPE. A poor fit costs accuracy in rounding, and nothing else."""

    mean_keys: Floats  # [layer, head, dim]
    mean_values: Floats
    centroids: Floats  # [layer, head, key or value, centroid, dim]
    bases: Floats  # [layer, dim, dim]: the eigenvectors of all queries, after the Hadamard matrix

    def of_heads(self, heads: range) -> "Calibration":
        parts = self.mean_keys, self.mean_values, self.centroids
        mean_keys, mean_values, centroids = (each[:, heads] for each in parts)
        return Calibration(mean_keys, mean_values, centroids, self.bases)

    def check_heads(self, heads: int, dim: int) -> None:
        if self.mean_keys.shape[1:] != (heads, dim):
            raise ModelError(_MISFIT)

    def check_layer_count(self, layers: int) -> None:
        if layers != len(self.mean_keys):
            raise ModelError(_MISFIT)

    def to_bytes(self) -> bytes:
        return safetensors_bytes({"version": np.array([FORMAT_VERSION], np.float32)} | vars(self))

    @classmethod
    def read(cls, path: Path) -> "Calibration":
        try:
            tensors = read_safetensors(path)
            if "version" not in tensors or tensors["version"].shape != (1,):
                raise ModelError(f"{path} was not written by `plancha kv calibrate`")
            if tensors["version"].values()[0] > FORMAT_VERSION:
                raise ModelError(f"{path} is from a later release of Plancha")
            if tensors.pop("version").values()[0] < 2:
                _upgrade(tensors)
            shapes = {name: tensor.shape for name, tensor in tensors.items()}
            size = shapes.get("mean_keys", ())
            if len(size) != 3 or 0 in size or shapes != _shapes(*size):
                raise ModelError(f"{path} is damaged: its tensors do not fit together")
            found = cls(*(tensors[each.name].values().astype(np.float32) for each in fields(cls)))
        except OSError as error:
            raise ModelError(f"cannot read the calibration: {first_line(error)}") from error
        is_finite = all(np.isfinite(array).all() for array in vars(found).values())
        if not (is_finite and _is_orthonormal(found.bases)):
            raise ModelError(f"{path} is damaged: its numbers are not those of a calibration")
        return found


def _upgrade(tensors: dict[str, Tensor]) -> None:
    """Version 1 has `skews`, which are of no use now. Its centroids stand in for mean values."""
    tensors.pop("skews", None)
    if (centroids := tensors.get("centroids")) and len(centroids.shape) == 5 and centroids.nbytes:
        with np.errstate(all="ignore"):
            means = centroids.values()[:, :, -1].mean(axis=2)
        tensors["mean_values"] = Tensor.holding("mean_values", means)


def _shapes(layers: int, heads: int, dim: int) -> dict[str, tuple[int, ...]]:
    return {
        "mean_keys": (layers, heads, dim),
        "mean_values": (layers, heads, dim),
        "centroids": (layers, heads, 2, CENTROIDS, dim),
        "bases": (layers, dim, dim),
    }


def _is_orthonormal(columns: Floats) -> bool:
    with np.errstate(all="ignore"):
        products = columns.swapaxes(-1, -2) @ columns
    return np.allclose(products, np.eye(columns.shape[-1]), atol=1e-4)
