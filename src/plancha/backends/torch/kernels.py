"""The few operations that hold a sum, which `plain` and `triton` each do in a fixed order."""

from typing import NamedTuple, Protocol

import torch

from plancha.backends.torch.cache import CacheLayer
from plancha.backends.torch.matrices import Matrix
from plancha.backends.torch.step import Step
from plancha.graph.layers import Activation, Routing


class Scaling(NamedTuple):
    """A norm, with its weights on the device."""

    weight: torch.Tensor
    bias: torch.Tensor | None
    epsilon: float
    groups: int = 1


class Finish(NamedTuple):
    """What becomes of a product once `update` and `bias` are added to it.

    An operand is added too or, with an activation, is the gate that the product is multiplied by.
    """

    bias: torch.Tensor | None = None
    update: torch.Tensor | None = None
    operand: torch.Tensor | None = None
    activation: Activation | None = None
    is_precise: bool = False  # whether the result stays in float32


class Mixture(NamedTuple):
    """Each matrix and bias is every expert's, one after another."""

    gates: tuple[Matrix, torch.Tensor | None] | None
    ups: tuple[Matrix, torch.Tensor | None]
    downs: tuple[Matrix, torch.Tensor | None]
    activation: Activation
    routing: Routing
    # Those of the routing, on the device.
    bias: torch.Tensor | None = None
    scales: torch.Tensor | None = None


class Heads(NamedTuple):
    """Queries or keys, and what is still to be done to each head of them."""

    rows: torch.Tensor
    norm: Scaling | None = None
    turns: torch.Tensor | None = None  # each row's cosines, then its sines


class Kernels(Protocol):
    def embed(self, ids: torch.Tensor, table: Matrix, scale: float) -> torch.Tensor: ...

    def norm(self, x: torch.Tensor, scaling: Scaling) -> torch.Tensor: ...

    def multiply(self, x: torch.Tensor, matrix: Matrix, finish: Finish) -> torch.Tensor: ...

    def mix_experts(
        self,
        x: torch.Tensor,
        scores: torch.Tensor,
        add_to: torch.Tensor,
        mixture: Mixture,
        slots: torch.Tensor | None,
    ) -> torch.Tensor:
        """Rows whose slot is negative may be left out."""

    def attend(
        self, step: Step, queries: Heads, keys: Heads, values: torch.Tensor, layer: CacheLayer
    ) -> torch.Tensor: ...
