"""Kernels in PyTorch's own ops, for any device.

A library orders a sum by the shapes that it is given. So every sum here is over tiles of one shape,
padded where the tokens run out.
"""

from plancha.backends.torch.plain.attention import attend
from plancha.backends.torch.plain.rows import embed, mix_experts, multiply, norm

__all__ = ["attend", "embed", "mix_experts", "multiply", "norm"]
