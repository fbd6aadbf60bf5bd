import json
import shutil
from datetime import datetime

import pytest
import transformers
from click.testing import CliRunner

from plancha import RequestError
from plancha.cli.chat import chat
from plancha.text.template import ChatTemplate
from plancha.text.vocabulary import read_vocabulary
from plancha.weights.checkpoint import open_checkpoint
from tests.support.loading import load_generator
from tests.support.templates import NOTATIONS

CONVERSATION = [
    {"role": "user", "content": "é {{ 1 }} <b>"},
    {"role": "assistant", "content": "Well"},
]
TOOLS = [
    {"type": "function", "function": {"name": "größe", "description": "<&>", "parameters": {}}}
]
ELABORATE = """
{%- for message in messages %}
    {% if loop.index > 5 %}{% break %}{% endif %}
    {% generation %}{{ message.content | trim }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{{ tools | tojson(indent=2) }} {{ mood }} {{ strftime_now("%%") }}
"""


@pytest.mark.parametrize("source", [None, ELABORATE])
@pytest.mark.parametrize("continues", [False, True])
def test_renders_as_transformers_does(small_model, source, continues):
    vocabulary = read_vocabulary(open_checkpoint(small_model))
    options = {
        "add_generation_prompt": not continues,
        "continue_final_message": continues,
        "tools": TOOLS if source else None,
    }
    expected = transformers.AutoTokenizer.from_pretrained(small_model).apply_chat_template(
        CONVERSATION, chat_template=source, tokenize=False, mood="calm", **options
    )
    template = ChatTemplate(source or vocabulary.chat_template, vocabulary.special_tokens)
    assert (
        template.render(CONVERSATION, chat_template_kwargs={"mood": "calm"}, **options) == expected
    )


def test_content_may_be_parts_or_null():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "user", "content": parts}, {"role": "assistant", "content": None}]
    template = ChatTemplate("{% for m in messages %}[{{ m.content }}]{% endfor %}", {})
    assert template.render(messages) == "[a\nb][]"


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% if %}", "chat template failed"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_failing_template_is_the_requests_error(source, complaint):
    with pytest.raises(RequestError, match=complaint):
        ChatTemplate(source, {}).render(CONVERSATION)


def test_earlier_calls_and_reasoning_reach_a_template_that_shows_them():
    source = (
        "[TOOL_CALLS]{% for m in messages %}{% if m.role == 'tool' %}"
        "{{ m.tool_call_id }}{% endif %}"
        "{{ m.reasoning_content }}{% for c in m.tool_calls %}{{ c.function.arguments.sku }}"
        " {{ c.id }} {% endfor %}{% endfor %}"
    )
    call = {"id": "toolu_123", "function": {"name": "stock", "arguments": '{"sku": 12}'}}
    history = [
        {"role": "assistant", "content": None, "reasoning": "hm ", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "toolu_123", "content": "3"},
    ]
    thought, sku, called, answered = ChatTemplate(source, {}).render(history).split()
    assert (thought, sku) == ("[TOOL_CALLS]hm", "12")
    assert called == answered and len(called) == 9 and called.isalnum()


@pytest.mark.parametrize(
    ("prompt", "continued", "start"),
    [
        ("a user's <think> is text. Assistant:", None, "before"),
        ("Assistant: <think>\n", None, "thinking"),
        ("Assistant: <think>\n\n</think>\n\n", None, "answer"),
        ("Assistant: <think>so", {"role": "assistant", "content": "<think>so"}, "thinking"),
        ("Assistant: So", {"role": "assistant", "content": "So"}, "answer"),
    ],
)
def test_the_prompt_says_where_the_reply_starts(prompt, continued, start):
    assert ChatTemplate("</think>", {}).where_reply_starts(prompt, continued) == start


DATED = '{{ strftime_now("%d %b %Y %H:%M") }} {{ messages[0].content }}'


def test_the_date_can_be_fixed():
    def render(template, **variables):
        return template.render(CONVERSATION[1:], chat_template_kwargs=variables)

    fixed = ChatTemplate(DATED, {}, date=datetime(2001, 2, 3))
    assert render(fixed) == render(fixed.changed(DATED)) == "03 Feb 2001 00:00 Well"
    assert render(fixed, chat_template_date="2004-05-06T07:08") == "06 May 2004 07:08 Well"
    assert "2001" not in render(ChatTemplate(DATED, {}))
    with pytest.raises(RequestError, match="chat_template_date"):
        render(fixed, chat_template_date="soon")


def test_the_terminal_takes_a_date(tiny_model):
    source = "{{ raise_exception(strftime_now('%d %b %Y')) }}"
    flags = ["--chat-template", source, "--chat-template-date", "2001-02-03"]
    assert "03 Feb 2001" in CliRunner().invoke(chat, [str(tiny_model), *flags], input="Hi\n").output


@pytest.mark.parametrize("place", ["files", "config"])
def test_the_tool_use_template_is_used_when_there_are_tools(tiny_model, tmp_path, place):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    sources = {"default": "plain {{ messages[0].content }}", "tool_use": NOTATIONS["sections"]}
    (folder / "chat_template.jinja").unlink()
    if place == "files":
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates/tool_use.jinja").write_text(sources["tool_use"])
        (folder / "chat_template.jinja").write_text(sources["default"])
    else:
        named = [{"name": name, "template": source} for name, source in sources.items()]
        (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    template = load_generator(folder).template
    reference = transformers.AutoTokenizer.from_pretrained(tiny_model)
    for tools, source in zip((None, TOOLS), sources.values(), strict=True):
        assert template.render(CONVERSATION, tools=tools) == reference.apply_chat_template(
            CONVERSATION, tools, chat_template=source, tokenize=False, add_generation_prompt=True
        )
    assert template.suited_to(TOOLS).dialect.calls.trigger == "<|calls|>"
    assert template.changed("mine").suited_to(TOOLS).source == "mine"


def test_special_tokens_may_be_in_a_file_of_their_own(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    tokens = {"bos_token": "<s>", "eos_token": {"content": "</s>"}}
    (folder / "special_tokens_map.json").write_text(json.dumps(tokens))
    expected = transformers.AutoTokenizer.from_pretrained(folder).special_tokens_map
    assert read_vocabulary(open_checkpoint(folder)).special_tokens == expected
