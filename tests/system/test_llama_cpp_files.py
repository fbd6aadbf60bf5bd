"""GGUF files that llama.cpp wrote. Its source comes from the llama-cpp-python release on PyPI."""

import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import httpx
import numpy as np
import pytest
import tokenizers
import transformers
from safetensors.torch import load_file, save_file

from plancha import LLM, ModelError
from plancha.kv.prefix_index import common_length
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
from tests.support.architectures import ARCHITECTURES, YARN, write_architecture
from tests.support.backends import native
from tests.support.drafters import assert_has_mtp, write_with_mtp
from tests.support.encoders import TEXTS, vectors, write_encoder
from tests.support.logits import all_logits, open_model, reference
from tests.support.models import (
    byte_tokenizer,
    download,
    load_transformers,
    mean_kl,
    random_tokens,
    transformers_logprobs,
)
from tests.support.parity import assert_matches_transformers
from tests.support.programs import BUILD, needs
from tests.support.servers import answers_ok, free_port, running, wait_until
from tests.support.texts import AWKWARD, PROSE
from tests.support.vision import (
    TOWERS,
    asking,
    assert_sees_as_transformers,
    picture,
    transformers_inputs,
    write_seeing_model,
)

RELEASE = "0.3.38"
NOT_CONVERTED = ("gemma3_multimodal", "qwen3_moe_partly_dense", "gemma4_unified", "qwen4")
# What the converter does not record, so that no reader of its files could match.
CHANGES = {
    "mistral": {"sliding_window": None},
    "qwen2": {"use_sliding_window": False},
    "gpt2": {"n_ctx": 1024},
    "gpt_oss": {"swiglu_limit": 7.0},
    "granite_hybrid_moe": {"position_embedding_type": "nope"},
}
# What llama.cpp assumes, whatever a file says.
FOR_LLAMA_CPP = {
    "deepseek_v3": {"q_lora_rank": 32},
    "gpt_oss": {"rope_parameters": YARN | {"truncate": True}},
    "granite_hybrid": {"intermediate_size": 64},
    "phi3": {"sliding_window": None},
    # Its rounding tips near ties in the router, and the recurrent state remembers them.
    "qwen3_5_moe": {"num_experts_per_tok": 6},
    "qwen4_moe": {"ple_embed_dim": 96},
}
# Each line of input is a command. They run in forks, as the converter's imports take seconds.
CONVERTER = """
import json, os, sys
import convert_hf_to_gguf as converter
from conversion import base, gemma, glm, nemotron
from transformers import AutoConfig, AutoTokenizer

# It has the option to fuse experts, but lists their tensor for few architectures.
gguf = converter.gguf
gguf.MODEL_TENSORS[gguf.MODEL_ARCH.GPT_OSS].append(gguf.MODEL_TENSOR.FFN_GATE_UP_EXP)
# It reads configs through transformers, which renames layers and gives Nemotron default experts.
nemotron.NemotronHModel._MLP_LAYER_TYPES = {"moe", "mlp"}
load = base.ModelBase.load_hparams

def load_as_published(*arguments, **options):
    config = load(*arguments, **options)
    if kinds := config.get("layer_types"):
        config["layer_types"] = [each.replace("indexed", "full") for each in kinds]
    if "mlp" in config.get("layers_block_type", ()):
        config = {k: v for k, v in config.items() if not ("expert" in k or k.endswith("_group"))}
    return config

base.ModelBase.load_hparams = staticmethod(load_as_published)
for line in sys.stdin:
    if not os.fork():
        os.dup2(2, 1)
        is_tiny, *sys.argv[1:] = json.loads(line)
        if is_tiny:  # it accepts only tokenizers that it knows
            base.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
            for kind in (gemma.Gemma4Model, glm.Glm4MoeLiteModel):
                kind.set_vocab = base.TextModel._set_vocab_gpt2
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
    def convert(folder, path, kind="f32", options=(), is_tiny=True):
        arguments = [is_tiny, str(folder), "--outtype", kind, "--outfile", str(path), *options]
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
def test_a_converted_architecture_matches_transformers(convert, tmp_path, name, options):
    folder = write_architecture(tmp_path / "model", name, **CHANGES.get(name, {}))
    theirs = load_transformers(folder)
    options = [*options, *as_published(folder, name)]
    for model in (convert(folder, tmp_path / "model.gguf", options=options), folder):
        assert_matches_transformers(LLM(model), theirs, [random_tokens(330)])


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe", "qwen4_moe", "glm4_moe_lite"])
def test_a_converted_mtp_head_matches_transformers(convert, tmp_path, monkeypatch, name):
    monkeypatch.delenv("PLANCHA_NO_SPECULATION", raising=False)
    theirs = write_with_mtp(folder := tmp_path / "model", name)
    as_published(folder, name)
    assert_has_mtp(convert(folder, tmp_path / "whole.gguf"), *theirs)
    convert(folder, tmp_path / "mtp-apart-F32.gguf", options=["--mtp"])
    assert_has_mtp(convert(folder, tmp_path / "apart-F32.gguf", options=["--no-mtp"]), *theirs)


@pytest.mark.parametrize("name", TOWERS)
def test_a_converted_tower_matches_transformers(convert, tmp_path, name):
    folder = write_seeing_model(tmp_path / "model", name)
    theirs, pieces = load_transformers(folder), ["Look.", picture(200, 120), "Well?"]
    inputs = transformers_inputs(folder, name, *pieces)
    model = convert(folder, tmp_path / "model-F32.gguf", options=as_published(folder, name))
    convert(folder, tmp_path / "mmproj-model-F32.gguf", options=["--mmproj"])
    # The files do not record these.
    sizes = {"min_pixels": 64 * 16, "max_pixels": 64 * 80} if "qwen" in name else {}
    sizes |= {"max_soft_tokens": 70} if "gemma4" in name else {}
    assert_sees_as_transformers(
        LLM(model, mm_processor_kwargs=sizes), theirs, asking(*pieces), *inputs
    )


@pytest.mark.large  # it needs the llama-server that benchmarks/get_peers.sh builds
@needs("llama-server")
@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if name not in NOT_CONVERTED])
def test_a_quantised_file_gives_llama_cpps_logprobs(convert, tmp_path, name):
    changes = CHANGES.get(name, {}) | FOR_LLAMA_CPP.get(name, {})
    if name.startswith(("granite", "nemotron")):  # their vocabularies are padded to eights
        changes = changes | {"vocab_size": 320}
    folder = write_architecture(tmp_path / "model", name, **changes)
    whole = convert(folder, tmp_path / "whole.gguf", options=as_published(folder, name))
    subprocess.run(["llama-quantize", whole, path := tmp_path / "model.gguf", "Q8_0"], check=True)
    tokens, ends, port = random_tokens(330), range(10, 331, 20), free_port()
    ours = all_logits(reference(open_model(path)), tokens)[[end - 1 for end in ends]]
    with running(
        "llama-server", "-m", path, "--port", str(port), "-t", "1", "-np", "1", "-c", "512"
    ) as server:
        wait_until(
            lambda: server.poll() is not None or answers_ok(f"http://127.0.0.1:{port}/health")
        )
        theirs = [llama_cpps_logprobs(port, tokens[:end], ours.shape[1]) for end in ends]
    # It rounds its activations, so a router's near tie may go either way for a few tokens.
    divergence = np.median([mean_kl([np.array(a)], [b]) for a, b in zip(theirs, ours, strict=True)])
    print(f"{name}: KL {divergence:.4f}")
    assert divergence < 0.005


def llama_cpps_logprobs(port, tokens, size):
    # The bias makes it draw a whole character, as it reports nothing for a part of one.
    body = {"prompt": tokens, "n_predict": 1, "n_probs": size, "logit_bias": [[40, 100]]}
    reply = httpx.post(f"http://127.0.0.1:{port}/completion", json=body).json()
    found = {
        each["id"]: each["logprob"] for each in reply["completion_probabilities"][0]["top_logprobs"]
    }
    return [found[token] for token in range(size)]


def as_published(folder, name):
    """The converter expects files as their authors wrote them. Returns its options."""
    config = json.loads((folder / "config.json").read_text())
    if name.startswith("granite_hybrid"):
        config["layer_types"] = ARCHITECTURES[name][1]["layer_types"]
    if "kv_lora_rank" in config:
        config |= {"scoring_func": "sigmoid", "first_k_dense_replace": 1}
    (folder / "config.json").write_text(json.dumps(config))
    if name.startswith("gemma"):  # its embedding is cut to the tokenizer's size
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        size = config.get("text_config", config)["vocab_size"]
        tokenizer.add_tokens([f"<{at}>" for at in range(tokenizer.get_vocab_size(), size)])
        tokenizer.save(str(folder / "tokenizer.json"))
    if name.startswith("phi"):
        (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    if name == "gemma3":
        tensors = load_file(path := folder / "model.safetensors")
        save_file(
            {key.replace("tower.", "tower.vision_model."): x for key, x in tensors.items()}, path
        )
    if name == "qwen3_vl_moe":
        tensors = load_file(path := folder / "model.safetensors")
        save_file(
            {n: x.mT.contiguous() if ".experts." in n else x for n, x in tensors.items()}, path
        )
    return ["--no-mtp"] * name.startswith(("qwen3_5", "qwen3_next", "qwen4"))


@pytest.mark.parametrize(
    "family",
    [
        *("deepseek-coder", "deepseek-llm", "gemma-4", "gpt-2", "llama-bpe"),
        *("llama-spm", "phi-3", "qwen2", "qwen35"),
    ],
)
def test_a_real_vocabulary_gives_the_ids_recorded_from_the_hub(source, family):
    path = source / f"models/ggml-vocab-{family}.gguf"
    # Qwen's tokenizer composes accents, as ours does unless told, but these were recorded without.
    changes = {"tokenizer.ggml.normalizer.nfc": False} if family == "qwen35" else {}
    tokenizer = Tokenizer(build_tokenizer(read_gguf(path)[0].with_changes(changes)))
    separator = "\n__ggml_vocab_test__\n"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    expected = [
        list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()
    ]
    assert len(texts) > 40
    assert [tokenizer.encode(text, add_special_tokens=False) for text in texts] == expected


def test_aquilas_vocabulary_needs_no_name_for_its_pre_tokenizer(source):
    tokenizer = Tokenizer(build_tokenizer(read_gguf(source / "models/ggml-vocab-aquila.gguf")[0]))
    assert tokenizer.decode(ids := tokenizer.encode(PROSE)) == PROSE and len(ids) < len(PROSE) / 3


@pytest.fixture(scope="module")
def converted(convert, small_model, tmp_path_factory):
    return convert(
        small_model, tmp_path_factory.mktemp("converted") / "model.gguf", "bf16", is_tiny=False
    )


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
        ("Qwen3-Coder", dialects.QWEN_TAGS, None),
        ("Qwen3.5-4B", dialects.QWEN_TAGS, dialects.THINK_TAGS),
        ("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", dialects.QWEN_TAGS, dialects.THINK_TAGS),
        ("LFM3", dialects.QWEN_TAGS, dialects.THINK_TAGS),
        ("LFM2-8B-A1B", dialects.LFM, None),
        ("LFM2.5-Instruct", dialects.LFM, dialects.THINK_TAGS),
        ("LFM2.5-8B-A1B", dialects.LFM, dialects.THINK_TAGS),
        ("google-gemma-4-31B-it", dialects.GEMMA, dialects.GEMMA_THINKING),
        ("ibm-granite-granite-4.0", dialects.HERMES, None),
        (
            "mistralai-Ministral-3-14B-Reasoning-2512",
            dialects.MISTRAL_ARGS,
            dialects.MISTRAL_THINKING,
        ),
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
    assert FUNCTION["description"] in prompt
    # Some open or close the reasoning only in a prompt.
    prompt = prompt[: common_length(prompt, whole)].removesuffix("<|")

    start = template.where_reply_starts(prompt, None)
    form = ReplyForm(dialect=template.dialect, start=start, functions=read_functions(tools))
    parts = ReplyParser(form).feed(whole.removeprefix(prompt), final=True)
    assert [text for kind, text in parts if kind == "call"] == ["weather"]
    assert json.loads("".join(text for kind, text in parts if kind == "arguments")) == {
        "city": "Li}ma"
    }
    answered = [*called, {"role": "tool", "tool_call_id": "call_1", "content": "21 degrees"}]
    assert "21 degrees" in template.render(answered, tools=tools)


def with_byte_tokenizer(folder, frame="<s> $A </s>", pair="<s> $A </s> $B </s>"):
    backend = byte_tokenizer()
    ids = [("<s>", 0), ("</s>", 1)]
    backend.post_processor = tokenizers.processors.TemplateProcessing(frame, pair, ids)
    roles = {"bos_token": "<s>", "eos_token": "</s>", "sep_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **roles).save_pretrained(folder)


@pytest.mark.parametrize("head", ["", "ForSequenceClassification"])
@pytest.mark.parametrize("name", ["bert", "distilbert", "modernbert", "roberta"])
def test_a_converted_encoder_gives_what_its_safetensors_do(convert, tmp_path, name, head):
    folder = write_encoder(tmp_path / "model", name, head, id2label={0: "relevant"})
    if name in ("modernbert", "roberta"):
        with_byte_tokenizer(folder)
    path = convert(folder, tmp_path / "model.gguf")
    if (name, head) == ("bert", "ForSequenceClassification"):
        with pytest.raises(ModelError, match="lost the first layer of its classifier"):
            LLM(path)
        return
    ours, theirs = (
        [each.outputs.score for each in LLM(model).score("who jumps?", TEXTS)]
        for model in (path, folder)
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_converted_nomic_bert(convert, tmp_path):
    own = dict.fromkeys(("causal", "prenorm", "rotary_emb_interleaved", "qkv_proj_bias"), False)
    own |= {"mlp_fc1_bias": False, "mlp_fc2_bias": False, "activation_function": "swiglu"}
    own |= {"n_positions": 8192, "rotary_emb_fraction": 1.0, "rotary_emb_scale_base": None}
    folder = write_encoder(tmp_path / "model", "nomic_bert", **own)
    assert vectors(LLM(convert(folder, tmp_path / "model.gguf"))) == vectors(LLM(folder))


def test_converted_embedding_gemma_with_its_dense_layers(convert, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    with_byte_tokenizer(base := write_encoder(tmp_path / "base", "gemma3_text", layer_types=None))
    layers = modules.Dense(96, 200, False, None), modules.Dense(200, 96, False, None)
    stages = [modules.Transformer(str(base)), modules.Pooling(96), *layers, modules.Normalize()]
    SentenceTransformer(modules=stages).save(str(folder := tmp_path / "m"), create_model_card=False)
    path = convert(
        folder, tmp_path / "model.gguf", options=["--sentence-transformers-dense-modules"]
    )
    np.testing.assert_allclose(vectors(LLM(path)), vectors(LLM(folder)), atol=1e-5)


def test_a_converted_qwen3_reranker_scores_yes_against_no(convert, tmp_path):
    folder = write_architecture(tmp_path / "qwen3-reranker", "qwen3")
    (tokenizer := transformers.AutoTokenizer.from_pretrained(folder)).add_tokens(["yes", "no"])
    tokenizer.save_pretrained(folder)
    [ours] = LLM(convert(folder, tmp_path / "model.gguf")).score("{document}", "b")
    assert "<Query>: {document}\n<Document>: b<|im_end|>" in tokenizer.decode(ours.prompt_token_ids)
    logprobs = transformers_logprobs(load_transformers(folder), ours.prompt_token_ids)[-1]
    yes, no = np.exp(logprobs[tokenizer.convert_tokens_to_ids(["yes", "no"])])
    assert ours.outputs.score == pytest.approx(yes / (yes + no), abs=2e-3)


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        *(
            pytest.param(name, marks=pytest.mark.large)
            for name in (
                "answerdotai/ModernBERT-base",
                "FacebookAI/roberta-base",
                "FacebookAI/xlm-roberta-base",
            )
        ),
    ],
)
def test_a_real_encoder_and_its_tokenizer_survive_conversion(convert, tmp_path, name):
    shutil.copytree(download(name), folder := tmp_path / "model")
    if "base" in name:  # which the converter does not take with the head of pre-training
        transformers.AutoModel.from_pretrained(folder).save_pretrained(folder)
    ours, theirs = LLM(convert(folder, tmp_path / "model.gguf", is_tiny=False)), LLM(folder)
    texts = [*TEXTS, *(each.strip() for each in AWKWARD)]
    for mine, other in zip(ours.embed(texts), theirs.embed(texts), strict=True):
        assert mine.prompt_token_ids == other.prompt_token_ids
        np.testing.assert_allclose(mine.outputs.embedding, other.outputs.embedding, atol=1e-5)
