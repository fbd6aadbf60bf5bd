"""Hub ids and links, against a mock Hub on loopback, through the real client."""

import json
import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import gguf
import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import WeakFileLock, _http

from plancha import LLM, ModelError, SamplingParams, machine
from plancha.backends.sizing import OVERHEAD_BYTES
from plancha.weights import hub as hub_module
from plancha.weights.checkpoint import open_checkpoint, open_tokenizer
from plancha.weights.hub_address import HubAddress
from plancha.weights.lora import read_lora
from tests.support.adapters import write_adapter
from tests.support.gguf_files import finish, write_gguf
from tests.support.hub import FIRST, HANG, SECOND, TOKEN, Hub, etag
from tests.support.models import TEMPLATE
from tests.support.servers import PLANCHA

POOLING = "1_Pooling/config.json"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
SMALL_FILES = ["generation_config.json", "tokenizer_config.json", "chat_template.jinja", POOLING]
HI = [{"role": "user", "content": "hi"}]
SEEDED = SamplingParams(seed=1, max_tokens=3, logprobs=1)


def contents(folder, prefix=""):
    return {prefix + path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def repositories(tiny_model, tmp_path_factory):
    plain = contents(tiny_model)
    split, adapter = tmp_path_factory.mktemp("split"), tmp_path_factory.mktemp("adapter")
    write_gguf(tiny_model, split / "m-Q4_0.gguf", "Q4_0", split_max_tensors=12)
    lone = write_gguf(tiny_model, tmp_path_factory.mktemp("lone") / "m.gguf").read_bytes()
    write_adapter(tiny_model, adapter)
    full = plain | {
        POOLING: b'{"pooling_mode_mean_tokens": true}',
        TOOL_TEMPLATE: TEMPLATE.encode(),
    }
    unread = ["pytorch_model.bin", "consolidated.safetensors", "onnx/config.json", ".gitattributes"]
    config = json.loads(plain["tokenizer_config.json"]) | {"chat_template": TEMPLATE}
    older = plain | {"tokenizer_config.json": json.dumps(config).encode()}
    del older["chat_template.jinja"]
    return {
        "org/plain": plain | {".gitattributes": b"*"},
        "org/full": full | dict.fromkeys(unread, b"unread"),
        "org/older": older,
        "org/gated": plain,
        "org/nested": contents(tiny_model, "last/") | contents(adapter, "lora/"),
        "org/novel": plain | {"config.json": b'{"model_type": "novel"}'},
        "org/words": {n: c for n, c in plain.items() if "token" in n} | {"m.gguf": b"unread"},
        "org/adapter": contents(adapter),
        "org/m-GGUF": contents(split, "Q4_0/")
        | dict.fromkeys(["m-Q8_0.gguf", "m-IQ4_0.gguf", "mmproj-Q4_0.gguf"], b"unread"),
        "org/lone": {"m.gguf": lone},
        "org/gated-GGUF": {"m.gguf": lone, "config.json": b'{"model_type": "llama"}'},
    }


@pytest.fixture
def hub(repositories, tmp_path, monkeypatch):
    with Hub(dict(repositories)) as server:
        server.attach(monkeypatch, tmp_path / "cache")
        # The client's retries need not take their time.
        monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(time) | {"sleep": lambda _: 0}))
        server.go_offline = lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        yield server


def load(model, **options):
    return LLM(model, threads=1, kv_cache_memory_bytes=1 << 20, **options)


def cache_file_by_file(name, files):
    """As transformers and Plancha 0.1 do, which leaves no list of the files."""
    for file in files:
        with suppress(huggingface_hub.errors.EntryNotFoundError):
            huggingface_hub.hf_hub_download(name, file)


def test_the_needed_files_come_from_one_commit_and_then_none(hub, tiny_model):
    expected = load("org/full", revision="v2").chat(HI, SEEDED)
    needed = [*contents(tiny_model), POOLING, TOOL_TEMPLATE]
    assert hub.fetched == {(SECOND, name) for name in needed}
    assert {path for path in hub.requests if "/v2" in path} == {"/org/full/resolve/v2/config.json"}
    hub.requests.clear()
    llm = load("org/full", revision="v2")
    assert llm.chat(HI, SEEDED) == expected
    assert llm.embed("hi") != load(tiny_model).embed("hi")  # the mean, and not the last token
    assert not hub.requests


@pytest.mark.parametrize(
    ("file", "status"),
    [*zip([*SMALL_FILES, TOOL_TEMPLATE], [403, 429, 503, 403, 500], strict=True), ("config", 503)],
)
def test_a_file_that_cannot_be_fetched_is_not_taken_for_absent(hub, file, status):
    hub.faults[file] = status
    with pytest.raises(ModelError, match=file) as caught:
        load("org/full")
    assert f"status {status}" in str(caught.value)
    assert (FIRST, "model.safetensors") not in hub.fetched
    hub.go_offline()
    with pytest.raises(ModelError, match="HF_HUB_OFFLINE"):
        load("org/full")


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_hub_that_cannot_list_is_asked_file_by_file(hub, is_mirror):
    hub.is_mirror, hub.faults["/api/"] = is_mirror, 404
    load("org/older").chat(HI, SEEDED)
    load("org/full")
    assert {(FIRST, POOLING), (FIRST, TOOL_TEMPLATE)} <= hub.fetched


def test_a_load_that_failed_goes_on_at_the_same_commit(hub):
    hub.faults["chat_template"] = 503
    with pytest.raises(ModelError):
        load("org/plain")
    hub.faults.clear()
    hub.branches["main"] = SECOND
    load("org/plain").chat(HI, SEEDED)
    assert {commit for commit, _ in hub.fetched} == {FIRST}


@pytest.mark.parametrize(
    ("model", "is_mirror"),
    [
        ("org/older", True),
        ("org/gated", False),
        ("org/lone", False),
        ("org/lone", True),
        ("org/gated-GGUF", False),
        ("org/m-GGUF:q4_0", False),
    ],
)
def test_a_cached_model_starts_whatever_the_hub_does(hub, monkeypatch, model, is_mirror):
    hub.is_mirror = is_mirror
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    expected = load(model).chat(HI, SEEDED)
    monkeypatch.delenv("HF_TOKEN")
    for status in (503, 403):
        hub.faults[""] = status
        assert load(model).chat(HI, SEEDED) == expected
    hub.go_offline()
    assert load(model.partition(":")[0]).chat(HI, SEEDED) == expected


@pytest.mark.parametrize(
    ("model", "is_mirror", "trouble"),
    [
        *(("org/plain", False, trouble) for trouble in ("offline", 401, 503, HANG)),
        ("org/older", True, "offline"),
    ],
)
def test_a_cache_with_no_listing_opens_if_it_is_whole(
    hub, tiny_model, monkeypatch, model, is_mirror, trouble
):
    hub.is_mirror = is_mirror
    cache_file_by_file(model, contents(tiny_model))
    if trouble == "offline":
        hub.go_offline()
    else:
        hub.faults[""] = trouble
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1 if trouble == HANG else 10)
    llm = load(model)
    assert llm.chat(HI, SEEDED) == load(tiny_model).chat(HI, SEEDED)
    # Nothing has ever asked how it pools.
    with pytest.raises(ModelError, match=f"does not say whether {model} has {POOLING}"):
        llm.embed("hi")
    with pytest.raises(ModelError, match=POOLING):
        load(model, runner="pooling")


@pytest.mark.parametrize("missing", SMALL_FILES[:3])
def test_a_cache_with_no_listing_and_a_gap_is_completed_or_refused(hub, tiny_model, missing):
    cache_file_by_file("org/plain", contents(tiny_model).keys() - {missing})
    hub.faults[""] = 503
    with pytest.raises(ModelError, match=f"does not say whether org/plain has {missing}"):
        load("org/plain")
    hub.faults.clear()
    load("org/plain")
    hub.go_offline()
    assert load("org/plain").embed("hi") == load(tiny_model).embed("hi")


@pytest.mark.parametrize("keeps_listing", [True, False])
def test_a_whole_download_needs_no_hub(hub, tiny_model, keeps_listing):
    huggingface_hub.snapshot_download("org/plain")
    if not keeps_listing:  # as older clients leave it; the move is for this one's memory of it
        shutil.rmtree(hub.cache / "models--org--plain/trees")
        constants.HF_HUB_CACHE = str(hub.cache.rename(hub.cache.with_name("moved")))
    hub.go_offline()
    assert load("org/plain").embed("hi") == load(tiny_model).embed("hi")


def test_a_tag_picks_a_gguf_with_its_parts_and_its_tower(hub):
    load("org/m-GGUF:q4_0")
    assert sorted(name for _, name in hub.fetched) == [
        *(f"Q4_0/m-Q4_0-0000{part}-of-00002.gguf" for part in (1, 2)),
        "mmproj-Q4_0.gguf",
    ]


def test_only_a_tag_that_has_been_uploaded_since_moves_the_commit(hub):
    load("org/m-GGUF:Q4_0")
    hub.branches["main"] = SECOND
    hub.additions["m-F32.gguf"] = hub.repositories["org/lone"]["m.gguf"]
    with pytest.raises(ModelError, match="no GGUF file for F23"):
        open_checkpoint("org/m-GGUF:F23")
    assert FIRST in open_checkpoint("org/m-GGUF:Q4_0").name
    assert SECOND in open_checkpoint("org/m-GGUF:F32").name


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://huggingface.co/org/m", ()),
        ("http://www.huggingface.co/org/m/?library=transformers#usage", ()),
        ("huggingface.co/org/m/", ()),
        ("hf://org/m@v2", ("v2",)),
        ("hf.co/org/m:latest", ()),
        ("hf.co/org/m:Q4_K_M", (None, "", "Q4_K_M")),
        ("https://huggingface.co/org/m:Q4_K_M", (None, "", "Q4_K_M")),
        ("https://huggingface.co/org/m/tree/v2", ("v2",)),
        ("https://huggingface.co/org/m/tree/refs%2Fpr%2F3", ("refs/pr/3",)),
        ("https://huggingface.co/org/m/tree/main/v1.5", ("main", "v1.5")),
        ("https://huggingface.co/org/m/blob/main/config.json", ("main",)),
        ("https://huggingface.co/org/m/blob/v2/a%20b.gguf", ("v2", "", "a b.gguf")),
        ("https://hf.co/org/m/resolve/main/Q4/m.gguf?download=true", ("main", "Q4", "m.gguf")),
        ("https://huggingface.co/org/m?show_file_info=Q4%2Fm.gguf", (None, "Q4", "m.gguf")),
    ],
)
def test_links_as_people_paste_them(text, expected):
    assert HubAddress.parse(text) == HubAddress("org/m", *expected)


def test_links_name_models_tokenizers_drafts_and_adapters(hub, tiny_model):
    llm = load(
        "https://huggingface.co/org/nested/tree/v2/last",
        tokenizer="hf.co/org/words",
        speculative_config={
            "model": "https://huggingface.co/org/m-GGUF/blob/main/Q4_0/m-Q4_0-00002-of-00002.gguf",
            "num_speculative_tokens": 2,
        },
    )
    assert (
        llm.generate("hi", SEEDED)[0].outputs == load(tiny_model).generate("hi", SEEDED)[0].outputs
    )
    assert (FIRST, "m.gguf") not in hub.fetched
    nested = read_lora("hf.co/org/nested/tree/main/lora")
    assert nested.keys() == read_lora("org/adapter").keys()


def test_a_tokenizer_needs_no_config(hub):
    hub.repositories["org/plain"] = {"tokenizer.json": b"{}"}
    for _ in range(2):
        assert open_tokenizer("org/plain").require("tokenizer.json").read_bytes() == b"{}"
        assert open_tokenizer("org/plain").find("tokenizer_config.json") is None
        hub.go_offline()


@pytest.mark.parametrize(
    ("model", "revision", "complaint"),
    [
        ("org/gated", None, "is gated"),
        ("org/absent", None, "not a file, a folder or a model on the Hub"),
        ("org/plain", "v9", "has no revision 'v9'"),
        ("org/novel", None, "unsupported architecture 'novel'"),
        ("org/adapter", None, "is an adapter"),
        ("org/m-GGUF", None, "several GGUF files; name one of"),
        ("org/m-GGUF:Q2_K", None, "no GGUF file for Q2_K"),
        ("hf.co/org/plain/tree/main", "v2", "names another revision"),
        ("hf.co/org/plain/tree/main/%2E%2E/x", None, "leads out of its repository"),
        ("https://huggingface.co/datasets/org/plain", None, "a dataset, not to a model"),
        ("https://huggingface.co/org", None, "no link to a model"),
        ("http://localhost/org/plain", None, "no link to a model"),
    ],
)
def test_a_model_that_cannot_be_had_is_one_line_before_any_weights(hub, model, revision, complaint):
    with pytest.raises(ModelError, match=complaint) as caught:
        load(model, revision=revision)
    assert "\n" not in str(caught.value)
    assert {name for _, name in hub.fetched} <= {"config.json"}


def test_a_wait_for_a_lock_is_reported(hub, monkeypatch, caplog):
    monkeypatch.setattr(hub_module, "PATIENCE_SECONDS", 0.2)
    weights = hub.repositories["org/plain"]["model.safetensors"]
    path = hub.cache / ".locks/models--org--plain" / f"{etag(weights)}.lock"
    path.parent.mkdir(parents=True)
    with ThreadPoolExecutor() as pool, WeakFileLock(path):
        loading = pool.submit(load, "org/plain")
        while not (loading.done() or "model.safetensors, or for another" in caplog.text):
            time.sleep(0.02)
        assert not loading.done()
    loading.result()


def test_the_command_reads_the_usual_variables(hub, tmp_path):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    own = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "HF_TOKEN": TOKEN}
    command = [*PLANCHA, "chat", "hf.co/org/gated", "--max-tokens", "2"]
    subprocess.run(command, input=b"hi\n", env=inherited | own, check=True)
    assert list((tmp_path / "home").rglob("model.safetensors"))


def weights_fetched(hub):
    return [name for _, name in hub.fetched if name.endswith((".safetensors", ".gguf"))]


def test_a_gguf_of_an_unknown_architecture_is_refused_from_its_first_bytes(hub, tmp_path):
    finish(gguf.GGUFWriter(tmp_path / "m.gguf", "novel"), None)
    hub.repositories["org/new"] = {"m.gguf": (tmp_path / "m.gguf").read_bytes() + bytes(1 << 20)}
    with pytest.raises(ModelError, match="unsupported architecture 'novel'"):
        load("org/new")
    assert not list(hub.cache.rglob("*.gguf"))


def test_a_quant_that_is_too_large_names_the_largest_that_fits(hub, monkeypatch):
    sizes = {"m-Q8_0.gguf": 900, "m-Q4_K_M.gguf": 500, "m-UD-Q3_K_XL.gguf": 400, "m-Q2_K.gguf": 300}
    sizes |= {"mmproj-F16.gguf": 420, "mtp-m-Q8_0.gguf": 430}
    hub.repositories["org/big"] = {name: bytes(size << 10) for name, size in sizes.items()}
    monkeypatch.setattr(machine, "available_memory", lambda: OVERHEAD_BYTES + (450 << 10))
    with pytest.raises(ModelError, match=r"not downloaded; org/big:UD-Q3_K_XL \(400.*would fit$"):
        load("org/big:Q8_0")
    assert not list(hub.cache.rglob("*.gguf"))


@pytest.mark.parametrize(("share", "advice"), [(0.3, "-q q8 would"), (0.01, "nothing in its")])
def test_safetensors_that_are_too_large_are_not_downloaded(hub, monkeypatch, share, advice):
    room = int(share * len(hub.repositories["org/plain"]["model.safetensors"]))
    monkeypatch.setattr(machine, "available_memory", lambda: OVERHEAD_BYTES + room)
    with pytest.raises(ModelError, match=f"not downloaded; {advice}"):
        load("org/plain")
    assert not weights_fetched(hub)
