"""Installing as a user would, away from the checkout."""

import os
import re
import subprocess
import sys
import venv

import openai

from tests.support.models import MEDIUM
from tests.support.programs import CHECKOUT
from tests.support.servers import answers_ok, launched, resident_bytes

MEGABYTE = 10**6


def test_the_dockerfiles_install_steps_give_a_server(tiny_model, tmp_path):
    """No Docker engine is needed: the build stage's own lines run here, on what it copies."""
    stage = (CHECKOUT / "Dockerfile").read_text().split("\nFROM ")[0]
    for *sources, target in map(str.split, re.findall(r"^COPY (.*)", stage, re.M)):
        subprocess.run(["cp", "-r", *sources, tmp_path / target], cwd=CHECKOUT, check=True)
    steps = re.search(r"^RUN python (.*)", stage, re.M)[1].replace(
        "/opt/plancha", f"{tmp_path}/opt"
    )
    environment = os.environ | dict(re.findall(r"^ARG (\w+)=(.*)", stage, re.M))
    subprocess.run(
        f"{sys.executable} {steps}", shell=True, cwd=tmp_path, env=environment, check=True
    )
    extras = "--grpc-port", 0, "--kv-events-config.endpoint", f"ipc://{tmp_path}/events"
    with launched(tiny_model, *extras, command=[tmp_path / "opt/bin/plancha"]) as (url, *_):
        assert answers_ok(f"{url}/health_generate")


def test_a_wheel_from_a_git_url_is_small_once_installed_and_serves(tmp_path):
    build = [sys.executable, "-m", "pip", "wheel", "--no-deps", f"git+{CHECKOUT.as_uri()}"]
    subprocess.run(build, check=True, cwd=tmp_path)
    [wheel] = tmp_path.glob("plancha-*.whl")
    venv.create(home := tmp_path / "venv", with_pip=True)
    subprocess.run([home / "bin/pip", "install", wheel], check=True, cwd=tmp_path)
    size = sum(path.lstat().st_blocks * 512 for path in home.rglob("*"))
    assert size < 300 * MEGABYTE
    assert not [*home.rglob("site-packages/torch"), *home.rglob("site-packages/transformers")]

    shaders = (CHECKOUT / "src").rglob("*.wgsl")
    assert {x.name for x in home.rglob("*.wgsl")} == {x.name for x in shaders} != set()

    with launched(MEDIUM, command=[home / "bin/plancha"], cwd=tmp_path) as (url, process, _):
        reply = openai.OpenAI(base_url=f"{url}/v1", api_key="unused").chat.completions.create(
            model=MEDIUM,
            messages=[{"role": "user", "content": "What is the capital of France?"}],
            temperature=0,
        )
        assert "Paris" in reply.choices[0].message.content
        weights, kv = 2 * 361_821_120, 40_960 * reply.usage.total_tokens
        overhead = resident_bytes(process) - weights - kv
        assert overhead <= 300 * MEGABYTE
    print(f"venv {size // MEGABYTE} MB; resident beyond weights and KV {overhead // MEGABYTE} MB")
