"""What llama-server's common flags mean here. Each has a short name and one or two long ones."""


def _by_name(table: dict[str, str]) -> dict[str, str]:
    return {name: meaning for names, meaning in table.items() for name in names.split()}


MODEL_FLAGS = ("m", "hf", "hf-repo")
RENAMED = _by_name(
    {
        "a alias": "served-model-name",
        "c ctx-size": "max-model-len",
        "chat-template-file": "chat-template",
        "chat-template-kwargs": "default-chat-template-kwargs",
        "md model-draft": "speculative-config.model",
        "min-p": "override-generation-config.min_p",
        "n n-predict": "override-generation-config.max_new_tokens",
        "np parallel": "max-num-seqs",
        "repeat-penalty": "override-generation-config.repetition_penalty",
        "ssl-cert-file": "ssl-certfile",
        "ssl-key-file": "ssl-keyfile",
        "t": "threads",
        "temp": "override-generation-config.temperature",
        "top-k": "override-generation-config.top_k",
        "top-p": "override-generation-config.top_p",
        "ub ubatch-size": "max-num-batched-tokens",
    }
)
# The value that leaves each to its default.
UNSET = _by_name({"c ctx-size": "0", "n n-predict np parallel t": "-1"})
IDLE_SWITCHES = (
    *("cb", "cont-batching", "embedding", "embeddings", "fa", "flash-attn", "jinja"),
    *("metrics", "mlock", "mmap", "rerank", "reranking"),
)
IDLE_SETTINGS = (
    *("b", "batch-size", "fa", "flash-attn", "gpu-layers", "n-gpu-layers", "ngl"),
    *("tb", "threads-batch"),
)
# These cannot be translated, so each is an error that names what to use.
REPLACED = _by_name(
    {
        "api-key-file": "--keys-file, which `plancha keys add` writes",
        "ctk ctv cache-type-k cache-type-v": "--kv-cache-dtype",
        "hff hf-file": "a model's name with its quant, as in ORG/NAME-GGUF:Q4_K_M",
        "hft hf-token": "the variable HF_TOKEN",
        "lora": "--lora-modules, with an adapter in PEFT's format",
    }
)
