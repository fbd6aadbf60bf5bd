"""A graph as the CPU will run it, and the memory that it needs. No weight is read."""

from collections.abc import Mapping

from plancha.backends.cpu.kernels import KERNELS, Kernel
from plancha.backends.cpu.kv_plan import KvPlan
from plancha.backends.cpu.packing import packed_bytes, padded
from plancha.backends.kv_layout import KvLayout
from plancha.graph import passes
from plancha.graph.nodes import Attend, Graph, Node


class CpuPlan:
    def __init__(
        self,
        graph: Graph,
        layout: KvLayout | None = None,
        kernels: Mapping[type[Node], Kernel] = KERNELS,
    ) -> None:
        layout = layout or KvLayout()
        self.kv = KvPlan(graph, layout)
        self.graph = passes.fuse_projections(passes.select_early(self.kv.graph))
        self.graph.require_kernels(kernels, "cpu")
        self.kernels = kernels
        self.matrices = self.graph.matrices
        self.layers = passes.adapter_layers(self.graph)
        # The attentions whose inputs can be read after a step.
        self.taps = [node for node in graph.nodes if layout.is_tapped and isinstance(node, Attend)]
        tapped = (value for node in self.taps for value in node.inputs)
        self.buffer_owners = passes.share_buffers(self.graph, tapped)

    @property
    def weight_bytes(self) -> int:
        return sum(map(packed_bytes, self.matrices))

    @property
    def page_bytes(self) -> int:
        return self.kv.page_bytes

    def activation_bytes(self, rows: int) -> int:
        """With a large vocabulary, most of these are the logits."""
        return 4 * rows * sum(padded(owner.width) for owner in set(self.buffer_owners.values()))
