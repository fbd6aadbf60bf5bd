"""A model's workers on threads of this process, with real sockets between them and no Ray."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import replace

from plancha.backends.cluster.runner import ModelRunner
from plancha.config import Config
from plancha.runtime import workload_of
from tests.support.backends import INSTRUCTION_SETS


class LocalCluster:
    page_tokens = 32

    def __init__(self, model, pages, **options):
        """It has so many pages for each layer group."""
        self.config = Config.of(**options)
        device = self.config.device
        stages, ranks = device.pipeline_parallel_size, device.tensor_parallel_size
        workload, token = workload_of(self.config), os.urandom(32)
        self.stages = [
            [ModelRunner(model, workload, stage, rank, "127.0.0.1") for rank in range(ranks)]
            for stage in range(stages)
        ]
        self.state_pages = 0
        self.windows = self.stages[0][0].plan.kv.windows
        self.pages = pages * len(self.windows)
        self.threads = ThreadPoolExecutor(ranks)
        for stage in self.stages:
            addresses = [runner.process_group.address for runner in stage]
            joins = [
                self.threads.submit(runner.process_group.join, addresses, token) for runner in stage
            ]
            [join.result() for join in joins]
        for runner in itertools.chain(*self.stages):
            runner.load(self.pages, 1, INSTRUCTION_SETS[0])
        self.depth = len(self.stages)
        self.most_in_flight = self.in_flight = 0

    @property
    def logits(self):
        return self.stages[-1][0].backend.logits

    def run(self, batch):
        outputs = [None] * len(self.stages[0])
        for stage in self.stages:
            own = batch if stage is self.stages[-1] else replace(batch, logits_requests=())
            outputs = list(self.threads.map(ModelRunner.run, stage, itertools.repeat(own), outputs))
        return outputs[0]

    def submit(self, batch):
        """It runs when it is waited for, which is as late as a real one could."""
        chunks = [replace(chunk, page_tables=deepcopy(chunk.page_tables)) for chunk in batch.chunks]
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)

        def results():
            self.in_flight -= 1
            return self.run(replace(batch, chunks=chunks))

        return results
