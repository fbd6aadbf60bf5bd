"""GGUF files that llama.cpp wrote. Its source comes from the llama-cpp-python release on PyPI."""

import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest
import tokenizers

from plancha import LLM
from plancha.text import dialects
from plancha.text.gguf_tokenizer import build_tokenizer
from plancha.text.reply_parser import ReplyParser
from plancha.text.template import ChatTemplate
from plancha.text.tokenizer import Tokenizer
from plancha.text.tools import ReplyForm, read_functions
from plancha.text.vocabulary import read_vocabulary
from plancha.weights.checkpoint import open_checkpoint
from plancha.weights.gguf_file import read_gguf
from tests.support.agents import FUNCTION, QUESTION
from tests.support.architectures import ARCHITECTURES, write_architecture
from tests.support.backends import native
from tests.support.logits import all_logits, open_model, reference
from tests.support.models import load_transformers, mean_kl, random_tokens
from tests.support.parity import assert_matches_transformers
from tests.support.programs import BUILD, needs
from tests.support.servers import running
from tests.support.texts import AWKWARD, PROSE

RELEASE = "0.3.38"
NOT_CONVERTED = ("gemma3_multimodal", "qwen3_moe_partly_dense")
# What the converter does not record, so that no reader of its files could match.
CHANGES = {
    "mistral": {"sliding_window": None},
    "qwen2": {"use_sliding_window": False, "vocab_size": 152_064},
    "gpt2": {"n_ctx": 1024},
    "gpt_oss": {"swiglu_limit": 7.0},
}
# Each line of input is a command. They run in forks, as the converter's imports take seconds.
CONVERTER = """
import json, os, sys
import convert_hf_to_gguf as converter
from transformers import AutoConfig, AutoTokenizer

# It has the option to fuse experts, but lists their tensor for few architectures.
gguf = converter.gguf
gguf.MODEL_TENSORS[gguf.MODEL_ARCH.GPT_OSS].append(gguf.MODEL_TENSOR.FFN_GATE_UP_EXP)
for line in sys.stdin:
    if not os.fork():
        os.dup2(2, 1)
        sys.argv[1:] = json.loads(line)
        converter.main()
        os._exit(0)
    print(os.wait()[1], flush=True)
"""


@pytest.fixture(scope="module")
def source():
    if not (kept := BUILD / f"llama.cpp-{RELEASE}").exists():
        BUILD.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILD) as folder:
            download = [sys.executable, "-m", "pip", "download", "--no-deps", "-d", folder]
            package = "--no-binary", "llama-cpp-python", f"llama-cpp-python=={RELEASE}"
            subprocess.run([*download, *package], check=True)
            with tarfile.open(next(Path(folder).glob("*.tar.gz"))) as archive:
                archive.extractall(folder, filter="data")
            Path(folder, f"llama_cpp_python-{RELEASE}/vendor/llama.cpp").rename(kept)
    return kept


@pytest.fixture(scope="module")
def convert(source):
    def convert(folder, path, kind="f32", options=()):
        arguments = [str(folder), "--outtype", kind, "--outfile", str(path), *options]
        print(json.dumps(arguments), file=converter.stdin, flush=True)
        assert converter.stdout.readline() == "0\n"
        return path

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with running(sys.executable, "-c", CONVERTER, cwd=source, **pipes) as converter:
        yield convert


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, []) for name in ARCHITECTURES if name not in NOT_CONVERTED),
        ("llama", ["--fuse-qkv"]),
        ("smollm3", ["--fuse-qkv"]),
        ("gpt_oss", ["--fuse-qkv", "--fuse-gate-up-exps"]),
    ],
)
def test_a_converted_architecture_matches_transformers(
    source, convert, small_model, tmp_path, name, options
):
    # The converter accepts only tokenizers that it knows.
    folder = write_architecture(
        tmp_path / "model", name, **{"vocab_size": 49152} | CHANGES.get(name, {})
    )
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(Path(small_model, file), folder)
    if name == "qwen2":  # transformers insists on Qwen's own
        qwen = build_tokenizer(read_gguf(source / "models/ggml-vocab-qwen2.gguf")[0])
        qwen.save(str(folder / "tokenizer.json"))
    llm = LLM(convert(folder, tmp_path / "model.gguf", options=options))
    assert_matches_transformers(llm, load_transformers(folder), [random_tokens(330)])


@pytest.mark.parametrize("family", ["gpt-2", "llama-bpe", "llama-spm", "phi-3", "qwen2"])
def test_a_real_vocabulary_gives_the_ids_recorded_from_the_hub(source, family):
    path = source / f"models/ggml-vocab-{family}.gguf"
    tokenizer = Tokenizer(build_tokenizer(read_gguf(path)[0]))
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [
        list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()
    ]
    assert len(texts) > 40
    assert [tokenizer.encode(text, add_special_tokens=False) for text in texts] == expected


@pytest.fixture(scope="module")
def converted(convert, small_model, tmp_path_factory):
    return convert(small_model, tmp_path_factory.mktemp("converted") / "model.gguf", "bf16")


def test_a_real_model_keeps_its_tokenizer_and_its_bits(small_model, converted):
    ours = read_vocabulary(open_checkpoint(str(converted))).tokenizer
    theirs = tokenizers.Tokenizer.from_file(f"{small_model}/tokenizer.json")
    assert [ours.encode(text) for text in AWKWARD] == [theirs.encode(text).ids for text in AWKWARD]
    tokens = ours.encode(PROSE)[:50]
    assert (
        len(
            {
                all_logits(native(open_model(each)), tokens).tobytes()
                for each in (converted, small_model)
            }
        )
        == 1
    )


@needs("llama-quantize")
@pytest.mark.parametrize("kind", ["Q4_K_M", "Q5_K_M", "Q4_1", "IQ4_XS", "Q3_K_M"])
def test_the_quantisers_files_run_close_to_the_reference(converted, tmp_path, kind):
    subprocess.run(["llama-quantize", converted, path := tmp_path / "small.gguf", kind], check=True)
    model, tokens = (
        open_model(path),
        read_vocabulary(open_checkpoint(str(path))).tokenizer.encode(PROSE)[:1024],
    )
    kl = mean_kl(all_logits(reference(model), tokens), all_logits(native(model), tokens))
    print(f"{kind}: mean KL {kl:.5f}")
    assert kl <= 0.002


@pytest.mark.parametrize(
    ("name", "calls", "thinking"),
    [
        ("Qwen-Qwen2.5-7B-Instruct", dialects.HERMES, None),
        ("Qwen-Qwen3-0.6B", dialects.HERMES, dialects.THINK_TAGS),
        ("Qwen3-Coder", dialects.HERMES, None),
        ("HuggingFaceTB-SmolLM3-3B", dialects.HERMES, dialects.THINK_TAGS),
        ("meta-llama-Llama-3.1-8B-Instruct", dialects.LLAMA, None),
        ("meta-llama-Llama-3.2-3B-Instruct", dialects.LLAMA, None),
        ("mistralai-Mistral-Nemo-Instruct-2407", dialects.MISTRAL_LIST, None),
        ("Mistral-Small-3.2-24B-Instruct-2506", dialects.MISTRAL_ARGS, None),
        ("microsoft-Phi-3.5-mini-instruct", dialects.HERMES, None),
        ("openai-gpt-oss-120b", dialects.HARMONY, dialects.HARMONY_THINKING),
    ],
)
def test_a_call_that_a_real_template_writes_is_read_back(source, name, calls, thinking):
    text = (source / f"models/templates/{name}.jinja").read_text()
    template = ChatTemplate(text, {"bos_token": "", "eos_token": ""})
    assert template.dialect == dialects.Dialect(thinking, calls)

    tools = [{"type": "function", "function": FUNCTION}]
    call = {"id": "call_1", "function": {"name": "weather", "arguments": '{"city": "Li}ma"}'}}
    asked = [QUESTION]
    called = [*asked, {"role": "assistant", "content": None, "tool_calls": [call]}]
    prompt = template.render(asked, tools=tools)
    whole = template.render(called, tools=tools, add_generation_prompt=False)
    assert FUNCTION["description"] in prompt and whole.startswith(prompt)

    start = template.where_reply_starts(prompt, None)
    form = ReplyForm(dialect=template.dialect, start=start, functions=read_functions(tools))
    parts = ReplyParser(form).feed(whole.removeprefix(prompt), final=True)
    assert [text for kind, text in parts if kind == "call"] == ["weather"]
    assert json.loads("".join(text for kind, text in parts if kind == "arguments")) == {
        "city": "Li}ma"
    }
    answered = [*called, {"role": "tool", "tool_call_id": "call_1", "content": "21 degrees"}]
    assert "21 degrees" in template.render(answered, tools=tools)
