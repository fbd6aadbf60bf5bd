"""Real weights, against transformers in float32 and against the reference back end."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import openai
import pytest
import transformers

from plancha import LLM, SamplingParams
from tests.support.backends import native
from tests.support.invariance import WatchedEngine, alone
from tests.support.logits import all_logits, open_model, reference
from tests.support.mlx_files import convert, mlx_logits
from tests.support.models import MEDIUM, SMALL, download, edited_copy, load_transformers, mean_kl
from tests.support.parity import assert_matches_transformers
from tests.support.servers import launched
from tests.support.texts import AWKWARD, PROSE, QUESTIONS

REAL_MODELS = [SMALL, pytest.param(MEDIUM, marks=pytest.mark.large)]
LARGE = pytest.param("HuggingFaceTB/SmolLM2-1.7B-Instruct", marks=pytest.mark.large)
# Eager attention is slower over long prompts.
their_model = partial(load_transformers, attention="sdpa")


def varied_prompts(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    asked = [*QUESTIONS, f"Who may redistribute the work?\n\n{PROSE}"]
    chats = [[{"role": "user", "content": question}] for question in asked]
    texts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
    texts += [*filter(None, AWKWARD), "Once", PROSE[:3000], PROSE[400:-300]]
    return tokenizer(texts)["input_ids"]


@pytest.mark.parametrize("name", REAL_MODELS)
def test_greedy_tokens_and_logprobs_are_transformers(name):
    prompts = varied_prompts(download(name))
    assert len(prompts) >= 20 and sum(len(prompt) > 2000 for prompt in prompts) >= 2
    gap, differing = assert_matches_transformers(LLM(name), their_model(name), prompts, 32)
    print(
        f"{name}: largest logprob gap {gap:.4f}; {differing} of {32 * len(prompts)} tokens differ"
    )


@pytest.mark.parametrize("name", ["openai-community/gpt2", LARGE])
def test_other_real_models_match_transformers(name):
    prompts = [*QUESTIONS[:3], *AWKWARD[:4], PROSE[:2000]]
    llm = LLM(name, kv_cache_memory_bytes=2 << 30)
    gap, differing = assert_matches_transformers(llm, their_model(name), prompts)
    print(f"{name}: largest logprob gap {gap:.4f}; {differing} tokens differ")
    assert (
        llm.generate(AWKWARD[3])[0].prompt_token_ids
        == transformers.AutoTokenizer.from_pretrained(name)(AWKWARD[3])["input_ids"]
    )


class Served:
    """A server, as much like `LLM` as the parity check needs."""

    def __init__(self, url):
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused")

    def generate(self, prompts, params):
        reply = self.client.completions.create(
            model=SMALL,
            prompt=prompts,
            temperature=params.temperature,
            max_tokens=params.max_tokens,
            logprobs=params.logprobs,
            extra_body={"ignore_eos": params.ignore_eos, "return_tokens_as_token_ids": True},
        )
        for prompt, choice in zip(prompts, reply.choices, strict=True):
            scores = [
                {self.id_of(token): SimpleNamespace(logprob=top[token]) for token in top}
                for top in choice.logprobs.top_logprobs
            ]
            tokens = list(map(self.id_of, choice.logprobs.tokens))
            outputs = [SimpleNamespace(token_ids=tokens, logprobs=scores)]
            yield SimpleNamespace(prompt_token_ids=prompt, outputs=outputs)

    @staticmethod
    def id_of(token):
        return int(token.removeprefix("token_id:"))


@pytest.mark.parametrize("longest", [1000, pytest.param(8192, marks=pytest.mark.large)])
def test_the_torch_back_ends_server_matches_transformers(small_model, longest):
    flags = "--backend", "torch", "--device", "cpu", "--dtype", "float32", "--threads", 1
    with launched(SMALL, *flags) as (url, _, log):
        assert "plain PyTorch in float32 on cpu" in log and "not yet run on hardware" in log
        prompts = [each for each in varied_prompts(small_model) if len(each) <= longest]
        theirs = their_model(small_model)
        gap, differing = assert_matches_transformers(Served(url), theirs, prompts, 32)
    print(f"torch: largest logprob gap {gap:.4f}; {differing} of {32 * len(prompts)} tokens differ")


def test_the_wgpu_back_ends_server_gives_the_cpus_greedy_tokens(gpu_adapter):
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS[:4]]
    params = SamplingParams(temperature=0, max_tokens=16)
    expected = [each.outputs[0].text for each in LLM(SMALL).chat(chats, params)]
    with launched(SMALL, "--backend", "wgpu", "--max-model-len", 256) as (url, _, log):
        assert f"WGSL in float32 on {gpu_adapter.name}" in log and "tilings differ" not in log
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused")
        ask = partial(client.chat.completions.create, model=SMALL, temperature=0, max_tokens=16)
        with ThreadPoolExecutor(len(chats)) as pool:
            replies = pool.map(lambda chat: ask(messages=chat), chats)
        assert [each.choices[0].message.content for each in replies] == expected


def test_the_check_fails_for_a_planted_rope_base(small_model, tmp_path):
    planted = LLM(edited_copy(small_model, tmp_path, rope_theta=90_000))
    with pytest.raises(AssertionError, match=r"logprobs differ|clearly better"):
        assert_matches_transformers(planted, their_model(small_model), QUESTIONS[:4])


@pytest.mark.parametrize("quantization", ["q8", "q4"])
@pytest.mark.parametrize("name", REAL_MODELS)
def test_quantised_kernels_stay_close_to_the_reference(name, quantization):
    model = open_model(name, quantization)
    tokens = transformers.AutoTokenizer.from_pretrained(name)(PROSE)["input_ids"][:1024]
    kl = mean_kl(all_logits(reference(model), tokens), all_logits(native(model), tokens))
    print(f"{name} {quantization}: mean KL {kl:.5f}")
    assert kl <= 0.002


def test_real_weights_give_the_same_bits_in_company(small_model):
    model, prompts = open_model(small_model), varied_prompts(small_model)
    jobs = [
        (prompt[:300], SamplingParams(seed=seed, max_tokens=40))
        for seed, prompt in enumerate(prompts[7:12] + prompts[-2:] * 2)
    ]
    engine = WatchedEngine(model, threads=3, pages=20, max_num_batched_tokens=37)
    together = engine.answers(jobs, range(len(jobs)))
    assert engine.scheduler.preemptions > 0
    assert together == [alone(model, job) for job in jobs]


@pytest.mark.parametrize(
    ("bits", "group_size", "mode"),
    [
        (4, 64, "affine"),
        *(pytest.param(bits, 64, "affine", marks=pytest.mark.large) for bits in (2, 3, 5, 6, 8)),
        pytest.param(4, 32, "mxfp4", marks=pytest.mark.large),
    ],
)
def test_mlx_lms_conversions_give_its_logits(small_model, tmp_path, bits, group_size, mode):
    folder = convert(small_model, tmp_path / "mlx", bits, group_size, mode)
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(PROSE)["input_ids"][:1024]
    ours = all_logits(reference(model := open_model(folder)), tokens)
    exact = mean_kl(mlx_logits(folder, tokens[:48]), ours[:48])  # MLX is slow on a CPU
    served = mean_kl(ours, all_logits(native(model), tokens))
    print(f"{bits} bits, {mode}: KL {exact:.1e} in float32, and {served:.1e} more as served")
    assert exact < 1e-5
    if mode == "affine" and bits >= 4:  # fewer wreck so small a model, and any rounding then grows
        assert served <= 0.002
