"""A back end that says what it is told to, for testing all that lies above the model."""

import time

from plancha.backends.batch import Sample
from plancha.config import Config
from plancha.text.generator import Generator
from plancha.text.tokenizer import Tokenizer
from plancha.text.vocabulary import Vocabulary
from tests.support.loading import engine_on
from tests.support.models import TEMPLATE, byte_tokenizer


class ScriptedBackend:
    """Gives each step the script's next token, and its last one from then on."""

    pages, page_tokens, windows, state_pages = 4096, 32, (None,), 0

    def __init__(self, script, seconds_per_step):
        self.script = list(script)
        self.seconds_per_step = seconds_per_step
        self.tokens_computed = 0
        self.prompts = []

    def run(self, batch):
        time.sleep(self.seconds_per_step)
        self.tokens_computed += sum(len(chunk.tokens) for chunk in batch.chunks)
        self.prompts += [chunk.tokens for chunk in batch.chunks if len(chunk.tokens) > 1]
        if not batch.logits_requests:
            return []
        token = self.script.pop(0) if len(self.script) > 1 else self.script[0]
        if isinstance(token, Exception):
            raise token
        return [Sample(token, -1.0, 1, [(token, -1.0)]) for _ in batch.logits_requests]


def scripted_generator(script, seconds_per_step=0, template=TEMPLATE, tokenizer=None, **options):
    tokenizer = Tokenizer(tokenizer or byte_tokenizer())
    backend = ScriptedBackend(script, seconds_per_step)
    engine = engine_on(backend, Config.of(**options), max(259, tokenizer.size), 65536, [1])
    vocabulary = Vocabulary(tokenizer, {"bos_token": "<s>"}, template)
    return Generator(engine, vocabulary, {})
