"""Structured outputs. A model with random weights follows a grammar only if it is made to."""

import json
import math
import re

import jsonschema
import openai
import pydantic
import pytest

from plancha import LLM, SamplingParams, StructuredOutputsParams
from tests.support.gguf_files import write_gguf
from tests.support.loading import load_generator
from tests.support.models import byte_ids, random_tokens
from tests.support.servers import serving

SCHEMA = {
    "type": "object",
    "properties": {
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "pets": {"type": "array", "items": {"enum": ["cat", "щука"]}, "maxItems": 3},
        "name": {"type": "string", "maxLength": 6},
    },
    "required": ["age", "pets", "name"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def llm(tiny_model):
    return LLM(tiny_model)


def constrained(max_tokens=200, n=8, seed=0, logit_bias=None, logprobs=None, **form):
    structured = StructuredOutputsParams(**form)
    return SamplingParams(
        n=n,
        seed=seed,
        max_tokens=max_tokens,
        logit_bias=logit_bias,
        logprobs=logprobs,
        structured_outputs=structured,
    )


def texts(llm, **settings):
    outputs = llm.generate("go", constrained(**settings))[0].outputs
    assert {output.finish_reason for output in outputs} == {"stop"}
    return [output.text for output in outputs]


@pytest.mark.parametrize("schema", [SCHEMA, json.dumps(SCHEMA)], ids=["mapping", "text"])
def test_json_follows_its_schema_however_much_the_model_likes_white_space(llm, schema):
    answers = texts(llm, json=schema, logit_bias=dict.fromkeys(byte_ids("\n \t"), 20))
    for answer in answers:
        jsonschema.validate(json.loads(answer), SCHEMA)
    assert len(set(answers)) > 1


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ({"regex": r"[A-C]{2}-\d{3}"}, r"[A-C]{2}-[0-9]{3}"),
        ({"choice": ["red", 'a "b" | c\\', "🦩"]}, r'red|a "b" \| c\\|🦩'),
        ({"grammar": 'start: "x" DIGIT~2\nDIGIT: /[0-9]/'}, r"x\d\d"),
        ({"grammar": 'root ::= ("yes" | "no") "!"'}, r"(yes|no)!"),
    ],
)
def test_other_forms(llm, form, pattern):
    assert all(re.fullmatch(pattern, text) for text in texts(llm, **form))


def test_a_gguf_files_tokenizer_serves_too(llm, tiny_model, tmp_path):
    assert texts(LLM(write_gguf(tiny_model, tmp_path / "m.gguf")), json=SCHEMA) == texts(
        llm, json=SCHEMA
    )


def test_logprobs_are_among_the_tokens_that_are_allowed(llm):
    [result] = llm.generate("go", constrained(n=1, logprobs=5, choice=["a", "b", "c"]))
    first = result.outputs[0].logprobs[0].values()
    assert {each.decoded_token for each in first} == {"a", "b", "c"}
    assert sum(math.exp(each.logprob) for each in first) == pytest.approx(1)


def test_running_out_of_tokens_is_not_passed_off_as_finished(llm):
    [result] = llm.generate("go", constrained(n=1, max_tokens=3, json=SCHEMA))
    assert result.outputs[0].text.startswith("{") and result.outputs[0].finish_reason == "length"


def test_the_same_answer_in_company_and_after_preemption(llm, tiny_model):
    prompts = [random_tokens(60, seed) for seed in range(6)]
    params = [constrained(n=1, seed=seed, logprobs=1, json=SCHEMA) for seed in range(6)]
    cramped = LLM(tiny_model, kv_cache_memory_bytes=200 << 10, max_num_batched_tokens=17)
    together = [result.outputs for result in cramped.generate(prompts, params)]
    assert cramped._generator.engine.scheduler.preemptions > 0
    assert together == [llm.generate(*job)[0].outputs for job in zip(prompts, params, strict=True)]


def test_the_openai_client_parses_a_real_models_reply(small_model):
    class City(pydantic.BaseModel):
        city: str
        is_capital: bool

    messages = [{"role": "user", "content": "Name the capital of France, in JSON."}]
    request = {"model": "tiny", "messages": messages, "temperature": 0, "max_tokens": 60}
    with serving(load_generator(small_model)) as url:
        completions = openai.OpenAI(base_url=f"{url}/v1", api_key="unused").chat.completions
        whole = completions.parse(response_format=City, **request).choices[0].message.parsed
        with completions.stream(response_format=City, **request) as stream:
            assert stream.get_final_completion().choices[0].message.parsed == whole
        retired = completions.create(**request, extra_body={"guided_choice": ["red", "blue"]})
    assert whole.city == "Paris"
    assert retired.choices[0].message.content in ("red", "blue")
