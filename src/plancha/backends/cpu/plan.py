"""A graph as the CPU will run it, and the memory that it needs. No weight is read."""

from collections.abc import Mapping

from plancha.backends.cpu.kernels import KERNELS, Kernel
from plancha.backends.cpu.kv_plan import KvPlan
from plancha.backends.cpu.packing import packed_bytes, padded
from plancha.backends.cpu.state_plan import StatePlan
from plancha.backends.kv_layout import KvLayout
from plancha.graph import passes
from plancha.graph.nodes import Attend, Embed, EmbedNgrams, Graph, MixExperts, Node
from plancha.weights.tensor import Tensor


class CpuPlan:
    def __init__(
        self,
        graph: Graph,
        layout: KvLayout | None = None,
        kernels: Mapping[type[Node], Kernel] = KERNELS,
        target: "CpuPlan | None" = None,
    ) -> None:
        """A drafter's plan is given that of its target."""
        layout = layout or KvLayout()
        self.kv: KvPlan = KvPlan(graph, layout, target.kv if target else None)
        self.state = StatePlan(self.kv.graph, self.kv.page_bytes)
        self.graph = passes.fuse_projections(passes.select_early(self.state.graph))
        self.graph.require_kernels(kernels, "cpu")
        self.kernels = kernels
        self.matrices = self.graph.matrices
        self.layers = passes.adapter_layers(self.graph)
        # The attentions whose inputs can be read after a step.
        attentions = (node for node in graph.nodes if layout.is_tapped and isinstance(node, Attend))
        self.taps = [node for node in attentions if not node.state.only_drafts]
        tapped = (value for node in self.taps for value in node.inputs)
        self.buffer_owners = passes.share_buffers(self.graph, tapped)

    @property
    def weight_bytes(self) -> int:
        return sum(map(packed_bytes, self.matrices))

    @property
    def sparse_matrices(self) -> list[Tensor]:
        """Those of which a token reads little: experts, and embeddings that are not also a head."""
        nodes = self.graph.nodes
        dense = {
            each
            for node in nodes
            if not isinstance(node, Embed | EmbedNgrams | MixExperts)
            for each in node.matrices
        }
        return [each for each in self.matrices if each not in dense]

    @property
    def page_bytes(self) -> int:
        return self.state.page_bytes

    def activation_bytes(self, rows: int) -> int:
        """With a large vocabulary, most of these are the logits."""
        return 4 * rows * sum(padded(owner.width) for owner in set(self.buffer_owners.values()))
