"""Whatever is wrong with a file or a peer, the result is an answer or one clear error.

FUZZ_SECONDS lengthens each target's run, and FUZZ_SEED is the seed of its first case.
"""

import json
import os
import subprocess
import sys

import pytest

from tests.fuzz import samples

QUICK_CASES = {
    "gguf": 70,
    "safetensors": 40,
    "prequantised": 40,
    "adapters": 30,
    "calibrations": 40,
    "schedules": 20,
    "pages": 15,
    "peer_replies": 20,
    "peer_queries": 12,
}
# Threads do not survive a fork, and the address space of their heaps would count against the cap.
ONE_THREAD = {
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "MALLOC_ARENA_MAX": "1",
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return samples.write_calibrated_model(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("target", QUICK_CASES)
def test_damage_ends_in_an_answer_or_a_clear_error(model, tmp_path, pytestconfig, target):
    (folder := tmp_path / "samples").mkdir()
    getattr(samples, target)(model, folder)
    extent = os.getenv("FUZZ_SEED", "0"), str(QUICK_CASES[target]), os.getenv("FUZZ_SECONDS", "0")
    *failures, summary = subprocess.check_output(
        [sys.executable, "-m", "tests.fuzz.runner", target, model, folder, *extent],
        cwd=pytestconfig.rootpath,
        env=os.environ | ONE_THREAD,
        text=True,
    ).splitlines()
    print(target, summary)
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
    assert "worked" in json.loads(summary), "no case got as far as an answer"
