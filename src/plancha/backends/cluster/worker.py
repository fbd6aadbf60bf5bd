"""One part of a model, in a Ray actor."""

import os
import socket
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import ray

from plancha import machine
from plancha._native import instruction_sets
from plancha.address import Address
from plancha.backends.batch import Batch, Sample
from plancha.backends.cluster.part import Part
from plancha.backends.loading import Workload
from plancha.backends.sizing import Needs
from plancha.models.loading import load_model
from plancha.weights.config import ModelConfig
from plancha.weights.formats import Floats


class Survey(NamedTuple):
    needs: Needs
    node: str
    hostname: str
    memory: int
    threads: int
    instruction_sets: list[str]
    address: Address


class Worker:
    def survey(
        self,
        source: str,
        config: ModelConfig,
        workload: Workload,
        place: tuple[int, int],
        environment: Mapping[str, str],
    ) -> Survey:
        """Work out its part, without reading any weight yet."""
        os.environ.update(environment)
        network = load_model(source, config).network
        self._part = part = Part(network, workload, place, ray.util.get_node_ip_address())
        # Every adapter that is in use has a place, however few the server keeps besides.
        self._adapter = lru_cache(workload.max_loras + workload.max_num_seqs)(
            lambda reference: part.prepare_adapter(ray.get(reference))
        )
        activations = part.trace.activation_bytes(workload.step_tokens)
        return Survey(
            Needs(part.trace.weight_bytes, part.trace.page_bytes, working_bytes=activations),
            ray.get_runtime_context().get_node_id(),
            socket.gethostname(),
            machine.available_memory(),
            machine.usable_threads(),
            instruction_sets(),
            part.mesh.address,
        )

    def join(self, addresses: Sequence[Address], token: bytes) -> None:
        self._part.mesh.join(addresses, token)

    def load(self, pages: int, threads: int, instruction_set: str) -> None:
        self._part.load(pages, threads, instruction_set)

    def run(self, batch: Batch, inputs: list[Floats] | None) -> list[Floats] | list[Sample]:
        chunks = [
            replace(chunk, adapter=chunk.adapter and self._adapter(chunk.adapter))
            for chunk in batch.chunks
        ]
        return self._part.run(replace(batch, chunks=chunks), inputs)

    def ping(self) -> None:
        pass
