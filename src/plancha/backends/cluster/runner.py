"""What one worker runs: a pipeline stage of a model, at one tensor-parallel rank."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from plancha.backends.batch import Batch, LowRank, Sample
from plancha.backends.cluster.process_group import ProcessGroup
from plancha.backends.cpu.backend import CpuBackend
from plancha.backends.cpu.kernels import KERNELS, Call, Callback, Kernel
from plancha.backends.cpu.plan import CpuPlan
from plancha.backends.loading import Workload
from plancha.graph import parallel
from plancha.graph.nodes import Node
from plancha.graph.ops import Model, record
from plancha.weights.formats import Floats


class ModelRunner:
    """No weight is read until `load`."""

    def __init__(self, model: Model, workload: Workload, stage: int, rank: int, host: str) -> None:
        device, layout = workload.device, workload.layout
        ranks = device.tensor_parallel_size
        graph = parallel.cut_stage(record(model), stage, device.pipeline_parallel_size)
        self._is_last = graph.logits is not None
        graph, self._outputs = parallel.shard(graph, rank, ranks)
        if ranks > 1 and layout.calibration:
            heads = parallel.share(graph.states[0].kv_heads, rank, ranks)
            layout = replace(layout, calibration=layout.calibration.of_heads(heads))
        self.process_group = group = ProcessGroup(host, rank)
        collectives: dict[type[Node], Kernel] = {
            parallel.Receive: partial(_exchange, self._receive),
            parallel.Send: partial(_exchange, self._send),
            parallel.Broadcast: partial(_exchange, group.broadcast),
            parallel.AllGather: lambda node: _exchange(
                partial(group.all_gather, node.shares), node
            ),
        }
        self.plan = CpuPlan(graph, layout, KERNELS | collectives)
        self._max_tokens = workload.step_tokens

    def load(self, pages: int, threads: int, instruction_set: str) -> None:
        self.backend = CpuBackend(
            self.plan,
            pages=pages,
            max_tokens=self._max_tokens,
            threads=threads,
            instruction_set=instruction_set,
        )

    def prepare_adapter(self, updates: Mapping[str, LowRank]) -> object:
        def own(name: str) -> LowRank | None:
            update, rows = updates.get(name), self._outputs.get(name)
            return update._replace(up=update.up[rows]) if update and rows else update

        return self.backend.prepare_adapter([own(layer.name) for layer in self.backend.layers])

    def run(self, batch: Batch, inputs: list[Floats] | None) -> list[Floats] | list[Sample]:
        """Takes the activations of the stage before, and gives its own or else the samples."""
        self._activations = inputs or []
        samples = self.backend.run(batch)
        return samples if self._is_last else self._activations

    def _receive(self, *buffers: Floats) -> None:
        for buffer, values in zip(buffers, self._activations, strict=True):
            buffer[:] = values

    def _send(self, *buffers: Floats) -> None:
        self._activations = [buffer.copy() for buffer in buffers]


def _exchange(function: Callable[..., None], node: Node) -> Call:
    return Call("exchange", (Callback(function, node.inputs + node.outputs),))
