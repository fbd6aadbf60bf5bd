"""Reading a checkpoint's tokenizer, chat template and special tokens."""

from collections.abc import Callable
from dataclasses import dataclass

import tokenizers

from plancha.errors import ModelError, first_line
from plancha.text.encoder_tokenizers import from_word_list
from plancha.text.gguf_tokenizer import build_tokenizer
from plancha.text.template import ChatTemplate
from plancha.text.tokenizer import Tokenizer
from plancha.weights.checkpoint import Checkpoint, FolderCheckpoint, GgufCheckpoint
from plancha.weights.settings import Settings, read_text

# Templates' names for special tokens, and GGUF's.
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}

_TEMPLATE_FILES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Tokenizer
    special_tokens: dict[str, str]
    chat_template: str | None
    tool_template: str | None = None  # for conversations that offer tools

    def template(self) -> ChatTemplate:
        return ChatTemplate(self.chat_template, self.special_tokens, self.tool_template)

    def end_tokens(self) -> set[int]:
        token = self.tokenizer.token_id(self.special_tokens.get("eos_token", ""))
        return set() if token is None else {token}


def read_vocabulary(checkpoint: Checkpoint) -> Vocabulary:
    if isinstance(checkpoint, GgufCheckpoint):
        return _from_gguf(checkpoint.metadata)
    return _from_folder(checkpoint)


def _from_gguf(metadata: Settings) -> Vocabulary:
    tokenizer = _load(metadata.origin, lambda: build_tokenizer(metadata))
    special_tokens = {
        name: tokenizer.piece(token)
        for name, role in _ROLES.items()
        for token in metadata.items(f"tokenizer.ggml.{role}_token_id", int, [])
        if 0 <= token < 1 << 31
    }
    keys = ("tokenizer.chat_template", "tokenizer.chat_template.tool_use")
    return Vocabulary(tokenizer, special_tokens, *(metadata.text(key, "") or None for key in keys))


def _from_folder(checkpoint: FolderCheckpoint) -> Vocabulary:
    config = checkpoint.settings("tokenizer_config.json")
    if not checkpoint.find("tokenizer.json") and (words := checkpoint.find("vocab.txt")):
        pieces = read_text(words).removesuffix("\n").split("\n")
        tokenizer = _load(str(words), lambda: from_word_list(pieces, config))
    else:
        path = checkpoint.require("tokenizer.json")
        tokenizer = _load(str(path), lambda: tokenizers.Tokenizer.from_str(read_text(path)))
    named = dict(config.values)
    if "added_tokens_decoder" not in config:  # older files keep them apart
        named |= checkpoint.settings("special_tokens_map.json").values
    special_tokens = {}
    for name in _ROLES:
        match named.get(name):
            case str(piece) | {"content": str(piece)}:
                special_tokens[name] = piece
    files = {name: checkpoint.find(filename) for name, filename in _TEMPLATE_FILES.items()}
    # As in transformers, templates in files replace all of those in the config.
    found = {name: read_text(file) for name, file in files.items() if file}
    if "default" not in found and "vision_config" in checkpoint.settings("config.json"):
        # Older processors keep theirs apart, and only that one has a place for images.
        own = _configured_templates(checkpoint.settings("chat_template.json"))
        found = own | found
    templates = found if "default" in found else _configured_templates(config) | found
    return Vocabulary(tokenizer, special_tokens, *map(templates.get, _TEMPLATE_FILES))


def _configured_templates(config: Settings) -> dict[str, str]:
    if not isinstance(config.values.get("chat_template"), list):
        return {"default": text} if (text := config.text("chat_template", "")) else {}
    named = (Settings(config.origin, entry) for entry in config.items("chat_template", dict))
    return {each.text("name"): each.text("template") for each in named}


def _load(origin: str, build: Callable[[], tokenizers.Tokenizer]) -> Tokenizer:
    try:
        return Tokenizer(build())
    except ModelError:
        raise
    except Exception as error:  # the library raises plain Exception
        raise ModelError(f"the tokenizer in {origin} is damaged: {first_line(error)}") from error
