"""One part of a model, in a Ray actor."""

import os
import socket
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import ray

from plancha import machine, topology
from plancha._native import instruction_sets
from plancha.address import Address
from plancha.backends.batch import Batch, Sample
from plancha.backends.cluster.runner import ModelRunner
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
        stage_and_rank: tuple[int, int],
        environment: Mapping[str, str],
    ) -> Survey:
        """Work out its part, without reading any weight yet."""
        os.environ.update(environment)
        network = load_model(source, config).network
        self._runner = runner = ModelRunner(
            network, workload, *stage_and_rank, ray.util.get_node_ip_address()
        )
        # Every adapter that is in use has a place, however few the server keeps besides.
        self._adapter = lru_cache(workload.max_loras + workload.max_num_seqs)(
            lambda reference: runner.prepare_adapter(ray.get(reference))
        )
        activations = runner.plan.activation_bytes(workload.step_tokens)
        return Survey(
            Needs(runner.plan.weight_bytes, runner.plan.page_bytes, working_bytes=activations),
            ray.get_runtime_context().get_node_id(),
            socket.gethostname(),
            machine.available_memory(),
            topology.default_threads(),
            instruction_sets(),
            runner.process_group.address,
        )

    def join(self, addresses: Sequence[Address], token: bytes) -> None:
        self._runner.process_group.join(addresses, token)

    def load(self, pages: int, threads: int, instruction_set: str) -> None:
        self._runner.load(pages, threads, instruction_set)

    def run(self, batch: Batch, inputs: list[Floats] | None) -> list[Floats] | list[Sample]:
        chunks = [
            replace(chunk, adapter=chunk.adapter and self._adapter(chunk.adapter))
            for chunk in batch.chunks
        ]
        return self._runner.run(replace(batch, chunks=chunks), inputs)

    def ping(self) -> None:
        pass
