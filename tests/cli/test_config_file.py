"""`--config` keeps values as they were typed, and no source can give an empty key."""

import click
import pytest

from plancha import PlanchaError
from tests.cli.test_other_servers import parsed

WORDS = "01234567 3.10 no on True 1e3 0x10 1_000 2026-01-02 12:30 .inf 0o7 +1 = 1.0e+3".split()  # noqa: SIM905


@pytest.fixture
def configured(tmp_path):
    def parse(text, flags="m"):
        (path := tmp_path / "config.yaml").write_text(text)
        return parsed(f"{flags} --config {path}")

    return parse


@pytest.mark.parametrize("word", WORDS)
def test_a_value_stays_as_it_was_typed(configured, word):
    given = configured(
        f"model: {word}\napi-key: {word}\nrevision: {word}\nserved-model-name: [a, {word}]", ""
    )
    assert given["models"][0] == given["revision"] == word
    assert (given["api_key"], given["served_model_name"]) == ((word,), ("a", word))


def test_numbers_are_decimal_and_switches_take_yamls_words(configured, monkeypatch):
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    given = configured(
        "port: 0100\nmax-num-seqs: 1_000\nenforce-eager: yes\nenable-prefix-caching: Off\n"
        "enable-dev-routes: false\nenable-sleep-mode: false\nlora-modules: []\nseed: ~\n"
    )
    expected = {
        "port": 100,
        "max_num_seqs": 1000,
        "enforce_eager": True,
        "enable_prefix_caching": False,
        "enable_dev_routes": False,
        "lora_modules": (),
        "seed": None,
    }
    assert given.items() >= expected.items()


def test_a_mapping_has_the_types_of_json(configured):
    given = configured(
        "hf-overrides: &base {a: 1e-5, b: 32_768, c: '7', d: no, e: [.5, null], f: 007}\n"
        "default-chat-template-kwargs: {<<: *base, a: 2026-01-02, b: 12:30}\n"
        "kv-events-config.enable_kv_cache_events: False\nkv-events-config.topic: '1'\n"
        "lora-modules:\n- {name: a, path: b}\n- c=d\n"
    )
    base = {"a": 1e-5, "b": 32768, "c": "7", "d": False, "e": [0.5, None], "f": "007"}
    assert repr(given["hf_overrides"]) == repr(base)
    assert given["default_chat_template_kwargs"] == base | {"a": "2026-01-02", "b": "12:30"}
    assert given["kv_events_config"] == {"enable_kv_cache_events": False, "topic": "1"}
    assert given["lora_modules"] == (("a", "b"), ("c", "d"))


@pytest.mark.parametrize(
    "text", ["api-key: a\napi-key: b", "api-key: a\nAPI_KEY: b", "hf-overrides: {a: 1, a: 2}"]
)
def test_a_repeated_key_is_an_error(configured, text):
    with pytest.raises(PlanchaError, match="is given twice"):
        configured(text)


@pytest.mark.parametrize("value", ["", "''", "' '", "~", "null", "[]", "{}", "[a, '']", "[a, ~]"])
def test_an_empty_key_in_a_file_is_an_error(configured, value):
    with pytest.raises(click.BadParameter, match="must not be empty"):
        configured(f"api_key: {value}\nport: 1")


@pytest.mark.parametrize("value", ["", " --port 1", "=", " ''", " k ' '", " []", " [null]"])
def test_an_empty_key_on_the_command_line_is_an_error(value):
    with pytest.raises(click.BadParameter, match="must not be empty"):
        parsed(f"m --api-key{value}")


@pytest.mark.parametrize("variable", ["VLLM_API_KEY", "API_KEY"])
@pytest.mark.parametrize("value", ["", " \n"])
def test_an_empty_key_in_the_environment_is_an_error(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(click.BadParameter, match="must not be empty"):
        parsed("--model-id m")
    assert parsed("--model-id m --api-key '[1.10]'")["api_key"] == ("1.10",)
