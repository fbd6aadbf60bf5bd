"""`plancha pull`, `list`, `show`, `rm` and `ps`, and `chat` with a server."""

import os
import subprocess

import pytest
from click.testing import CliRunner

from plancha import LLM, PlanchaError
from plancha.cli import plancha
from tests.support.agents import agent
from tests.support.gguf_files import write_gguf
from tests.support.hub import Hub
from tests.support.servers import PLANCHA, offering
from tests.support.stores import add_to_ollama, files_of


def run(*arguments, typed=""):
    result = CliRunner().invoke(plancha, list(map(str, arguments)), typed, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def listed(*arguments):
    return [row.split()[0] for row in run("list", *arguments).splitlines()[1:] if row.strip()]


@pytest.fixture
def hub(tiny_model, tiny_embedder, tmp_path, monkeypatch):
    quants = {
        f"m-{kind}.gguf": write_gguf(tiny_model, tmp_path / f"{kind}.gguf", kind).read_bytes()
        for kind in ("Q4_0", "Q8_0")
    }
    novel = files_of(tiny_model) | {"config.json": b'{"model_type": "novel"}'}
    repositories = {
        "org/chat": files_of(tiny_model),
        "org/embed": files_of(tiny_embedder),
        "org/m-GGUF": quants,
        "org/novel": novel,
    }
    with Hub(repositories) as server:
        server.attach(monkeypatch, tmp_path / "cache")
        yield server


def test_models_are_pulled_listed_shown_and_removed(hub, tmp_path):
    assert listed() == []
    assert "would fit" in run("show", "org/chat") and "Q8_0" in run("show", "org/m-GGUF")
    assert not any(name.endswith((".safetensors", ".gguf")) for _, name in hub.fetched)
    run("pull", "org/chat", "org/embed", "org/m-GGUF:Q4_0", "org/m-GGUF:Q8_0")
    with pytest.raises(PlanchaError, match="unsupported architecture"):
        run("pull", "org/novel")
    hub.requests.clear()
    assert listed() == ["org/chat", "org/embed", "org/m-GGUF:Q4_0", "org/m-GGUF:Q8_0"]
    facts = dict(row.split(maxsplit=1) for row in run("show", "org/embed").splitlines())
    assert (facts["Tasks"], facts["Context"], facts["Fits"][:3]) == ("embed", "398 tokens", "yes")
    assert LLM("org/embed").embed("a") and not hub.requests

    run("rm", "org/m-gguf:q4_0", "org/chat", "org/novel")
    assert listed() == ["org/embed", "org/m-GGUF:Q8_0"]
    assert len([*(tmp_path / "cache/models--org--m-GGUF/blobs").iterdir()]) == 1
    assert LLM("org/m-GGUF:Q8_0").generate("a")
    with pytest.raises(PlanchaError, match="no model 'org/chat'"):
        run("rm", "org/chat")


def test_a_model_that_lacks_a_file_which_changes_its_answers_is_not_offered(hub, tmp_path):
    run("pull", "org/chat")
    next(tmp_path.glob("cache/*/snapshots/*/chat_template.jinja")).unlink()
    assert listed() == []


def test_llm_keeps_models_in_its_download_dir(hub, tmp_path):
    assert LLM("org/chat", download_dir=tmp_path / "own").generate("a")
    assert not (tmp_path / "cache").exists() and [*tmp_path.glob("own/models--org--chat")]


def test_files_in_a_folder_and_in_ollamas_store_are_used_in_place(hub, tmp_path, monkeypatch):
    (folder := tmp_path / "mine/maker/model").mkdir(parents=True)
    os.link(tmp_path / "Q8_0.gguf", folder / "Tiny.Q8_0.GGUF")
    (folder / "junk.gguf").write_bytes(b"junk")
    add_to_ollama(tmp_path / "store", "example.test/library/tiny/1b", tmp_path / "Q8_0.gguf")
    (tmp_path / "store/manifests/example.test/library/tiny/broken").write_text("{")
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    monkeypatch.setenv("PLANCHA_MODELS_DIR", str(tmp_path / "mine"))
    assert listed() == ["maker/model/Tiny.Q8_0", "tiny:1b"]
    answers = {
        run("chat", name, "hi", "--temperature", 0, "--max-tokens", 5)
        for name in [*listed(), tmp_path / "Q8_0.gguf"]
    }
    assert len(answers) == 1
    for name in listed():
        with pytest.raises(PlanchaError, match="left alone"):
            run("rm", name)
    assert not hub.requests


def test_ps_lists_what_a_server_holds(tiny_model, tiny_embedder):
    with offering(tiny_embedder, tiny_model, "--api-key", "k") as (url, _):
        rows = run("ps", "--url", url, "--api-key", "k").splitlines()[1:3]
        assert [row.split()[0] for row in rows] == [str(tiny_embedder), str(tiny_model)]
        assert run("chat", "--url", url, "--api-key", "k", "", "hi", "--max-tokens", 1)
    with pytest.raises(PlanchaError, match="cannot use"):
        run("ps", "--url", url)


def test_chat_talks_to_a_server_and_knows_its_commands():
    with agent("<think>hm</think>One.\x1b", "Two.") as (url, prompts):
        said = run("chat", "--url", url, typed="a\n/help\n/nothing\nb\n/bye\nunread\n")
        assert said.startswith("One.\n/clear") and said.endswith("Two.\n")
        assert prompts().endswith(
            "a</s><turn>assistant\nOne.\x1b</s><turn>user\nb</s><turn>assistant\n"
        )
        with pytest.raises(PlanchaError, match="cannot be set on a running server"):
            run("chat", "--url", url, "-q", "q8")


def test_a_fresh_process_finds_the_hub_s_cache(hub, tmp_path):
    """The Hub's client imports its own modules lazily, which this process would hide."""
    run("pull", "org/chat")
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
    for command in ["list"], ["rm", "org/chat"]:
        assert "org/chat" in subprocess.check_output(
            [*PLANCHA, *command], env=environment, text=True
        )
