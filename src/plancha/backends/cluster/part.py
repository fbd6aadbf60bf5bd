"""One stage of a model, at one rank."""

from collections.abc import Mapping
from dataclasses import replace

from plancha.backends.batch import Batch, LowRank, Sample
from plancha.backends.cluster.mesh import Mesh
from plancha.backends.cluster.shards import Shard, share
from plancha.backends.cluster.stages import keep_layers
from plancha.backends.cpu.backend import CpuBackend
from plancha.backends.cpu.trace import Trace
from plancha.backends.loading import Workload
from plancha.graph.ops import Model
from plancha.weights.formats import Floats


class Part:
    """No weight is read until `load`."""

    def __init__(self, model: Model, workload: Workload, place: tuple[int, int], host: str) -> None:
        device, layout = workload.device, workload.layout
        (stage, rank), ranks = place, device.tensor_parallel_size
        whole, self.mesh = Trace(model), Mesh(host, rank)
        layers = share(len(whole.states), stage, device.pipeline_parallel_size)
        self._outputs: dict[str, range] = {}
        if ranks > 1:
            model = shard = Shard(model, whole, rank, ranks, self.mesh.gather)
            self._outputs = shard.outputs
            heads = share(whole.states[0].kv_heads, rank, ranks)
            fitted = layout.calibration
            layout = replace(layout, calibration=fitted and fitted.of_heads(heads))
        self.trace = Trace(model, replace(layout, layers=layers))
        if rank:
            self.trace.narrow(self.trace.ops[:-1])  # only the first rank samples
            self.trace.vocab_size = whole.vocab_size
        keep_layers(self.trace, layers, self._receive, self._send)
        self._max_tokens = workload.step_tokens
        self._is_last = layers.stop == len(whole.states)

    def load(self, pages: int, threads: int, instruction_set: str) -> None:
        self.backend = CpuBackend(
            self.trace,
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
        """Takes the activations of the stage before, and gives its own or else the draws."""
        self._activations = inputs or []
        samples = self.backend.run(batch)
        return samples if self._is_last else self._activations

    def _receive(self, *buffers: Floats) -> None:
        for buffer, values in zip(buffers, self._activations, strict=True):
            buffer[:] = values

    def _send(self, *buffers: Floats) -> None:
        self._activations = [buffer.copy() for buffer in buffers]
