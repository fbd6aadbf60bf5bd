"""One server for many tests: each tells the model what to say, and reads the prompt that it got."""

import json
from contextlib import contextmanager

import anthropic
import openai

from tests.support.models import TEMPLATE, byte_ids, byte_tokenizer
from tests.support.scripted import scripted_generator
from tests.support.servers import serving


def call(name, /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class Puppet:
    def __init__(self, generator, url):
        self.url = url
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key="k", max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=url, api_key="k", max_retries=0, timeout=60)
        self.request = None  # the engine's last
        self.was_allowed = True  # whether its constraint would have let the model say all that
        self._engine = generator.engine
        self._tokenizer = byte_tokenizer()
        self.says("Done.")
        add, run = self._engine.add, self._engine.backend.run

        def script_and_add(request):
            text = self._texts.pop(0) if len(self._texts) > 1 else self._texts[0]
            self.request, self._engine.backend.script = request, [*byte_ids(text), 1]
            self.was_allowed = True
            add(request)

        def run_and_check(batch):
            results = run(batch)
            for wanted, sample in zip(batch.logits_requests, results, strict=True):
                if (
                    wanted.allowed
                    and not int.from_bytes(wanted.allowed, "little") >> sample.token & 1
                ):
                    self.was_allowed = False
            return results

        self._engine.add, self._engine.backend.run = script_and_add, run_and_check

    def says(self, *texts):
        """Each in turn, and then the last for ever."""
        self._texts = list(texts)

    @property
    def prompt(self):
        tokens = self.request.tokens[: self.request.prompt_length]
        return self._tokenizer.decode(tokens, skip_special_tokens=False)


@contextmanager
def puppet(context=16384, **options):
    """Its template shows reasoning, and has no place of its own for tools. A token is a byte."""
    shown = "{% if m.reasoning %}<think>{{ m.reasoning }}</think>{% endif %}{{ m.content }}"
    generator = scripted_generator([1], template=TEMPLATE.replace("{{ m.content }}", shown))
    generator.engine.inputs.max_model_len = context
    with serving(generator, **options) as url:
        yield Puppet(generator, url)


def in_order(text, *pieces):
    at = 0
    for piece in pieces:
        if (at := text.find(piece, at)) < 0:
            return False
        at += len(piece)
    return True
