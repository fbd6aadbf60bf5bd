"""Each KV format's kernels, against a plain statement of it."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from plancha.backends.cpu.plan import CpuPlan
from plancha.backends.kv_layout import KV_FORMATS, KvLayout
from plancha.graph.ops import record
from plancha.tuning.kv_compare import METHODS
from tests.support.backends import INSTRUCTION_SETS, native
from tests.support.kv_statement import Layers, codes, hadamard
from tests.support.logits import all_logits, open_model

NAMES = [name for name in METHODS if name in KV_FORMATS]
# Queries and weights are rounded to 15 bits. Codes of 8 bits alone err by thirty times as much.
TOLERANCE = 2e-3


@cache
def layers(dim):
    model = Layers.random(dim, tokens=max(300, 6 * dim))
    return model, model.calibration()


@cache
def stated(name, dim):
    model, calibration = layers(dim)
    return model.stated(name, calibration=calibration)


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
@pytest.mark.parametrize("dim", [6, 64, 96])
@pytest.mark.parametrize("name", NAMES)
def test_it_is_as_stated_in_any_chunks(name, dim, instruction_set):
    model, calibration = layers(dim)
    whole, *others = (
        model.native(name, calibration=calibration, instruction_set=instruction_set, chunk=chunk)
        for chunk in (256, 1, 7)
    )
    np.testing.assert_allclose(whole, stated(name, dim), atol=TOLERANCE)
    assert all(other.tobytes() == whole.tobytes() for other in others)


@pytest.mark.parametrize("name", NAMES)
def test_it_is_as_stated_with_sinks_and_a_window(name):
    model, calibration = layers(64)
    model = replace(model, sinks=np.arange(6, dtype=np.float32), window=41)
    np.testing.assert_allclose(
        model.native(name, calibration=calibration),
        model.stated(name, calibration=calibration),
        atol=TOLERANCE,
    )


def test_the_statement_gives_a_worked_example():
    turned = hadamard(np.array([1.0, 2, 3, 4]))
    assert turned.tolist() == [5, -1, -2, 0]
    assert codes(turned, 4)[0].tolist() == [15, 2, 0, 4]


@pytest.mark.parametrize("name", ["int4", "int4-mean", "int4-kmeans", "int4-hessian"])
def test_a_transform_alone_changes_nothing(name):
    """With heads of two numbers, the minimum and the maximum are all there is to store."""
    model = Layers.random(2, tokens=300)
    actual = model.native(name, calibration=model.calibration())
    np.testing.assert_allclose(actual, model.stated("float16"), atol=TOLERANCE)


def test_no_element_is_off_by_more_than_half_a_step():
    model = replace(layers(64)[0], window=1)  # so that the output is the token's own value
    error = np.abs(model.native("int4-plain")[:, ::3] - model.values)
    assert 0.49 < (error / codes(model.values, 4)[1]).max() < 0.5001


def test_rotation_and_the_mean_each_help_with_large_dimensions():
    plain, turned, centred = (
        np.square(
            layers(64)[0].native(name, calibration=layers(64)[1]) - stated("float16", 64)
        ).mean()
        for name in ("int4-plain", "int4", "int4-mean")
    )
    assert plain > 1.5 * turned > 1.5 * centred


@pytest.mark.parametrize("name", NAMES)
def test_a_nan_shows_in_its_own_answer_and_in_no_later_one(name):
    model, calibration = layers(64)
    spoiled = replace(model, keys=model.keys.copy(), values=model.values.copy())
    spoiled.keys[299] = spoiled.values[298] = np.nan
    backend = native(spoiled, layout=KvLayout(KV_FORMATS[name], calibration=calibration))
    clean = all_logits(backend, list(range(70)), chunk=7)
    for token in (298, 299):
        assert np.isnan(all_logits(backend, [token] * 128)).all()
        assert all_logits(backend, list(range(70)), chunk=7).tobytes() == clean.tobytes()


@pytest.mark.parametrize(
    ("name", "ratio"), [("fp8", 1.85), ("int8", 1.75), ("k8v4", 2.25), ("int4", 3.2)]
)
def test_pages_are_smaller(small_model, name, ratio):
    model = open_model(small_model)
    assert (
        CpuPlan(record(model)).page_bytes
        >= ratio * CpuPlan(record(model), KvLayout(KV_FORMATS[name])).page_bytes
    )
