"""/tokenize, /detokenize and /tokenizer_info."""

from typing import Any

from pydantic import StrictInt

from plancha.errors import RequestError
from plancha.server.errors import Json
from plancha.server.protocols.prompts import render
from plancha.server.protocols.schemas import Body, Conversation
from plancha.server.service import Service


class TokenizeBody(Conversation):
    prompt: str | None = None
    messages: list[dict[str, Any]] = []  # noqa: RUF012
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body):
    tokens: list[StrictInt]


def tokenize(service: Service, body: TokenizeBody) -> Json:
    generator, is_chat = service.generator, "messages" in body.model_fields_set
    if is_chat == (body.prompt is not None):
        raise RequestError("give either prompt or messages", "prompt")
    text = render(service, body)[1] if body.prompt is None else body.prompt
    add_special = not is_chat if body.add_special_tokens is None else body.add_special_tokens
    tokens = generator.encode(text, add_special_tokens=add_special)
    pieces = list(map(generator.tokenizer.piece, tokens)) if body.return_token_strs else None
    return {
        "count": len(tokens),
        "max_model_len": generator.engine.max_model_len,
        "tokens": tokens,
        "token_strs": pieces,
    }


def detokenize(service: Service, body: DetokenizeBody) -> Json:
    generator = service.generator
    return {
        "prompt": generator.tokenizer.decode(
            generator.engine.inputs.checked_ids(body.tokens, "tokens")
        )
    }


def tokenizer_info(service: Service) -> Json:
    """The tokenizer as it is served, in the words of a tokenizer_config.json."""
    generator = service.generator
    frame = generator.tokenizer.frame
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",  # transformers' for any tokenizer.json
        **generator.vocabulary.special_tokens,
        "add_bos_token": bool(frame.before),
        "add_eos_token": bool(frame.after),
        "model_max_length": generator.engine.max_model_len,
        "chat_template": generator.template.source,
    }
