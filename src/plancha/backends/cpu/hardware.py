"""The CPU, as `plancha devices` and `plancha check` see it."""

from typing import cast

from plancha import machine, topology
from plancha._native import instruction_sets
from plancha.backends.batch import Backend
from plancha.backends.config import DeviceConfig
from plancha.backends.cpu.backend import CpuBackend
from plancha.backends.cpu.plan import CpuPlan
from plancha.backends.loading import Bare
from plancha.graph.nodes import Graph

_ERROR = 1e-3  # attention rounds queries and weights to 15 bits


def devices() -> dict[str, str]:
    return {"cpu": _described(instruction_sets()[0], topology.default_threads())}


def build(graph: Graph, device: DeviceConfig, pages: int, rows: int) -> Bare:
    plan, threads = CpuPlan(graph), device.threads or topology.default_threads()
    kernels = device.instruction_set or instruction_sets()[0]
    pages = pages * len(plan.kv.windows) + plan.state.pages
    backend = CpuBackend(
        plan, pages=pages, max_tokens=rows, threads=threads, instruction_set=kernels
    )
    return Bare(backend, _described(kernels, threads), _ERROR)


def prepare_timing(backend: Backend, context: int) -> float:
    return cast(CpuBackend, backend).ceilings().bytes


def _described(kernels: str, threads: int) -> str:
    return f"{machine.processor_name()} ({kernels}, threads: {threads})"
