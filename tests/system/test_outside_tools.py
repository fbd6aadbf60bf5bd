"""Other people's tools, installed as they come and pointed at a real server."""

import json
import os
import subprocess
import sysconfig
import venv
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.models import SMALL
from tests.support.programs import BUILD
from tests.support.servers import launched

TOOLS = ["guidellm==0.8.*", "lm-eval[api]==0.4.*", "schemathesis==4.32.*"]
TASK = """
task: capitals
dataset_path: json
dataset_kwargs: {data_files: {test: capitals.jsonl}}
test_split: test
output_type: %s
doc_to_text: "The capital of {{country}} is"
"""
CHOICE = "doc_to_choice: cities\ndoc_to_target: 0\nmetric_list: [{metric: acc}]"
CAPITALS = [
    ("France", ["Paris", "Rome"]),
    ("Italy", ["Rome", "Oslo"]),
    ("Japan", ["Tokyo", "Lima"]),
]


@pytest.fixture(scope="module")
def run():
    """The tools borrow this environment's large packages, and install any other versions apart."""
    home = BUILD / "outside-tools"
    venv.create(home, symlinks=True)
    own = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    (own / "borrowed.pth").write_text(str(Path(find_spec("torch").origin).parents[1]))
    install = [home / "bin/python", "-m", "pip", "install", "-q", "--no-compile", *TOOLS]
    subprocess.run(install, check=True)

    def run(folder, tool, *arguments):
        environment = os.environ | {"HF_DATASETS_CACHE": str(folder)}
        subprocess.run(
            [home / "bin" / tool, *map(str, arguments)], check=True, cwd=folder, env=environment
        )

    return run


@pytest.fixture(scope="module")
def url():
    with launched(SMALL, "--disable-log-stats") as (url, *_):
        yield url


def test_lm_eval_scores_a_local_task(run, url, tmp_path):
    rows = (json.dumps({"country": country, "cities": cities}) for country, cities in CAPITALS)
    (tmp_path / "capitals.jsonl").write_text("\n".join(rows))
    (tmp_path / "capitals.yaml").write_text(TASK % "multiple_choice" + CHOICE)
    model = [
        "--model",
        "local-completions",
        "--model_args",
        f"model={SMALL},base_url={url}/v1/completions",
    ]
    run(
        tmp_path,
        "lm_eval",
        *model,
        "--include_path",
        ".",
        "--tasks",
        "capitals",
        "--batch_size",
        4,
        "--output_path",
        "out",
    )
    [path] = tmp_path.glob("out/**/results*.json")
    assert json.loads(path.read_text())["results"]["capitals"]["acc,none"] == 1


def test_guidellm_measures_it(run, url, tmp_path):
    options = {
        "backend": f"kind=openai_http,target={url}",
        "profile": "kind=concurrent,streams=4",
        "constraint": "kind=max_requests,count=12",
        "data": "kind=synthetic_text,prompt_tokens=64,output_tokens=16",
        "output": "kind=json,path=report.json",
    }
    run(
        tmp_path,
        "guidellm",
        "run",
        "--disable-progress",
        *(f"--{k}={v}" for k, v in options.items()),
    )
    [benchmark] = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert not requests["errored"] and len(requests["successful"]) >= 11
    assert {each["output_tokens"] for each in requests["successful"]} == {16}


def test_schemathesis_finds_no_server_error(run, tiny_model, tmp_path):
    with launched(tiny_model, "--max-model-len", 128, "--disable-log-stats") as (url, *_):
        run(
            tmp_path,
            "schemathesis",
            "run",
            f"{url}/openapi.json",
            "--checks",
            "not_a_server_error",
            "--max-examples",
            40,
            "--seed",
            1,
            "--suppress-health-check",
            "all",
        )
