import random
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from click.testing import CliRunner

from plancha import LLM, ModelError, PlanchaError, SamplingParams
from plancha.backends.calibration import Calibration
from plancha.cli import plancha
from plancha.engine.statistics import cluster
from plancha.toolkit.endpoint import Endpoint
from tests.support.kv_statement import Layers, hadamard
from tests.support.loading import load_generator
from tests.support.servers import serving
from tests.support.texts import PROSE

FIXTURE = Path(__file__).parents[1] / "fixtures/kv-calibration-v1.safetensors"


def calibrate(*arguments):
    return CliRunner().invoke(
        plancha, ["kv", "calibrate", *map(str, arguments)], catch_exceptions=False
    )


def test_the_fit_is_what_numpy_finds():
    model = Layers.random(16)
    found = model.calibration()
    np.testing.assert_allclose(found.mean_keys[0], model.keys.mean(axis=0), atol=1e-4)
    np.testing.assert_allclose(found.mean_values[0], model.values.mean(axis=0), atol=1e-4)
    basis = found.bases[0]
    singular = np.linalg.svd(hadamard(model.queries).reshape(-1, 16), full_matrices=False).Vh
    np.testing.assert_allclose(np.abs(singular @ basis), np.eye(16), atol=1e-3)
    assert (basis.max(axis=0) == np.abs(basis).max(axis=0)).all()


def test_clusters_are_found_even_where_there_are_too_few():
    centres = np.eye(4, dtype=np.float32) * 50
    points = np.repeat(centres, 30, axis=0)
    noisy = points + np.random.default_rng(0).standard_normal(points.shape, np.float32)
    assert sorted(np.rint(cluster(noisy, 4) / 50).tolist()) == sorted(np.eye(4).tolist())
    assert np.isfinite(cluster(points, 16)).all()


def test_a_server_s_traffic_gives_what_the_same_text_does(tiny_model, tmp_path):
    (tmp_path / "text").write_text(PROSE[:600].replace("\n", "\r\n"), "utf-16")
    calibrate(tiny_model, "--text", tmp_path / "text", "-o", tmp_path / "from-text")
    generator = load_generator(tiny_model, kv_statistics=True)
    with serving(generator, api_key=["key"]) as url:
        arguments = "--server", url, "--api-key", "key", "-o", tmp_path / "from-server"
        with pytest.raises(PlanchaError, match="needs 256 tokens, and there are 0"):
            calibrate(*arguments)
        Endpoint(url, "key").post("/completions", {"prompt": PROSE[:600], "max_tokens": 1})
        calibrate(*arguments)
    ours, theirs = (
        safetensors.numpy.load_file(tmp_path / name) for name in ("from-text", "from-server")
    )
    for name in ("mean_keys", "mean_values", "centroids", "bases"):
        np.testing.assert_allclose(ours[name], theirs[name], atol=1e-4)


def test_a_server_gathers_nothing_unless_asked(tiny_model, tmp_path):
    generator = load_generator(tiny_model)
    with serving(generator) as url, pytest.raises(PlanchaError, match=r"404.*--kv-statistics"):
        calibrate("--server", url, "-o", tmp_path / "out")


def test_gathering_changes_no_answer(tiny_model):
    params = SamplingParams(seed=1, logprobs=3)
    plain, tapped = (
        LLM(tiny_model, kv_statistics=on).generate("a b", params) for on in (False, True)
    )
    assert plain == tapped


def test_a_file_for_another_model_is_refused(tiny_model, deep_calibration):
    for path in (deep_calibration, FIXTURE):
        with pytest.raises(ModelError, match="for a model with other layers or heads"):
            LLM(tiny_model, kv_cache_dtype="int4-mean", kv_calibration=path)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"version": np.array([3.0], np.float32)}, "later release"),
        ({"version": None}, "not written by"),
        ({"bases": None}, "do not fit together"),
        ({"bases": np.ones((1, 2, 2), np.float32)}, "numbers are not"),
        ({"mean_keys": np.full((1, 1, 2), np.nan, np.float32)}, "numbers are not"),
    ],
)
def test_a_wrong_file_is_named(tmp_path, change, complaint):
    tensors = safetensors.numpy.load_file(FIXTURE) | change
    safetensors.numpy.save_file(
        {k: v for k, v in tensors.items() if v is not None}, tmp_path / "file"
    )
    with pytest.raises(ModelError, match=complaint):
        Calibration.read(tmp_path / "file")


def test_damage_ends_only_in_clear_errors(tmp_path):
    rng, content, refused = random.Random(0), FIXTURE.read_bytes(), 0
    for _ in range(300):
        at = rng.randrange(len(content))
        (tmp_path / "file").write_bytes(
            content[:at] + rng.choice([b"", rng.randbytes(1) + content[at + 1 :]])
        )
        try:
            Calibration.read(tmp_path / "file")
        except ModelError:
            refused += 1
    assert refused > 150


@pytest.mark.parametrize("version", [1, 2])
def test_each_version_is_read(version):
    found = Calibration.read(FIXTURE.with_name(f"kv-calibration-v{version}.safetensors"))
    assert found.mean_keys.tolist() == [[[1, 2]]]
    assert found.mean_values.tolist() == [[[47, 48]]]
    assert found.centroids.ravel().tolist() == list(range(64))
    assert found.bases.tolist() == [[[0, 1], [1, 0]]]
