"""The Python API, as a program written for vLLM would use it."""

import subprocess
import sys

import numpy as np
import pytest

import plancha
from plancha import LLM, RequestError, SamplingParams
from tests.support.models import (
    byte_ids,
    edited_copy,
    load_transformers,
    random_tokens,
    transformers_logprobs,
)
from tests.support.parity import LOGPROB_TOLERANCE

GREEDY = SamplingParams(temperature=0, ignore_eos=True)
[A] = byte_ids("a")
END = 1


@pytest.fixture(scope="module")
def llm(tiny_model):
    return LLM(tiny_model, max_model_len=256)


def answer(llm, prompt="hello", **params):
    return llm.generate(prompt, SamplingParams(**params))[0].outputs[0]


def test_every_form_of_prompt_gives_the_same_answer(llm):
    ids = [0, *byte_ids("hi")]
    results = llm.generate(["hi", {"prompt": "hi"}, {"prompt_token_ids": ids}, ids], GREEDY)
    assert [each.prompt for each in results] == ["hi", "hi", None, None]
    assert all(
        each.prompt_token_ids == ids and each.outputs == results[0].outputs for each in results
    )
    assert len({each.request_id for each in results}) == 4
    assert llm.generate([]) == []


def test_each_prompt_may_have_its_own_parameters(llm):
    params = [SamplingParams(max_tokens=count, ignore_eos=True) for count in (9, 2)]
    assert [len(each.outputs[0].token_ids) for each in llm.generate(["a", "b"], params)] == [9, 2]


def test_chat_has_one_start_token(llm):
    conversation = [{"role": "user", "content": "hi"}]
    [one], many = llm.chat(conversation, GREEDY), llm.chat([conversation] * 2, GREEDY)
    assert one.prompt == "<s><turn>user\nhi</s><turn>assistant\n"
    assert one.prompt_token_ids.count(0) == 1
    assert [each.outputs for each in many] == [one.outputs] * 2


def test_seeds_repeat_and_choices_differ(llm):
    choices = llm.generate("hello", SamplingParams(n=3, seed=5))[0].outputs
    assert [each.index for each in choices] == [0, 1, 2]
    assert [each.token_ids for each in choices] == [
        answer(llm, seed=s).token_ids for s in (5, 6, 7)
    ]
    assert len({tuple(each.token_ids) for each in choices}) == 3
    assert answer(llm, ignore_eos=True).token_ids != answer(llm, ignore_eos=True).token_ids


def test_the_engines_seed_repeats_unseeded_requests(tiny_model):
    assert answer(LLM(tiny_model, seed=3)) == answer(LLM(tiny_model, seed=3))


def test_the_end_token_stops_unless_ignored_or_too_early(llm):
    stopped = answer(llm, logit_bias={END: 100})
    assert (stopped.token_ids, stopped.text) == ([END], "")
    assert (stopped.finish_reason, stopped.stop_reason) == ("stop", None)
    assert answer(llm, logit_bias={END: 100}, ignore_eos=True).token_ids == [END] * 16
    assert answer(llm, logit_bias={END: 100}, min_tokens=5).token_ids.index(END) == 5


def test_every_declared_end_token_stops(tiny_model, tmp_path):
    folder = edited_copy(tiny_model, tmp_path, "generation_config.json", eos_token_id=[2, 7])
    assert answer(LLM(folder), logit_bias={7: 100}).token_ids == [7]


def test_stop_tokens_and_strings(llm):
    by_token = answer(llm, logit_bias={A: 100}, stop_token_ids=[A])
    assert (by_token.text, by_token.stop_reason) == ("", A)
    by_string = answer(llm, logit_bias={A: 100}, stop="aaa", include_stop_str_in_output=True)
    assert (by_string.text, by_string.stop_reason, by_string.token_ids) == ("aaa", "aaa", [A] * 3)
    assert answer(llm, logit_bias={A: 100}, stop="a", min_tokens=4).text == "aaaa"


def test_special_tokens_are_shown_only_on_request(llm):
    assert answer(llm, logit_bias={2: 100}, max_tokens=2).text == ""
    assert (
        answer(llm, logit_bias={2: 100}, max_tokens=2, skip_special_tokens=False).text
        == "<turn>" * 2
    )


@pytest.mark.parametrize("penalty", ["frequency_penalty", "presence_penalty", "repetition_penalty"])
def test_penalties_reduce_repetition(llm, penalty):
    settings = {"temperature": 0, "max_tokens": 150, "ignore_eos": True}
    plain, penalised = answer(llm, **settings), answer(llm, **settings, **{penalty: 2})
    assert len(set(penalised.token_ids)) > len(set(plain.token_ids))


def test_output_ends_with_the_context(llm):
    for max_tokens in (None, 200):
        output = answer(llm, [5] * 250, max_tokens=max_tokens, ignore_eos=True)
        assert (len(output.token_ids), output.finish_reason) == (6, "length")


def test_logprobs_are_the_models_own_even_from_a_warm_cache(llm, tiny_model):
    prompt = random_tokens(100)
    llm.generate(prompt, GREEDY)
    params = SamplingParams(n=2, max_tokens=1, logprobs=2, prompt_logprobs=1, logit_bias={A: 100})
    [result] = llm.generate(prompt, params)
    expected = transformers_logprobs(load_transformers(tiny_model), prompt)
    output = result.outputs[1]
    assert result.prompt_logprobs[0] is None
    positions = result.prompt_logprobs[1:] + output.logprobs
    for token, scores, row in zip([*prompt[1:], A], positions, expected, strict=True):
        assert next(iter(scores)) == token
        np.testing.assert_allclose(
            [s.logprob for s in scores.values()], row[list(scores)], atol=LOGPROB_TOLERANCE
        )
        assert min(score.rank for score in scores.values()) == 1
    assert output.cumulative_logprob == output.logprobs[0][A].logprob
    assert output.logprobs[0][A].decoded_token == "a"


def test_cached_tokens_are_counted(llm):
    prompt = random_tokens(75, seed=9)
    llm.generate(prompt, GREEDY)
    assert llm.generate([*prompt[:70], 2, 2], GREEDY)[0].num_cached_tokens == 70


def test_the_models_defaults_apply_only_without_parameters(tiny_model, tmp_path):
    llm = LLM(
        edited_copy(tiny_model, tmp_path, "generation_config.json", top_k=1, max_new_tokens=3)
    )
    assert llm.get_default_sampling_params() == SamplingParams(top_k=1, max_tokens=3)
    assert llm.generate("hello")[0].outputs[0] == answer(llm, temperature=0, max_tokens=3)


def test_one_bad_prompt_refuses_the_call_and_leaves_nothing_behind(llm):
    with pytest.raises(RequestError, match="token id 300"):
        llm.generate([[5], [300]], GREEDY)
    with pytest.raises(RequestError, match="2 prompts but 1 sampling_params"):
        llm.generate(["a", "b"], [GREEDY])
    assert len(llm.generate("a", GREEDY)) == 1


def test_parameters_are_checked_again_after_a_change(llm):
    params = SamplingParams()
    params.top_p = 7
    with pytest.raises(ValueError, match="top_p must be"):
        llm.generate("a", params)


def test_the_public_names_import_without_heavy_libraries():
    check = "assert not {'torch', 'transformers', 'fastapi'} & set(sys.modules)"
    subprocess.run(
        [sys.executable, "-c", f"import sys; from plancha import *; {check}"], check=True
    )
    assert plancha.__version__[0].isdigit()


def test_vllms_idle_options_are_let_through(tiny_model, caplog):
    llm = LLM(tiny_model, enable_lora=True, tensor_parallel_size=1, max_loras=1, max_cpu_loras=2)
    assert llm._generator.engine.adapters.capacity == 2
    assert "enable_lora has no effect" in caplog.text


@pytest.mark.parametrize(
    ("overrides", "meaning"),
    [
        ({"rope_theta": 50}, {"rope_type": "default", "rope_theta": 50}),
        (
            {"rope_scaling": {"type": "linear", "factor": 4}},
            {"rope_type": "linear", "factor": 4, "rope_theta": 700},
        ),
    ],
)
def test_ropes_old_keys_override_a_newer_config(tiny_model, tmp_path, overrides, meaning):
    def outputs(rope, **options):
        llm = LLM(edited_copy(tiny_model, tmp_path, rope_parameters=rope), **options)
        return llm.generate("hello", SamplingParams(temperature=0, logprobs=0))[0].outputs

    own = {"rope_type": "default", "rope_theta": 700}
    assert outputs(own, hf_overrides=overrides) == outputs(meaning) != outputs(own)
