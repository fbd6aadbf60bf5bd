"""A model split over the workers of a real Ray."""

import os
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest

from plancha.backends.cluster.connection import private_ray_environment
from tests.support.adapters import write_adapter
from tests.support.models import SMALL, random_tokens
from tests.support.programs import CHECKOUT
from tests.support.servers import free_port, launched, wait_until

PARITY = """
import sys
from plancha import LLM
from tests.support.models import load_transformers
from tests.support.parity import assert_matches_transformers
from tests.support.texts import PROSE, QUESTIONS

llm = LLM(sys.argv[1], tensor_parallel_size=2)
assert_matches_transformers(llm, load_transformers(sys.argv[1]), [*QUESTIONS, PROSE[:3000]])
"""
DRAFTED = """
import sys
from plancha import LLM, SamplingParams
from tests.support.engine_checks import engine_of
from tests.support.servers import wait_until
from tests.system.test_ray import psutil, workers

def answers(llm):
    params = SamplingParams(seed=1, max_tokens=150, ignore_eos=True, logprobs=2)
    return [each.outputs for each in llm.generate(["a", "b c", "d e f"], params)]

model = sys.argv[1]
with LLM(model) as llm:
    expected = answers(llm)
with LLM(model, pipeline_parallel_size=2, speculative_config={"model": model}) as llm:
    assert answers(llm) == expected
    assert sum(engine_of(llm).speculator.stats.accepted_at) > 0
    actors = workers(psutil.Process())
    assert len(actors) == 2
wait_until(lambda: not any(each.is_running() for each in actors))
"""


def answers(url, bodies):
    def ask(body):
        reply = httpx.post(f"{url}/v1/{body.pop('route', 'completions')}", json=body, timeout=120)
        assert reply.is_success, reply.text
        return reply.json().get("choices") or reply.json()["data"]

    with ThreadPoolExecutor(len(bodies)) as clients:
        return list(clients.map(ask, map(dict, bodies)))


def crowd(*extras):
    usual = {"max_tokens": 24, "logprobs": 5, "ignore_eos": True}
    return [
        usual | {"prompt": random_tokens(20 + 60 * at, at), "seed": at} | extra
        for at, extra in enumerate([{}] * 4 + list(extras))
    ]


def workers(process):
    children = psutil.Process(process.pid).children(recursive=True)
    return [each for each in children if each.cmdline()[:1] and "ray::Worker" in each.cmdline()[0]]


def test_two_stages_give_the_bits_of_one_process_until_one_is_lost():
    with launched(SMALL) as (url, *_):
        expected = answers(url, crowd())
    with launched(SMALL, "-pp", 2) as (url, process, log):
        print(log)
        assert answers(url, crowd()) == expected
        family = psutil.Process(process.pid).children(recursive=True)
        hosts = {link.laddr.ip for each in family for link in each.net_connections()}
        assert hosts <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}

        body = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True, "stream": True}
        with httpx.stream("POST", f"{url}/v1/completions", json=body) as stream:
            lines = stream.iter_lines()
            next(lines)
            workers(process)[0].kill()
            assert "a worker was lost" in "".join(lines)
        assert httpx.get(f"{url}/health").status_code == 503
    assert not psutil.wait_procs(family, 30)[1]


def test_tensor_parallelism_matches_transformers():
    subprocess.run([sys.executable, "-c", PARITY, SMALL], check=True, cwd=CHECKOUT)


def test_a_pipeline_has_a_draft_model_and_its_workers_end_when_it_is_closed(tiny_model):
    subprocess.run([sys.executable, "-c", DRAFTED, tiny_model], check=True, cwd=CHECKOUT)


@pytest.fixture
def cluster(tmp_path):
    """The environment and the address of a Ray that was started by hand."""
    environment, port = os.environ | private_ray_environment(tmp_path), free_port()
    command = [
        Path(sys.executable).with_name("ray"),
        "start",
        "--head",
        "--block",
        f"--port={port}",
    ]
    flags = ["--include-dashboard=false", "--object-store-memory=200000000"]

    def is_up():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    # Its own folder, or every later ray.init would look for it. A socket's path must be short.
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen([*command, *flags, f"--temp-dir={folder}"], env=environment) as head,
    ):
        try:
            wait_until(is_up)
            yield environment, f"127.0.0.1:{port}"
        finally:
            head.terminate()


def test_both_splits_on_a_cluster_serve_adapters_and_notice_an_idle_loss(
    tiny_model, tmp_path, cluster
):
    write_adapter(tiny_model, tmp_path / "adapter")
    model = tiny_model, "--lora-modules", f"tuned={tmp_path}/adapter"
    embedding = {"route": "embeddings", "input": "hello"}
    bodies = crowd({"model": "tuned"}, {"prompt_logprobs": 1}, {"n": 3}, embedding)
    with launched(*model) as (url, *_):
        expected = answers(url, bodies)
    environment, address = cluster
    split = "-pp", 2, "-tp", 2, "--ray-address", address
    with launched(*model, *split, env=environment) as (url, *_):
        assert answers(url, bodies) == expected
        workers(psutil.Process())[-1].kill()
        wait_until(lambda: "a worker was lost" in httpx.get(f"{url}/health").text)


def test_the_ray_data_example_answers_every_row(tmp_path):
    (tmp_path / "in.txt").write_text("The capital of France is\nThe capital of Italy is\n")
    cache = {"HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface"))}
    subprocess.run(
        [
            sys.executable,
            CHECKOUT / "examples/ray_data.py",
            SMALL,
            "in.txt",
            "out",
            "--threads",
            "1",
        ],
        env=os.environ | cache | {"RAY_ADDRESS": "local"} | private_ray_environment(tmp_path),
        cwd=tmp_path,
        check=True,
    )
    written = "".join(path.read_text() for path in (tmp_path / "out").iterdir())
    assert written.count("\n") == 2 and "Paris" in written and "Rome" in written
