"""The CUDA path from the loader down, with Triton's interpreter and stand-ins for the driver."""

import numpy as np
import pytest
import torch

from plancha import ModelError
from plancha.backends.torch import fitting
from plancha.backends.torch.backend import TorchBackend
from plancha.engine.speculation.costs import StepCosts
from tests.support.engine_checks import engine_of, load

fake_card = pytest.importorskip("tests.support.fake_card")

GIB = 1 << 30


@pytest.fixture(autouse=True)
def card(monkeypatch):
    return fake_card.install(monkeypatch)


@pytest.fixture
def sized(tiny_model, monkeypatch):
    """Loads without running a step, which is slow in the interpreter."""
    monkeypatch.setattr(TorchBackend, "warm_up", lambda *_: None)
    monkeypatch.setattr(fitting, "whole_and_apart", lambda *_: [np.zeros(1)] * 2)
    monkeypatch.setattr(StepCosts, "measure", lambda *_: None)
    unset = {"kv_cache_memory_bytes": None, "enforce_eager": True}
    return lambda **options: engine_of(load(tiny_model, **unset | options))


def test_the_share_is_of_the_cards_whole_memory(sized):
    half, more = (sized(gpu_memory_utilization=share).backend for share in (0.5, 0.75))
    assert more.kv_bytes - half.kv_bytes == pytest.approx(GIB / 2, abs=half.page_bytes)
    assert 0.7 * GIB < half.kv_bytes < 0.75 * GIB


def test_a_share_that_is_not_free_is_refused_unless_the_cache_has_a_size(sized):
    with pytest.raises(ModelError, match=r"asks for 1.8 GiB of the GPU's 2.0 GiB, but only 1.5"):
        sized(gpu_memory_utilization=0.9)
    engine = sized(gpu_memory_utilization=0.1, kv_cache_memory_bytes=GIB)
    assert engine.backend.kv_bytes == pytest.approx(GIB, abs=engine.backend.page_bytes)


def test_the_defaults_are_vllms(sized, card):
    card.free = 2 * GIB
    engine = sized()
    assert engine.backend.pages == sized(gpu_memory_utilization=0.92).backend.pages
    assert engine.config.step_tokens == 2048


def test_a_draft_model_fits_in_the_same_share(sized, tiny_model):
    alone = sized().backend.kv_bytes
    engine = sized(speculative_config={"model": str(tiny_model)})
    draft = engine.speculator.sources[-1].drafter._backend
    assert draft.device.uses_triton and engine.backend.kv_bytes + draft.kv_bytes < alone - GIB / 5


def test_the_host_tier_is_pinned_or_refused(sized, card):
    sized(kv_host_bytes=1 << 20)
    assert card.pinned == [1 << 20]
    card.refusal = 2
    with pytest.raises(ModelError, match="cannot pin"):
        sized(kv_host_bytes=1 << 20)


@pytest.mark.parametrize(
    ("error", "complaint"),
    [
        (torch.OutOfMemoryError(), "ran out of memory while starting; lower gpu_memory_util"),
        (RuntimeError("Failed to find C compiler.\nMore"), r"cannot start on \w+: Failed .*\.$"),
    ],
)
def test_the_drivers_errors_are_explained(sized, monkeypatch, error, complaint):
    def fail(*_):
        raise error

    monkeypatch.setattr(TorchBackend, "warm_up", fail)
    with pytest.raises(ModelError, match=complaint):
        sized()
