import re
import socket
import subprocess

import httpx
import openai
import pytest

from plancha.flags import size
from tests.support.models import SMALL
from tests.support.servers import PLANCHA, launched


def plancha(*arguments, typed=""):
    return subprocess.run(
        [*PLANCHA, *map(str, arguments)], input=typed, capture_output=True, text=True
    )


def test_the_openai_client_chats_with_a_model_from_the_hub():
    with launched(SMALL, "--max_model_len", "1K", "--threads", "2") as (url, _, log):
        reply = openai.OpenAI(base_url=f"{url}/v1", api_key="unused").chat.completions.create(
            model=SMALL,
            messages=[{"role": "user", "content": "What is the capital of France?"}],
            temperature=0,
        )
    assert "Paris" in reply.choices[0].message.content
    assert reply.choices[0].finish_reason == "stop"
    assert re.search(r"Kernels: \w+, threads: 2\nMemory: 256\.\d MiB .* context: 1024 tokens", log)


def test_a_name_and_a_template_can_be_given(tiny_model, tmp_path):
    (template := tmp_path / "plain.jinja").write_text("{{ messages[0].content }}", "utf-8-sig")
    with launched(tiny_model, "--served-model-name", "mine", "--chat-template", template) as (
        url,
        *_,
    ):
        body = {"model": "mine", "messages": [{"role": "user", "content": "abc"}]}
        assert httpx.post(f"{url}/tokenize", json=body).json()["count"] == 3


def test_the_terminal_chat_remembers_until_cleared(small_model):
    typed = "My name is Ottoline.\nWhat is my name?\n/clear\nWhat is my name?\n/exit\nunread\n"
    result = plancha("chat", small_model, "--temperature", 0, "--max-tokens", 12, typed=typed)
    _, remembered, forgotten = result.stdout.splitlines()
    assert "Ottoline" in remembered and "Ottoline" not in forgotten


def test_the_terminal_chat_outlives_a_message_that_is_too_long(tiny_model):
    result = plancha("chat", tiny_model, "--max-model-len", 40, typed="a" * 99 + "\nhi\n")
    assert result.returncode == 0 and result.stdout
    assert "maximum context length is 40 tokens" in result.stderr


@pytest.mark.parametrize("command", [["chat"], ["serve", "--port", 0]])
def test_a_missing_model_is_one_line(command, tmp_path):
    result = plancha(*command, tmp_path / "absent.gguf")
    assert result.returncode == 1
    assert result.stderr == f"Error: {tmp_path}/absent.gguf: no such file or folder\n"


def test_a_taken_port_is_one_line(tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = plancha("serve", tiny_model, "--port", taken.getsockname()[1])
    assert result.returncode == 1
    assert re.fullmatch(r"Error: cannot listen on 127\.0\.0\.1, port \d+: .*\n", result.stderr)


def test_sizes_take_vllms_suffixes():
    assert [size(text) for text in ("77", "1k", "1K", "25.6k", "2G")] == [
        77,
        1000,
        1024,
        25600,
        2 << 30,
    ]
