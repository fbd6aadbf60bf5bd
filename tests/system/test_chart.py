"""The Helm chart, against a real API server and a real Plancha."""

import json
import os
import re
import ssl
import subprocess

import grpc
import httpx
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.chart import CHART, VARIANTS, helm, render
from tests.support.chat_server import chatting
from tests.support.programs import needs
from tests.support.servers import PLANCHA, answers_ok, free_port, running, wait_until

pytestmark = needs("helm", "etcd", "kube-apiserver")

TOKEN = "of-the-tests"
# The operators' own definitions are not at hand, so the fields of these three are not checked.
CUSTOM_KINDS = [
    ("monitoring.coreos.com", "v1", "ServiceMonitor"),
    ("monitoring.coreos.com", "v1", "PrometheusRule"),
    ("keda.sh", "v1alpha1", "ScaledObject"),
]
AWKWARD = {
    "secrets": {"hfToken": "hf: #x", "apiKey": "123", "peerKey": "sixteen letters!"},
    "disaggregation": {"enabled": True},
    "monitoring": {"alerts": True, "labels": {"release": "main"}},
    "podLabels": {"team": "true"},
    "networkPolicy": {"proxy": []},
    "args": ["--kv-cache-memory-bytes", 100_000_000],
}


def definition(group, version, kind):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "metadata": {"name": f"{kind.lower()}s.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"plural": f"{kind.lower()}s", "kind": kind},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    home, port = tmp_path_factory.mktemp("kubernetes"), free_port()
    store, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    subprocess.run(["openssl", "genrsa", "-out", home / "key", "2048"], check=True)
    (home / "tokens").write_text(f"{TOKEN},admin,1,system:masters\n")
    etcd = f"""etcd --data-dir={home}/etcd --unsafe-no-fsync --listen-client-urls={store}
        --advertise-client-urls={store} --listen-peer-urls={peers}"""
    server = f"""kube-apiserver --etcd-servers={store} --cert-dir={home} --secure-port={port}
        --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
        --token-auth-file={home}/tokens --service-cluster-ip-range=10.0.0.0/24
        --service-account-key-file={home}/key --service-account-signing-key-file={home}/key
        --service-account-issuer=tests --disable-admission-plugins=ServiceAccount"""
    url, headers = f"https://127.0.0.1:{port}", {"authorization": f"Bearer {TOKEN}"}
    with running(*etcd.split()), running(*server.split()):
        wait_until((home / "apiserver.key").exists)
        trust = ssl.create_default_context(cafile=home / "apiserver.crt")
        trust.verify_flags &= ~ssl.VERIFY_X509_STRICT
        wait_until(lambda: answers_ok(f"{url}/readyz", headers=headers, verify=trust))
        with httpx.Client(base_url=url, headers=headers, verify=trust, timeout=30) as client:
            for kind in CUSTOM_KINDS:
                path = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
                client.post(path, json=definition(*kind)).raise_for_status()
            wait_until(lambda: client.get("/apis/keda.sh/v1alpha1").is_success)
            client.environment = os.environ | {
                "KUBECONFIG": str(home / "none"),
                "HELM_KUBEAPISERVER": url,
                "HELM_KUBETOKEN": TOKEN,
                "HELM_KUBECAFILE": str(home / "apiserver.crt"),
            }
            yield client


@pytest.mark.parametrize("name", [*VARIANTS, "awkward"])
def test_every_variant_is_admitted_at_the_restricted_level(api, name):
    labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
    api.post("/api/v1/namespaces", json={"metadata": {"name": name, "labels": labels}})
    release = "1.0-" + "long" * 12 if name == "awkward" else "chat"
    values = VARIANTS.get(name, AWKWARD)
    result = helm("install", release, CHART, "-n", name, values=values, env=api.environment)
    assert (result.returncode, result.stderr) == (0, "")

    # The level is enforced only on pods, and no controller runs here to make them.
    deployments = api.get(f"/apis/apps/v1/namespaces/{name}/deployments").json()["items"]
    assert len(deployments) == 1 + len({"disaggregation", "driftWatch"} & values.keys())
    for deployment in deployments:
        pod, pods = deployment["spec"]["template"], f"/api/v1/namespaces/{name}/pods?dryRun=All"
        pod["metadata"]["name"] = "one"
        assert (response := api.post(pods, json=pod)).is_success, response.text
        del pod["spec"]["securityContext"]
        assert "violates PodSecurity" in api.post(pods, json=pod).text


def probe_passes(probe, ports):
    if "httpGet" in probe:
        return answers_ok(f"http://127.0.0.1:{ports['8000']}{probe['httpGet']['path']}")
    with grpc.insecure_channel(f"127.0.0.1:{ports[str(probe['grpc']['port'])]}") as channel:
        request = health_pb2.HealthCheckRequest(service=probe["grpc"]["service"])
        reply = health_pb2_grpc.HealthStub(channel).Check(request, wait_for_ready=True, timeout=30)
        return reply.status == reply.SERVING


def test_the_rendered_watch_compares_a_server_with_its_baseline():
    rendered = render(VARIANTS["watched"], "Deployment")
    [container] = rendered[-1]["spec"]["template"]["spec"]["containers"]
    with chatting(lambda _: "2") as (url, _):
        here = {"http://plancha-chat:8000": url, "0.0.0.0": "127.0.0.1", "9400": str(free_port())}
        here["/baseline/run.jsonl"] = str(CHART.parents[2] / "tests/fixtures/run-v1.jsonl")
        flags = [re.sub("|".join(here), lambda at: here[at[0]], each) for each in container["args"]]
        with running(*PLANCHA, *container["command"][1:], *flags):
            wait_until(lambda: answers_ok(f"http://127.0.0.1:{here['9400']}"))
            metrics = f"http://127.0.0.1:{here['9400']}/metrics"
            wait_until(lambda: 'compared{workload="all"} 2' in httpx.get(metrics).text)


@pytest.mark.parametrize("name", [*sorted(VARIANTS.keys() - {"watched", "search"}), "awkward"])
def test_the_rendered_arguments_start_a_server_that_passes_its_probes(tiny_model, name):
    for deployment in render(
        VARIANTS.get(name, AWKWARD) | {"model": str(tiny_model)}, "Deployment"
    ):
        [container] = deployment["spec"]["template"]["spec"]["containers"]
        ports = {port: str(free_port()) for port in ("8000", "50051", "5600", "5557")}
        here = ports | {"tcp://*": "@tcp://127.0.0.1"}
        here |= dict.fromkeys(("0.0.0.0", "$(POD_IP)", "plancha-chat-peers"), "127.0.0.1")
        here["cuda"] = "cpu"  # the tests have no card
        pattern = rf"({'|'.join(map(re.escape, here))})(?!\d)"
        model, *flags = container["args"]
        flags = [re.sub(pattern, lambda match, to=here: to[match[0]], each) for each in flags]
        keys = {"PLANCHA_KV_PEER_KEY": "sixteen letters!", "VLLM_API_KEY": "k"}
        with running(*PLANCHA, "serve", model, *flags, env=os.environ | keys):
            for kind in ("startupProbe", "readinessProbe", "livenessProbe"):
                wait_until(lambda probe=container[kind], at=ports: probe_passes(probe, at))
            url = f"http://127.0.0.1:{ports['8000']}/v1/completions"
            assert httpx.post(url, json={"prompt": "a"}, headers={"x-api-key": "k"}).is_success


def test_a_pod_serves_each_of_models_with_its_own_flags(tiny_model, tmp_path):
    own = {"model": str(tiny_model), "served-model-name": "007", "max-model-len": 64}
    [files], [deployment] = (
        render({"models": [str(tiny_model), own]}, kind) for kind in ("ConfigMap", "Deployment")
    )
    pod = deployment["spec"]["template"]["spec"]
    [container] = pod["containers"]
    volume, mount = pod["volumes"][-1], container["volumeMounts"][-1]
    assert (volume["name"], volume["configMap"]["name"]) == (
        mount["name"],
        files["metadata"]["name"],
    )
    for name, text in files["data"].items():
        (tmp_path / name).write_text(text)
    here = {mount["mountPath"]: str(tmp_path), "0.0.0.0": "127.0.0.1", "=8000": f"={free_port()}"}
    flags = [re.sub("|".join(here), lambda at: here[at[0]], each) for each in container["args"]]
    with running(*PLANCHA, "serve", *flags):
        url = f"http://127.0.0.1:{here['=8000'][1:]}/v1/models"
        wait_until(lambda: answers_ok(url))
        first, second = httpx.get(url).json()["data"]
    assert (first["id"], second["id"], second["max_model_len"]) == (str(tiny_model), "007", 64)
    assert first["max_model_len"] > 64


def test_no_rule_of_the_network_policy_admits_everyone():
    [policy] = render(AWKWARD, "NetworkPolicy")
    rules = policy["spec"]["ingress"]
    assert [rule["ports"] for rule in rules if rule["from"]] == [
        [{"port": "http"}],
        [{"port": "kv-peers"}],
    ]
    assert len(rules) == 2


@pytest.mark.parametrize(
    ("values", "surge", "unavailable"),
    [
        ({}, 1, 0),
        (VARIANTS["autoscaled"], 1, 0),
        (VARIANTS["gpu"], 0, 1),
        ({"resources": {"limits": {"nvidia.com/gpu": 1}}}, 0, 1),
        ({"cache": {"persistent": True, "accessMode": "ReadWriteOnce"}}, 0, 1),
        (VARIANTS["gpu"] | {"rollingUpdate": {"maxSurge": "25%", "maxUnavailable": 0}}, "25%", 0),
    ],
)
def test_an_update_waits_for_nothing_that_the_old_pod_holds(values, surge, unavailable):
    [deployment] = render(values, "Deployment")
    update = deployment["spec"]["strategy"]["rollingUpdate"]
    assert update == {"maxSurge": surge, "maxUnavailable": unavailable}


@pytest.mark.parametrize("named", [{}, {"runtimeClassName": "nvidia"}])
def test_a_pod_with_a_gpu_must_use_it_and_has_only_the_runtime_class_that_is_named(named):
    [deployment] = render({"gpu": {"enabled": True} | named}, "Deployment")
    pod = deployment["spec"]["template"]["spec"]
    [container] = pod["containers"]
    assert pod.get("runtimeClassName") == named.get("runtimeClassName")
    assert container["resources"]["limits"] == {"cpu": 4, "memory": "8Gi", "nvidia.com/gpu": 1}
    assert "--device=cuda" in container["args"]


def test_a_key_that_is_not_given_is_not_set_empty():
    [secret] = render({"secrets": {"hfToken": "t", "apiKey": ""}}, "Secret")
    assert list(secret["data"]) == ["HF_TOKEN"]


def test_each_pool_scales_by_itself():
    [scaler] = render(VARIANTS["disaggregated"], "HorizontalPodAutoscaler")
    pools = render(VARIANTS["disaggregated"], "Deployment")
    counts = {each["metadata"]["name"]: each["spec"].get("replicas") for each in pools}
    assert counts == {scaler["spec"]["scaleTargetRef"]["name"]: None, "plancha-chat-prefill": 2}


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"replica": 2}, "replica"),
        ({"rollingUpdate": {"maxSurge": 0}}, "maxUnavailable"),
        ({"autoscaling": {"kind": "vpa"}}, "kind"),
        ({"peers": {"enabled": True}}, "need secrets.peerKey"),
        ({"models": ["a"], "grpc": {"enabled": True}}, "for one model"),
        ({"models": [{"quantization": "q8"}]}, "model"),
        ({"secrets": {"peerKey": "short"}}, "peerKey"),
        ({"secrets": {"existingSecret": "mine", "apiKey": "k"}}, "not both"),
        ({"disaggregation": {"prefill": {"model": "other"}}}, "model"),
    ],
)
def test_bad_values_are_named(values, complaint):
    result = helm("template", CHART, values=values)
    assert result.returncode and complaint in result.stderr, json.dumps(values)
