"""Speculation changes how many tokens a step gives, and nothing else."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plancha import LLM, LoRARequest, ModelError, SamplingParams, StructuredOutputsParams
from plancha.engine.speculation.acceptance import GRADES, DraftToken
from plancha.engine.speculation.costs import GuessCosts
from plancha.engine.speculation.lookup import NgramDrafter, SuffixDrafter
from plancha.engine.speculation.source import Offer, Source
from plancha.engine.speculation.speculator import Speculator
from plancha.text.dialects import Dialect
from plancha.text.tools import ReplyForm
from plancha.weights.settings import Settings
from tests.server.test_operations import complete, scrape
from tests.support.adapters import write_adapter
from tests.support.loading import load_generator
from tests.support.models import byte_ids, random_tokens, write_model
from tests.support.scripted import scripted_generator
from tests.support.servers import serving
from tests.support.speculation import FixedCosts

FREE = FixedCosts()


class Oracle:
    """It knows the answers, and spoils some of its guesses."""

    def __init__(self, texts, errors):
        self.texts, self.errors, self.rng = texts, errors, random.Random(0)

    def propose(self, offers):
        return {request: self.guess(request, offer.most) for request, offer in offers.items()}

    def guess(self, request, most):
        known = len(request.tokens)
        truth = next(text for text in self.texts if text[:known] == request.tokens)[known:]
        return [
            DraftToken(
                self.rng.randrange(300) if self.rng.random() < self.errors else token, GRADES - 1
            )
            for token in (truth + [7] * most)[:most]
        ]

    def forget(self, request):
        pass


def with_speculator(llm, drafter, costs=FREE):
    llm._generator.engine.speculator = Speculator(Source(drafter, 9, shares_rates=True))
    llm._generator.engine.speculator.costs = costs
    return llm._generator.engine.speculator.stats


def full_texts(results):
    return [
        result.prompt_token_ids + each.token_ids for result in results for each in result.outputs
    ]


RULES = [
    {},
    {"temperature": 0},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "top_p": 0.9},
    {"stop": list("abcdefgh"), "min_tokens": 5},
    {"stop_token_ids": list(range(100, 120)), "min_tokens": 9},
    {"structured_outputs": StructuredOutputsParams(regex=r"(ab|c\d){9}")},
    {"allowed_token_ids": byte_ids("ab"), "bad_words": ["aaa"]},
    {"allowed_token_ids": [5, 6], "repetition_detection": {"max_pattern_size": 2, "min_count": 3}},
]


@settings(max_examples=40)
@given(
    jobs=st.lists(
        st.tuples(st.sampled_from([3, 30, 250]), st.sampled_from(RULES), st.integers(10, 70)),
        min_size=1,
        max_size=5,
    ),
    errors=st.sampled_from([0, 0.2, 1]),
    memory=st.sampled_from([300 << 10, 1 << 24]),
    chunk=st.sampled_from([7, 256]),
)
def test_any_guesses_leave_every_answer_and_logprob_as_it_was(
    tiny_model, jobs, errors, memory, chunk
):
    prompts = [random_tokens(length, seed) for seed, (length, *_) in enumerate(jobs)]
    params = [SamplingParams(seed=1, max_tokens=most, logprobs=2, **rule) for _, rule, most in jobs]
    plain = LLM(tiny_model, quantization="q4")
    expected = plain.generate(prompts, params)
    llm = LLM(
        tiny_model, quantization="q4", kv_cache_memory_bytes=memory, max_num_batched_tokens=chunk
    )
    with_speculator(llm, Oracle(full_texts(expected), errors))
    assert [r.outputs for r in llm.generate(prompts, params)] == [r.outputs for r in expected]
    assert llm._generator.engine.cache.pool.usage == 0

    # What wrong guesses wrote must not be found in the cache.
    again = SamplingParams(temperature=0, max_tokens=1, logprobs=2)
    assert [r.outputs for r in llm.generate(full_texts(expected), again)] == [
        r.outputs for r in plain.generate(full_texts(expected), again)
    ]


def test_it_works_with_an_adapter_and_a_thinking_budget(tiny_model, tmp_path):
    write_adapter(tiny_model, tmp_path)
    generator = load_generator(tiny_model)
    adapter = generator.engine.adapters.get(LoRARequest("a", 1, str(tmp_path)))
    form = ReplyForm(dialect=Dialect.choose("<think>"), start="thinking", thinking_budget=15)
    params = SamplingParams(
        seed=2,
        max_tokens=60,
        logprobs=1,
        structured_outputs=StructuredOutputsParams(regex="[ab]{20}"),
    )

    def answer():
        choices = generator.prepare([5], params, form, adapter=adapter)
        return [(d.parts, d.logprobs) for d in generator.run(choices)], choices[0].request.tokens

    expected = answer()
    generator.engine.speculator = Speculator(Source(Oracle([expected[1]], 0.1), 9))
    generator.engine.speculator.costs = FREE
    assert answer() == expected
    assert sum(generator.engine.speculator.stats.accepted_at) > 20


def test_a_drafter_that_fails_on_one_request_changes_no_answer(tiny_model, caplog):
    class Faulty(Oracle):
        def guess(self, request, most):
            assert request.tokens[0] != 6
            return super().guess(request, most)

        def forget(self, request):
            raise KeyError(request)

    llm, prompts = LLM(tiny_model), [[5], [6], [7]]
    params = SamplingParams(temperature=0, max_tokens=30, ignore_eos=True)
    expected = full_texts(llm.generate(prompts, params))
    stats = with_speculator(llm, Faulty(expected, 0))
    assert full_texts(llm.generate(prompts, params)) == expected
    assert sum(stats.accepted_at) > 40
    assert caplog.text.count("goes on without it") == 1


def test_drafts_grow_when_they_are_right_and_stop_when_they_cannot_pay(tiny_model):
    params = SamplingParams(temperature=0, max_tokens=200, ignore_eos=True)

    def stats(errors, streams=1):
        prompts, llm = [[5 + i] for i in range(streams)], LLM(tiny_model)
        texts = full_texts(llm.generate(prompts, params))
        counts = with_speculator(llm, Oracle(texts, errors), FixedCosts(5, 2))
        llm.generate(prompts, params)
        return counts

    assert sum(stats(errors=0).accepted_at) > 160
    assert stats(errors=1).drafted < 60
    assert stats(errors=0, streams=16).drafted == 0


@pytest.mark.parametrize(
    ("method", "temperature"),
    [("ngram", 0), ("suffix", 0.8), ("draft_model", 0), ("draft_model", 0.8)],
)
def test_each_method_gives_a_real_models_own_answer(small_model, method, temperature):
    passage = (
        "The keeper climbed the ninety steps at dusk, trimmed the wick, and wound the clockwork."
    )
    chat = [{"role": "user", "content": f"Repeat this sentence exactly, twice: {passage}"}]
    params = SamplingParams(temperature=temperature, seed=4, max_tokens=40, logprobs=1)
    config = (
        {"model": small_model, "quantization": "q8"}
        if method == "draft_model"
        else {"method": method}
    )
    llm = LLM(small_model, speculative_config=config, kv_cache_memory_bytes=1 << 27)
    engine = llm._generator.engine
    speculator = engine.speculator
    speculator.costs = FREE
    guessed = llm.chat(chat, params)[0].outputs
    engine.speculator = None
    llm.reset_prefix_cache()
    assert guessed == llm.chat(chat, params)[0].outputs
    assert sum(speculator.stats.accepted_at) >= 5


@pytest.mark.parametrize("share", [0.05, 0.2, 0.6])
def test_the_cost_of_a_guess_is_learned_from_noisy_steps(share):
    costs, rng = GuessCosts(), random.Random(0)
    for step in range(400):
        guesses = rng.choice([0, 0, 1, 3, 8]) if step else 0
        held_up = 20 if step % 150 == 0 else 1
        costs.observe(1, guesses, 0.01 * (1 + share * guesses) * rng.uniform(0.95, 1.05) * held_up)
    assert costs.row_share(1) == pytest.approx(share, abs=0.04)
    assert costs.step_seconds(1) == pytest.approx(0.01, rel=0.1)


@pytest.mark.parametrize(
    ("options", "variable", "is_on"),
    [
        ({}, "", True),
        ({}, "0", True),
        ({}, "1", False),
        ({"speculation": False}, "", False),
        ({"kv_policy": "h2o"}, "", False),
        ({"kv_statistics": True}, "", False),
        ({"backend": "torch"}, "", False),
        ({"speculative_config": {"method": "suffix"}}, "1", True),
    ],
)
def test_lookup_is_on_by_default_where_it_can_be(tiny_model, monkeypatch, options, variable, is_on):
    monkeypatch.setenv("PLANCHA_NO_SPECULATION", variable)
    assert bool(load_generator(tiny_model, **options).engine.speculator) is is_on


def test_speculation_cannot_be_both_off_and_configured(tiny_model):
    with pytest.raises(ModelError, match="speculation turned off"):
        LLM(tiny_model, speculation=False, speculative_config={"method": "ngram"})


def test_by_default_no_request_changes_the_guesses_for_another(tiny_model):
    params = SamplingParams(temperature=1, seed=3, max_tokens=150, allowed_token_ids=[5, 6, 7])

    def drafted(earlier):
        llm = LLM(tiny_model)
        speculator = llm._generator.engine.speculator
        speculator.costs = FixedCosts(8, 2)
        for tokens in earlier:
            llm.generate([5, 6], SamplingParams(max_tokens=200, allowed_token_ids=tokens))
        before = speculator.stats.drafted
        llm.generate([9], params)
        return speculator.stats.drafted - before

    assert drafted([]) == drafted([[5]]) == drafted([[5, 6, 7, 8]]) > 0


def guessed(drafter, text, salt=""):
    [request] = scripted_generator([0]).engine.prepare(byte_ids(text), SamplingParams(), salt=salt)
    guesses = drafter.propose({request: Offer(6, None, 0, 0)})[request]
    return "".join({byte_ids(c)[0]: c for c in "abcdefxyz"}[guess.token] for guess in guesses)


def test_ngram_copies_after_the_longest_match():
    drafter = NgramDrafter(Settings("test", {}))
    assert guessed(drafter, "abcdefxbcyabc") == "defxbc"
    assert guessed(drafter, "xabab") == "ababab"
    assert guessed(drafter, "abcb") == guessed(drafter, "a") == ""
    assert guessed(NgramDrafter(Settings("test", {"prompt_lookup_min": 4})), "abcdabc") == ""


def test_suffix_follows_the_commonest_of_earlier_replies_and_forgets_the_oldest():
    drafter = SuffixDrafter(Settings("test", {"suffix_decoding_max_cached_requests": 3}))

    def finish(*replies):
        for reply in replies:
            [request] = scripted_generator([0]).engine.prepare([5], SamplingParams())
            request.tokens += byte_ids(reply)
            drafter.forget(request)

    finish("abcdefff", "abcdefff", "abcxyzzz")
    assert guessed(drafter, "zabc") == "def"
    assert guessed(drafter, "zabc", salt="another tenant") == ""
    finish("yy", "zz")
    assert guessed(drafter, "zabc") == "xyz"
    finish("xx")
    assert guessed(drafter, "zabc") == "" and not drafter._index


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ({"method": "eagle"}, "one of ngram, suffix, draft_model"),
        ({"method": "ngram", "num_speculative_tokens": 65}, "at most 64"),
        ({"method": "ngram", "prompt_lookup_min": 4, "prompt_lookup_max": 3}, "prompt_lookup_max"),
        ({"method": "suffix", "prompt_lookup_max": 3}, "but suffix takes"),
        ({"method": "ngram", "model": "a/b"}, "uses no model"),
        ({"method": "draft_model"}, "has no model"),
    ],
)
def test_a_bad_config_is_named(tiny_model, config, complaint):
    with pytest.raises(ModelError, match=complaint):
        LLM(tiny_model, speculative_config=config)


def test_a_draft_model_needs_the_same_vocabulary(small_model, tmp_path):
    with pytest.raises(ModelError, match="another vocabulary"):
        LLM(small_model, speculative_config={"model": str(write_model(tmp_path))})


def test_the_metrics_count_drafts(tiny_model):
    generator = load_generator(tiny_model, speculative_config={"method": "ngram"})
    generator.engine.speculator.costs = FREE
    with serving(generator) as url:
        reply = complete(url, {"prompt": "a", "max_tokens": 50, "allowed_token_ids": [9]}).json()
        values = scrape(url)
    accepted = values["spec_decode_num_accepted_tokens_total"]
    assert reply["usage"]["completion_tokens"] == values["generation_tokens_total"] == 50
    assert accepted == values["spec_decode_num_draft_tokens_total"] > 35
    assert values["iteration_tokens_total_count"] == 50 - accepted
