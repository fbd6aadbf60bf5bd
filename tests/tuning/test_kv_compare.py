import json

import numpy as np
import pytest
from click.testing import CliRunner

from plancha import PlanchaError
from plancha.cli import plancha
from plancha.tuning.kv_compare import METHODS, recommend
from plancha.tuning.kv_trials import RecallTest, differences, run_recall
from tests.support.loading import load_generator
from tests.support.models import log_softmax, mean_kl
from tests.support.texts import PROSE


def compare(model, folder, *arguments, text=PROSE):
    (folder / "text").write_text(text)
    arguments = "kv", "compare", model, "--text", folder / "text", *arguments
    return CliRunner().invoke(plancha, list(map(str, arguments)), catch_exceptions=False)


def test_every_method_is_measured_and_one_is_named(deep_model, tmp_path):
    sizes = (
        "--context 400 --context 500 --output 64 --window 16 --rate 1000 --memory 1M --streams 3"
    )
    files = "--json", tmp_path / "out.json", "--plot", tmp_path / "out.svg"
    output = compare(deep_model, tmp_path, *sizes.split(), *files).output
    results = {each["method"]: each for each in json.loads((tmp_path / "out.json").read_text())}
    assert list(results) == METHODS
    baseline = results.pop("float16")
    assert (baseline["kl"], baseline["agreement"], baseline["read_share"]) == (0, 1, 1)
    assert all(each["kl"] > 0 and each["bytes"] < baseline["bytes"] for each in results.values())
    assert results["int8"]["kl"] < results["k8v4"]["kl"] < results["int4"]["kl"]
    assert results["h2o"]["loads"][0]["most_running"] > baseline["loads"][0]["most_running"]
    assert (
        f"For 3 requests of 564 tokens: {recommend([baseline, *results.values()], 3)['flags']} "
        in output
    )
    assert "int4-kmeans" in (tmp_path / "out.svg").read_text()


def test_the_advice_is_the_most_faithful_that_fits():
    results = [
        {"method": name, "context": 9, "fit": fit, "recall": recall, "kl": kl}
        for name, fit, recall, kl in [
            ("a", 2, 0.9, 0),
            ("b", 4, 0.9, 0.1),
            ("c", 8, 0.2, 0.01),
            ("d", 4, 1, 0.2),
        ]
    ]
    assert [recommend(results, streams)["method"] for streams in (2, 3, 5)] == ["a", "b", "c"]
    assert recommend(results, 9) is None


def test_the_differences_of_known_logits():
    expected, actual = np.random.default_rng(0).standard_normal((2, 4, 9))
    actual[:3] = expected[:3]
    kl, agreement = differences(log_softmax(expected), log_softmax(actual))
    assert (kl, agreement) == (pytest.approx(mean_kl(expected, actual)), 0.75)


def test_a_real_model_recalls_facts_unless_they_were_evicted(small_model):
    def recall(**options):
        generator = load_generator(small_model, **options)
        encode = lambda text: generator.encode(text, add_special_tokens=False)  # noqa: E731
        return run_recall(generator.engine, RecallTest.of(encode(PROSE), encode, 256, 8)).recall

    assert recall() >= 0.5
    assert recall(kv_policy="h2o", kv_budget=16) == 0


@pytest.mark.parametrize(
    ("arguments", "text", "complaint"),
    [
        ("--context 400", "short", "has 6 tokens, and this needs 912"),
        ("--context 50", PROSE, "to hold the facts"),
        ("--context 900", PROSE, "the limit is 1024"),
        ("--kv-budget 150%", PROSE, "tokens or a share"),
    ],
    ids=range(4),
)
def test_what_cannot_be_measured_is_named(deep_model, tmp_path, arguments, text, complaint):
    with pytest.raises(PlanchaError, match=complaint):
        compare(deep_model, tmp_path, *arguments.split(), text=text)
