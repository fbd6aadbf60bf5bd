"""Small encoders, written by transformers."""

import string

import torch
import transformers

from tests.support.models import TINY, randomise

_BERT = {
    key: TINY[key]
    for key in ("hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size")
} | {"num_attention_heads": 4, "max_position_embeddings": 400}
ENCODERS = {
    "bert": _BERT,
    "distilbert": {"vocab_size": 300, "dim": 96, "hidden_dim": 160, "n_layers": 2, "n_heads": 3},
    "gemma3_text": TINY
    | {"use_bidirectional_attention": True, "sliding_window": 40, "head_dim": 32, "pad_token_id": 1}
    | {"layer_types": ["sliding_attention", "full_attention"], "query_pre_attn_scalar": 32},
    "modernbert": _BERT
    | {"num_hidden_layers": 4, "local_attention": 40, "classifier_pooling": "mean"}
    | dict.fromkeys(
        ("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 1
    ),
    "mpnet": _BERT,
    "nomic_bert": _BERT,
    "roberta": _BERT | {"type_vocab_size": 1},
    "xlm-roberta": _BERT | {"hidden_size": 52, "num_attention_heads": 2},  # heads of 26
}
PIECES = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", *string.punctuation]
PIECES += [
    lead + letter for lead in ("", "##") for letter in string.ascii_lowercase + string.digits
]
TEXTS = [
    "Hello, world!",
    "a",
    "The quick brown fox jumps over the lazy dog. " * 7,
    "Crème brûlée, 42",
]


def write_encoder(folder, model_type="bert", head="", **config):
    """A head is the end of one of transformers' classes, such as ForSequenceClassification."""
    config = transformers.AutoConfig.for_model(model_type, **ENCODERS[model_type] | config)
    torch.manual_seed(0)
    randomise(getattr(transformers, f"AutoModel{head}").from_config(config)).save_pretrained(folder)
    vocabulary = {piece: token for token, piece in enumerate(PIECES)}
    transformers.BertTokenizer(vocabulary, model_max_length=398).save_pretrained(folder)
    return folder


def write_reranker(folder, **config):
    return write_encoder(folder, head="ForSequenceClassification", **{"num_labels": 1} | config)


def transformers_outputs(folder, inputs, head=""):
    """For each text or pair, its last hidden states, or with a head its logits."""
    model = getattr(transformers, f"AutoModel{head}").from_pretrained(
        folder, attn_implementation="eager"
    )
    tokenizer, results = transformers.AutoTokenizer.from_pretrained(folder), []
    for each in inputs:
        has_types = getattr(model.config, "type_vocab_size", 0) > 1
        texts = [each] if isinstance(each, str) else each
        encoded = tokenizer(*texts, return_tensors="pt", return_token_type_ids=has_types)
        with torch.no_grad():
            results.append(model(**encoded)[0][0].numpy())
    return results


def vectors(llm, texts=TEXTS, **options):
    return [each.outputs.embedding for each in llm.embed(texts, **options)]
