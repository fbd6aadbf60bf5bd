"""Inspect AI evaluates two real models through Plancha, and `plancha claims` reads its logs."""

import json

import inspect_ai
from inspect_ai.dataset import Sample
from inspect_ai.model import get_model
from inspect_ai.scorer import match

from plancha.evals.generated import built_in
from tests.support.chat_server import run
from tests.support.models import MEDIUM, SMALL
from tests.support.servers import launched


def test_real_logs_are_scored_again_as_inspect_scored_them(tmp_path):
    samples = [
        Sample(each.prompt, target=each.answer, metadata={"workload": each.workload})
        for each in built_in("quick")[:30] + built_in("quick")[300:320]
    ]
    reported = {}
    for name in (SMALL, MEDIUM):
        with launched(name, "--served-model-name", short := name.split("-")[1]) as (url, *_):
            model = get_model(f"openai-api/plancha/{short}", base_url=f"{url}/v1", api_key="unused")
            task = inspect_ai.Task(samples, scorer=match(numeric=True), name="numbers")
            options = {"log_dir": str(tmp_path / "logs"), "temperature": 0, "max_tokens": 32}
            [log] = inspect_ai.eval(task, model=model, display="none", **options)
        assert log.status == "success", log.error
        reported[log.eval.model] = log.results.scores[0].metrics["accuracy"].value

    _, output = run("claims", *(tmp_path / "logs").glob("*.eval"), "--json", tmp_path / "report")
    print(output)
    [report] = json.loads((tmp_path / "report").read_text())
    assert {name: each["score"] for name, each in report["models"].items()} == reported
    assert max(reported.values()) > 0
