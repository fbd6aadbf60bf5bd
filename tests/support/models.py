"""Small models, written by transformers and the gguf package rather than by us."""

import json
import random
import shutil

import numpy as np
import tokenizers
import torch
import transformers
from huggingface_hub import snapshot_download

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"

SPECIAL_TOKENS = ["<s>", "</s>", "<turn>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
TINY = {
    "vocab_size": 300,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}


def download(name):
    patterns = ["*.json", "*.model", "*.safetensors", "*.txt"]
    return snapshot_download(name, allow_patterns=patterns, ignore_patterns="[!1-9]*/*")


def byte_tokenizer():
    """Three special tokens, one for each byte, and "qz". It starts every text with <s>."""
    alphabet = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "qz"]
    vocabulary = {piece: token for token, piece in enumerate(SPECIAL_TOKENS + alphabet)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("q", "z")]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 0)]
    )
    return tokenizer


def byte_ids(text):
    return byte_tokenizer().encode(text, add_special_tokens=False).ids


def random_tokens(count, seed=0, below=259):
    rng = random.Random(seed)
    return [rng.randrange(3, below) for _ in range(count)]


def randomise(model):
    """Fresh models have unit norms, zero biases and flat attention, all of which hide faults."""
    torch.manual_seed(0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):  # some heads remember for hundreds of tokens
                weight.uniform_(-6, 1)
            elif name.endswith(("conv1d.weight", "conv.conv.weight")):
                weight.normal_(0, 0.5)
            elif weight.ndim > 1 and not name.endswith("bias"):
                weight.normal_(0, 1.5 * model.config.get_text_config().hidden_size ** -0.5)
            else:
                weight.add_(0.2 * torch.randn_like(weight))
            # Its scores have no scale of their own, so a trained model's norms supply one.
            if name.endswith("k_norm.weight") and model.config.model_type.startswith("gemma4"):
                weight.mul_(len(weight) ** -0.5)
        for name, buffer in model.named_buffers():
            if name.endswith(("_bias", "layer_scalar")):
                buffer.add_(0.1 * torch.randn_like(buffer))
    return model


def _model_class(config):
    is_multimodal = hasattr(config, "vision_config")
    return getattr(
        transformers, f"AutoModelFor{'ImageTextToText' if is_multimodal else 'CausalLM'}"
    )


def write_model(
    folder, model_type="llama", dtype=torch.float32, shard_size="1GB", adjust=None, **config
):
    config = transformers.AutoConfig.for_model(
        model_type, **(config if "text_config" in config else TINY | config)
    )
    model = randomise(_model_class(config).from_config(config))
    if adjust:
        adjust(model)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer(), bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    return folder


def load_transformers(folder, dtype=torch.float32, attention="eager"):
    return (
        _model_class(transformers.AutoConfig.from_pretrained(folder))
        .from_pretrained(folder, dtype=dtype, attn_implementation=attention)
        .eval()
    )


def transformers_logprobs(model, tokens, last=0):
    """The log-probabilities that follow each token, or each of the last few."""
    with torch.no_grad():
        ids = torch.tensor([tokens], device=model.device)
        logits = model(ids, logits_to_keep=last, use_cache=False).logits[0]
    return logits.float().log_softmax(-1).cpu().numpy()


def edited_copy(model, folder, filename="config.json", **changes):
    shutil.copytree(model, folder, dirs_exist_ok=True)
    path = folder / filename
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def mean_kl(expected_logits, actual_logits):
    """Row by row, as a real vocabulary's temporaries would otherwise take gigabytes."""
    pairs = zip(map(log_softmax, expected_logits), map(log_softmax, actual_logits), strict=True)
    return np.mean([(np.exp(expected) * (expected - actual)).sum() for expected, actual in pairs])
