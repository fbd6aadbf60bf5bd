"""What scripts that were written for vLLM use."""

import httpx
import pytest
import transformers

import plancha
from plancha import LLM, EngineArgs, FlexibleArgumentParser, LLMEngine, RequestError, TokensPrompt
from plancha.lora.request import LoRARequest
from plancha.sampling_params import BeamSearchParams, SamplingParams
from tests.support.loading import load_generator
from tests.support.servers import serving

GREEDY = SamplingParams(temperature=0, max_tokens=5)


@pytest.fixture(scope="module")
def llm(tiny_model):
    return LLM(tiny_model, max_model_len=64)


def test_arguments_come_from_a_command_line_and_an_engine_is_stepped(llm, tiny_model):
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.set_defaults(model=tiny_model)
    arguments = parser.parse_args(
        ["--max_model_len=1k", "--no-enable-prefix-caching", "--seed", "1"]
    )
    assert (
        LLM(**vars(arguments)).generate("a", GREEDY)[0].outputs
        == llm.generate("a", GREEDY)[0].outputs
    )
    engine, finished = LLMEngine.from_engine_args(EngineArgs.from_cli_args(arguments)), {}
    for name in "abc":
        engine.add_request(name, name, GREEDY)
    engine.abort_request("b")
    while engine.has_unfinished_requests():
        finished |= {each.request_id: each.outputs for each in engine.step() if each.finished}
    assert finished == {name: llm.generate(name, GREEDY)[0].outputs for name in "ac"}
    assert LoRARequest is plancha.LoRARequest


def test_the_tokenizer_answers_as_transformers_does(llm, tiny_model):
    ours, theirs = llm.get_tokenizer(), transformers.AutoTokenizer.from_pretrained(tiny_model)
    chat = [{"role": "user", "content": "héllo"}]
    for use in (
        lambda x: x("qz é").input_ids,
        lambda x: x.decode(x.encode("a</s>b"), skip_special_tokens=True),
        lambda x: x.convert_ids_to_tokens(x.convert_tokens_to_ids(["qz", "</s>"])),
        lambda x: x.apply_chat_template(chat, tokenize=False, add_generation_prompt=True),
        lambda x: x.apply_chat_template([chat, chat], return_dict=False),
        lambda x: (x.eos_token, x.eos_token_id, x.pad_token_id, len(x)),
    ):
        assert use(ours) == use(theirs)


def test_beams_are_those_of_the_server(llm, tiny_model):
    with serving(load_generator(tiny_model)) as url:
        body = {
            "prompt": ["a", "bc"],
            "n": 3,
            "max_tokens": 4,
            "use_beam_search": True,
            "return_token_ids": True,
        }
        choices = httpx.post(f"{url}/v1/completions", json=body).json()["choices"]
    results = llm.beam_search([{"prompt": "a"}, "bc"], BeamSearchParams(beam_width=3, max_tokens=4))
    beams = [beam for result in results for beam in result.sequences]
    assert [each.tokens for each in beams] == [
        each["prompt_token_ids"] + each["token_ids"] for each in choices
    ]
    assert beams[0].text.startswith("<s>a") and beams[0].cum_logprob >= beams[1].cum_logprob


def test_a_prompt_is_truncated_only_when_that_is_asked(llm):
    text = "a" * 90 + "bcd"
    [kept] = llm.generate(text, SamplingParams(truncate_prompt_tokens=4))
    assert kept.prompt_token_ids == llm.get_tokenizer().encode("bcd")
    [filled] = llm.generate(text, GREEDY, tokenization_kwargs={"truncate_prompt_tokens": -1})
    assert len(filled.prompt_token_ids) == 64 - 5
    with pytest.raises(RequestError, match="cannot have 'padding'"):
        llm.generate(text, tokenization_kwargs={"padding": True})


@pytest.mark.parametrize("bad", ["a" * 90, TokensPrompt(prompt_token_ids=[999]), 7.5, []])
def test_an_error_in_a_list_gives_its_index(llm, bad):
    mixed = [SamplingParams(seed=1), SamplingParams(seed=2), SamplingParams(seed=2), GREEDY]
    for call in (llm.generate, llm.embed, lambda prompts: llm.generate(prompts, mixed)):
        with pytest.raises(RequestError, match=r"\(at index 2\)$"):
            call(["a", "b", bad, "c"])
    with pytest.raises(RequestError, match=r"needs a role.*\(at index 1\)$"):
        llm.chat([[{"role": "user", "content": "a"}], [{}]])
