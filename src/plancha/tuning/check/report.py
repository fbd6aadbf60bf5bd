"""Running the checks, as lines of a report. They name no user, host or path."""

import platform
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.metadata import version
from typing import NamedTuple

from plancha import machine
from plancha.backends.choice import hardware_of, name_of, release_memory, usable_loaders
from plancha.backends.config import DeviceConfig
from plancha.backends.loading import Bare
from plancha.capabilities import FromBackend
from plancha.errors import first_line
from plancha.graph.nodes import Graph
from plancha.graph.ops import record
from plancha.progress import format_bytes, progress
from plancha.tuning.check import speed
from plancha.tuning.check.conformance import Build, Verdict, judge, judge_company, judge_sampling
from plancha.tuning.check.graphs import GRAPHS, graph_of


class Line(NamedTuple):
    heading: str
    text: str
    is_fault: bool = False


class Report:
    """Drivers, compilers and allocators each have errors of their own, and any becomes a line."""

    def __init__(self, config: DeviceConfig) -> None:
        self._config = config
        self._loader = usable_loaders(config, list(config.features()))[0]
        self._hardware = hardware_of(name_of(self._loader))

    def lines(self, shape: str, formats: Sequence[str]) -> Iterator[Line]:
        free = format_bytes(machine.available_memory())
        yield Line("Plancha", f"{version('plancha')}, on Python {platform.python_version()}")
        yield Line("System", f"{platform.system()} {platform.release()}, {platform.machine()}")
        yield Line("Host", f"{machine.processor_name()}, with {free} free")
        yield Line("Back end", name_of(self._loader))
        try:
            yield Line("Device", self._build(graph_of(GRAPHS["norms"]), 1, 1).description)
        except Exception as error:
            yield Line("Device", first_line(error), is_fault=True)
            return
        yield from self._conformance()
        for weights in formats:
            try:
                yield from self._speed(shape, weights)
            except Exception as error:
                yield Line(f"{shape} {weights}", first_line(error), is_fault=True)

    def _build(self, graph: Graph, pages: int, rows: int) -> Bare:
        return self._hardware.build(graph, self._config, pages, rows)

    def _conformance(self) -> Iterator[Line]:
        has_encoders = FromBackend.ENCODERS in self._loader.capabilities(self._config).provides
        graphs = {name: graph_of(compute) for name, compute in GRAPHS.items()}
        cases: dict[str, Callable[[Build], Verdict]] = {
            name: partial(judge, graph)
            for name, graph in graphs.items()
            if has_encoders or not graph.is_encoder
        }
        cases |= {"a mixed batch": judge_company, "sampling": judge_sampling}
        verdicts, faults = {}, []
        with progress("Checking", len(cases)) as advance:
            for name, case in cases.items():
                try:
                    verdicts[name] = case(self._build)
                    faults += [f"{name}: {each}" for each in verdicts[name].faults]
                except Exception as error:
                    faults.append(f"{name}: {first_line(error)}")
                advance(1)
        errors = {name: x.error for name, x in verdicts.items() if x.error is not None}
        close = [name for name in errors if errors[name] <= verdicts[name].allowed]
        worst = max(close, key=errors.__getitem__, default=None)
        largest = f", the worst to {errors[worst]:.1e} ({worst})" if worst else ""
        yield Line("Conformance", f"{len(close)} of {len(errors)} cases match NumPy{largest}")
        same = [x.is_invariant for x in verdicts.values() if x.is_invariant is not None]
        yield Line("Invariance", f"{sum(same)} of {len(same)} keep their bits in other batches")
        yield from (Line("", fault, is_fault=True) for fault in faults)

    def _speed(self, shape: str, weights: str) -> Iterator[Line]:
        release_memory()
        graph = record(speed.Decoder(speed.SHAPES[shape], weights))
        backend = self._build(graph, speed.PAGES, speed.PROMPT_TOKENS).backend
        bandwidth = self._hardware.prepare_timing(backend, speed.CONTEXT)
        prompt, one, many, weight_bytes, host = speed.measure(backend, graph)
        yield Line(
            f"{shape} {weights}",
            f"tokens/s: {one:.1f} for one stream, {many:.1f} for {speed.STREAMS}, "
            f"and {prompt:.1f} for a prompt of {speed.PROMPT_TOKENS}",
        )
        share = one * weight_bytes / bandwidth
        yield Line("", f"one stream reads weights at {share:.0%} of {bandwidth / 1e9:.0f} GB/s")
        if host:
            yield Line(
                "",
                f"its step has {host.dispatches} dispatches, and takes the host "
                f"{1e3 * host.host:.1f} ms, {1e3 * host.overlapped:.1f} of them beside the device",
            )
