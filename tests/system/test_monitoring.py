"""The chart's alerts, dashboard and autoscaling queries, in a real Prometheus."""

import json
import math
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import yaml

from tests.support.chart import CHART, VARIANTS, render
from tests.support.programs import needs
from tests.support.scripted import scripted_generator
from tests.support.servers import answers_ok, free_port, running, serving, wait_until

pytestmark = needs("helm", "prometheus", "promtool")

POD = {"namespace": "ai", "pod": "plancha-chat-5d9f7c6b8-x2k4q"}


@pytest.fixture(scope="module")
def alerts():
    [rule] = render(VARIANTS["autoscaled"], "PrometheusRule")
    return rule["spec"]


@pytest.mark.parametrize(
    ("usage", "batch", "pod", "firing"),
    [
        ("0.89x20", "63x20", POD, []),
        ("0.91x20", "0x20", POD, ["PlanchaKvCacheHigh"]),
        ("0.96x20", "0x20", POD, ["PlanchaKvCacheHigh", "PlanchaKvCacheFull"]),
        ("0x18 1 1", "0x16 64x3", POD, []),
        ("0x20", "64x16 63 64x2", POD, ["PlanchaBatchFull"]),
        ("1x20", "64x20", POD | {"pod": "plancha-chat-two-5d9f7c6b8-x2k4q"}, []),
    ],
)
def test_promtool_fires_the_alerts(alerts, tmp_path, usage, batch, pod, firing):
    labels = ",".join(f'{key}="{value}"' for key, value in pod.items())
    series = {
        "vllm:kv_cache_usage_perc": usage,
        "vllm:num_requests_running": batch,
        "plancha:max_num_seqs": "64x20",
    }
    case = {
        "interval": "30s",
        "input_series": [{"series": f"{k}{{{labels}}}", "values": v} for k, v in series.items()],
        "alert_rule_test": [
            {
                "eval_time": "10m",
                "alertname": rule["alert"],
                "exp_alerts": [
                    {"exp_labels": pod | rule["labels"], "exp_annotations": rule["annotations"]}
                ]
                * (rule["alert"] in firing),
            }
            for rule in alerts["groups"][0]["rules"]
        ],
    }
    (tmp_path / "rules.yaml").write_text(json.dumps(alerts))
    (tmp_path / "test.yaml").write_text(json.dumps({"rule_files": ["rules.yaml"], "tests": [case]}))
    subprocess.run(["promtool", "test", "rules", "test.yaml"], cwd=tmp_path, check=True)


def shipped_queries(alerts):
    yield from (rule["expr"] for rule in alerts["groups"][0]["rules"])
    [dashboard] = render(VARIANTS["autoscaled"], "ConfigMap")
    for panel in json.loads(dashboard["data"]["plancha.json"])["panels"]:
        for target in panel["targets"]:
            yield target["expr"].replace("$model", ".*").replace("$__rate_interval", "1m")
    [scaled] = render(VARIANTS["keda"], "ScaledObject")
    yield scaled["spec"]["triggers"][0]["metadata"]["query"]

    [rule] = yaml.safe_load((CHART / "files/prometheus-adapter.yaml").read_text())["rules"][
        "custom"
    ]
    [scaler] = render(VARIANTS["autoscaled"], "HorizontalPodAutoscaler")
    assert scaler["spec"]["metrics"][0]["pods"]["metric"]["name"] == rule["name"]["as"]
    yield rule["seriesQuery"]
    yield (
        rule["metricsQuery"]
        .replace("<<.Series>>", rule["name"]["matches"].strip("^$"))
        .replace("<<.LabelMatchers>>", f'namespace="ai",pod=~"{POD["pod"]}"')
        .replace("<<.GroupBy>>", "pod")
    )


def test_every_query_has_data_under_load(alerts, tmp_path):
    # Two prompts at a time, which between them fill the cache to over 95%.
    generator, done = scripted_generator([50], 0.005, max_num_seqs=2), threading.Event()
    generator.engine.cache.pool.pages = 8
    address = f"127.0.0.1:{free_port()}"

    def keep_asking(url, token):
        while not done.is_set():
            body = {"prompt": [token] * 100, "max_tokens": 20}
            httpx.post(f"{url}/v1/completions", json=body).raise_for_status()

    def has_data(query):
        reply = httpx.get(f"http://{address}/api/v1/query", params={"query": query})
        values = [float(each["value"][1]) for each in reply.json()["data"]["result"]]
        return values and all(map(math.isfinite, values))

    with serving(generator) as url, ThreadPoolExecutor(5) as clients:
        targets = [{"targets": [url.removeprefix("http://")], "labels": POD}]
        job = {"job_name": "plancha", "scrape_interval": "1s", "static_configs": targets}
        (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
        flags = f"--web.listen-address={address}", "--config.file=prometheus.yml"
        with running("prometheus", *flags, "--storage.tsdb.path=data", cwd=tmp_path):
            load = [clients.submit(keep_asking, url, token) for token in range(5, 10)]
            try:
                wait_until(lambda: answers_ok(f"http://{address}/-/ready"))
                for query in shipped_queries(alerts):
                    print(query)
                    wait_until(lambda query=query: has_data(query))
            finally:
                done.set()
        assert [each.result() for each in load] == [None] * 5


def test_promtool_finds_no_fault_in_the_metrics_but_the_colons_of_vllm_s_names():
    with serving(scripted_generator([50])) as url:
        httpx.post(f"{url}/v1/completions", json={"prompt": "a"}).raise_for_status()
        text = httpx.get(f"{url}/metrics").text
    command = ["promtool", "check", "metrics"]
    said = subprocess.run(command, input=text, text=True, capture_output=True).stderr.splitlines()
    others = [line for line in said if "should not contain ':'" not in line]
    assert said and [line for line in others if not line.startswith("vllm:")] == []
