import json
import shutil

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from plancha import LLM, LoRARequest, ModelError, SamplingParams
from plancha.tuning.kv_compare import METHODS
from tests.kv.test_together import PAIRS, options_for
from tests.support.adapters import write_adapter
from tests.support.architectures import write_architecture
from tests.support.backends import INSTRUCTION_SETS
from tests.support.gguf_files import write_gguf
from tests.support.invariance import WatchedEngine
from tests.support.logits import open_model
from tests.support.models import edited_copy, random_tokens, write_model
from tests.support.parity import assert_matches_transformers

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=1)
PROMPT = random_tokens(90)


def lora(folder, number=1):
    return LoRARequest("tone", number, str(folder))


@pytest.fixture(scope="module")
def adapters(tiny_model, tmp_path_factory):
    folders = [tmp_path_factory.mktemp("adapter") for _ in range(3)]
    targets = ["all-linear", ["q_proj", "lm_head"], ["up_proj"]]
    for seed, (folder, modules) in enumerate(zip(folders, targets, strict=True)):
        write_adapter(tiny_model, folder, seed, target_modules=modules, r=3 + 20 * seed)
    return folders


@pytest.fixture(scope="module")
def deep_adapters(deep_model, tmp_path_factory):
    """None, and two that change the keys and values."""
    folders = [tmp_path_factory.mktemp("adapter") for _ in range(2)]
    for seed, folder in enumerate(folders):
        write_adapter(deep_model, folder, seed)
    return [None, *map(lora, folders)]


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("llama", {}),
        (
            "llama",
            {
                "use_rslora": True,
                "rank_pattern": {"v_proj": 9},
                "alpha_pattern": {"1.mlp.up_proj": 40},
            },
        ),
        ("llama", {"target_modules": ["lm_head", "gate_proj"], "layers_to_transform": None}),
        ("phi3", {}),
        ("gemma3_text", {}),
        ("gpt2", {"fan_in_fan_out": True}),
        ("qwen3_moe", {"target_modules": ["q_proj", "o_proj"]}),
    ],
)
def test_an_adapter_matches_peft(tmp_path, name, config):
    base = write_architecture(tmp_path / "base", name)
    theirs, llm = write_adapter(base, tmp_path / "lora", **config), LLM(base)
    assert_matches_transformers(llm, theirs, [PROMPT], lora_request=lora(tmp_path / "lora"))
    with pytest.raises(AssertionError):
        assert_matches_transformers(llm, theirs, [PROMPT])


def test_an_adapter_fits_the_gguf_of_its_base(tiny_model, tmp_path):
    theirs = write_adapter(tiny_model, tmp_path)
    llm = LLM(write_gguf(tiny_model, tmp_path / "base.gguf"))
    assert_matches_transformers(llm, theirs, [PROMPT], lora_request=lora(tmp_path))


def test_over_a_quantised_base_it_makes_the_same_change(tiny_model, adapters):
    def scores(llm, adapter):
        [result] = llm.generate(
            PROMPT, SamplingParams(prompt_logprobs=0, max_tokens=0), lora_request=adapter
        )
        return torch.tensor(
            [
                each[t].logprob
                for each, t in zip(result.prompt_logprobs[1:], PROMPT[1:], strict=True)
            ]
        )

    exact, rough = (
        scores(llm, lora(adapters[0])) - scores(llm, None)
        for llm in (LLM(tiny_model), LLM(tiny_model, quantization="q8"))
    )
    assert (exact - rough).norm() < 0.2 * exact.norm()


@settings(max_examples=15)
@given(
    picks=st.lists(st.sampled_from([None, 0, 1, 2]), min_size=2, max_size=6),
    quantization=st.sampled_from([None, "q4"]),
    instruction_set=st.sampled_from(INSTRUCTION_SETS),
    chunk=st.integers(5, 200),
    pages=st.sampled_from([5, 64]),
)
def test_bits_do_not_depend_on_the_other_adapters_in_the_batch(
    tiny_model, adapters, picks, quantization, instruction_set, chunk, pages
):
    model = open_model(tiny_model, quantization)

    def answers(picks, **options):
        engine = WatchedEngine(model, instruction_set, **options)
        chosen = [
            None if pick is None else engine.adapters.get(lora(adapters[pick])) for pick in picks
        ]
        return engine.answers([(PROMPT, GREEDY, adapter) for adapter in chosen])

    together = answers(picks, threads=3, pages=pages, max_num_batched_tokens=chunk)
    assert together == [answers([pick])[0] for pick in picks]


@pytest.mark.parametrize("method", METHODS + PAIRS)
def test_every_kv_method_keeps_adapters_apart(
    deep_model, deep_calibration, deep_adapters, tmp_path, method
):
    model, options = open_model(deep_model), options_for(method, deep_calibration, tmp_path)
    disk = {} if "h2o" in method else {"kv_disk_dir": tmp_path}
    params = SamplingParams(seed=1, max_tokens=50, ignore_eos=True)

    def answers(requests, **changes):
        engine = WatchedEngine(model, **options | changes)
        found = engine.answers(
            [(PROMPT, params, each and engine.adapters.get(each)) for each in requests]
        )
        if engine.cache.tiers:
            engine.cache.tiers.disk.flush()
        return found

    expected = [answers([each])[0] for each in deep_adapters]
    assert expected[0] != expected[1] != expected[2]
    for _ in ("writing to the disk", "reading from it"):
        assert answers(deep_adapters * 2, pages=20, max_num_batched_tokens=47, **disk) == (
            expected * 2
        )


def test_a_peer_gives_pages_only_for_the_same_adapter(tiny_model, adapters):
    def ask(llm, adapter):
        [result] = llm.generate(PROMPT, GREEDY, lora_request=adapter)
        return result.outputs, result.num_cached_tokens

    giver = LLM(tiny_model, kv_peer_key="k" * 32, kv_peer_address="127.0.0.1:0")
    first, _ = ask(giver, lora(adapters[0]))
    address = str(giver._generator.engine.cache.tiers.address)
    taker = LLM(tiny_model, kv_peer_key="k" * 32, kv_peers=[address])
    assert ask(taker, None)[1] == ask(taker, lora(adapters[1], 2))[1] == 0
    again, cached = ask(taker, lora(adapters[0], 3))
    assert again == first and cached >= 64


def test_the_cache_goes_by_an_adapters_content(tiny_model, adapters, tmp_path):
    llm, folder = LLM(tiny_model), shutil.copytree(adapters[0], tmp_path / "lora")

    def ask(adapter):
        return llm.generate(PROMPT, GREEDY, lora_request=adapter)[0]

    assert [ask(each).num_cached_tokens for each in (None, lora(folder), lora(adapters[0], 2))] == [
        0,
        0,
        89,
    ]
    shutil.copytree(adapters[1], folder, dirs_exist_ok=True)
    fresh = LLM(tiny_model).generate(PROMPT, GREEDY, lora_request=lora(adapters[1]))[0]
    assert ask(lora(folder, 3)).outputs == fresh.outputs


def test_the_least_recently_used_leaves_memory_unless_it_is_in_use(tiny_model, adapters):
    cache = LLM(tiny_model, max_loras=2)._generator.engine.adapters
    a, b, c = map(lora, adapters)
    for request in (a, b, a, c):
        cache.get(request)
    assert set(cache._alive) == {a, c}
    held = cache.get(b)
    cache.get(a), cache.get(c)
    assert cache.get(b) is held


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"lora_alpha": "big"}, "lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, "regular expressions"),
    ],
)
def test_a_config_that_changes_the_maths_is_refused(
    tiny_model, adapters, tmp_path, changes, complaint
):
    edited_copy(adapters[0], tmp_path, "adapter_config.json", **changes)
    with pytest.raises(ModelError, match=complaint):
        LLM(tiny_model).generate("a", lora_request=lora(tmp_path))


def test_wrong_or_damaged_files_are_named(tiny_model, adapters, tmp_path):
    def refusal(folder, model=tiny_model):
        with pytest.raises(ModelError) as caught:
            LLM(model).generate("a", lora_request=lora(folder))
        return str(caught.value)

    assert "no adapter at" in refusal(tmp_path / "nothing")
    assert "for another model" in refusal(
        adapters[0], write_model(tmp_path / "wide", intermediate_size=192)
    )
    assert "not among this model's" in refusal(
        adapters[0], write_model(tmp_path / "short", num_hidden_layers=1)
    )
    path = shutil.copytree(adapters[2], tmp_path / "lora") / "adapter_model.safetensors"
    tensors = {name: each.clone() for name, each in safetensors.torch.load_file(path).items()}
    first = next(iter(tensors))
    for changed, complaint in [
        (tensors | {first: tensors[first] * torch.nan}, "not finite"),
        ({first: tensors[first]}, "do not make a pair"),
        (tensors | {"embed_tokens.lora_embedding_A": torch.ones(2, 2)}, "no LoRA matrix"),
    ]:
        safetensors.torch.save_file(changed, path)
        assert complaint in refusal(path.parent)
    path.write_bytes(path.read_bytes()[:-9])
    assert "cut off" in refusal(path.parent)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(tiny_model, adapters, tmp_path, encoding):
    path = shutil.copytree(adapters[0], tmp_path / "lora") / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=1), encoding, newline="\r\n")
    cache = LLM(tiny_model)._generator.engine.adapters
    assert cache.get(lora(path.parent)).digest == cache.get(lora(adapters[0])).digest
