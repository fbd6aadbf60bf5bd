"""`plancha check` and `plancha devices`."""

import re

import pytest
from click.testing import CliRunner

from plancha.backends.wgpu import loader
from plancha.backends.wgpu.kernels import KERNELS
from plancha.cli import plancha
from plancha.graph import nodes, passes
from plancha.graph.ops import record
from plancha.tuning.check import report, speed
from plancha.tuning.check.graphs import GRAPHS, graph_of
from tests.support.shaders import plant


def run(*arguments):
    result = CliRunner().invoke(plancha, arguments, catch_exceptions=False)
    return result.exit_code, result.output


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr(speed, "_SECONDS", 0)
    monkeypatch.setitem(speed.SHAPES, "tiny", speed.SHAPES["tiny"]._replace(layers=2))
    return "--shape", "tiny", "--weights", "q4_k_m", "--threads", "1"


@pytest.mark.parametrize(
    ("flags", "cases"),
    [("cpu", 51), ("torch --device cpu", 50), ("wgpu", 51), ("wgpu --dtype half", 51)],
)
def test_every_back_end_passes(gpu_adapter, brief, flags, cases):
    status, text = run("check", "--backend", *flags.split(), *brief)
    assert status == 0 and text.endswith("Result        passed\n")
    assert f"{cases} of {cases} cases match" in text and f"{cases} of {cases} keep" in text
    assert re.search(r"tiny Q4_K_M +tokens/s: [\d.]+ for one stream", text)
    assert ("dispatches" in text) == ("wgpu" in flags)


@pytest.mark.parametrize(
    ("file", "old", "new", "fault"),
    [
        ("product", "raw * normal", "1.01 * raw * normal", "an encoder: it is off by"),
        ("many_rows", "+= sums[at]", "+= sums[at] * 1.000001", "SiLU: its bits change"),
        ("copy_pages", "var copy = 0u", "var copy = 1u", "a mixed batch: its bits change"),
        ("argmax", "> best.x &&", "> best.x && at > 0 &&", "sampling: it is off by"),
        ("convolve", "let chunk", "chunk", "a convolution: the GPU has failed"),
    ],
)
def test_a_planted_fault_is_named(gpu_adapter, brief, monkeypatch, file, old, new, fault):
    kept = {name: GRAPHS[name] for name in ("norms", "SiLU", "an encoder", "a convolution")}
    monkeypatch.setattr(report, "GRAPHS", kept)
    plant(monkeypatch, file, old, new)
    status, text = run("check", "--backend", "wgpu", *brief)
    assert status == 1 and f"FAILED: {fault}" in text and text.endswith("Result        FAILED\n")


def test_its_graphs_use_every_kernel_of_the_wgpu_back_end():
    used = {type(node) for compute in GRAPHS.values() for node in graph_of(compute).nodes}
    fused = {passes.FusedProject: nodes.Project, passes.FusedAttend: nodes.Attend}
    assert {fused.get(each, each) for each in KERNELS} == used


def test_the_8b_shape_has_qwen3s_count_of_weights():
    graph = record(speed.Decoder(speed.SHAPES["8B"], "BF16"))
    assert round(sum(each.rows * each.columns for each in graph.matrices) / 1e7) == 819


def test_devices_lists_each_back_ends_or_what_it_lacks(gpu_adapter, monkeypatch):
    _, text = run("devices")
    for row in (
        "cpu +cpu",
        "torch +cpu",
        f"wgpu +{gpu_adapter.name} +{re.escape(gpu_adapter.model)}",
    ):
        assert re.search(row, text)
    assert "--backend auto takes cpu" in text
    monkeypatch.setattr(loader, "find_spec", lambda _: None)
    assert re.search(r"wgpu .*pip install 'plancha\[wgpu\]'", run("devices")[1])
