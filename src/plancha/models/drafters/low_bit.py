"""Self-drafting: the model itself, in 4 bits."""

from plancha.errors import ModelError
from plancha.graph.drafts import with_matrices
from plancha.graph.nodes import Graph
from plancha.weights.formats import Q4_0
from plancha.weights.quantize import recode
from plancha.weights.tensor import Tensor

# Of a matrix's bytes. Past this, a guess costs nearly what the true token does.
_LARGEST_SHARE = 0.6


class LowBitCopy:
    """It reads the true keys and values, and writes only past their end."""

    def graphs(self, target: Graph) -> tuple[Graph, Graph]:
        copy = with_matrices(target, _smaller)
        new = set(copy.matrices).difference(target.matrices)
        if 2 * sum(map(_size, new)) < sum(map(_size, _multiplied(copy))):
            raise ModelError("to draft for itself, a model must have weights of 8 bits or more")
        return target, copy


def _smaller(tensor: Tensor) -> Tensor:
    copy = recode(tensor, Q4_0)
    return copy if copy.nbytes < _LARGEST_SHARE * tensor.nbytes else tensor


def _multiplied(graph: Graph) -> set[Tensor]:
    """Its matrices, without the tables that are only looked up."""
    return {each for node in graph.nodes if node.inputs for each in node.matrices}


def _size(tensor: Tensor) -> int:
    return tensor.rows * tensor.columns
