"""Triton kernels, for CUDA.

A sum is cut into parts by the model's shapes alone, and the parts are added in order. A small step
spreads them over programs and a large one does not, with the same bits either way. No launch waits
for the device or reads from it, so a whole step can be captured in a graph.
"""

from plancha.backends.torch.triton.attention import attend
from plancha.backends.torch.triton.experts import mix_experts
from plancha.backends.torch.triton.matmul import embed, multiply
from plancha.backends.torch.triton.norms import norm

__all__ = ["attend", "embed", "mix_experts", "multiply", "norm"]
