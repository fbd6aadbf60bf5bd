"""Small models that see, and transformers' own way from pictures to their inputs."""

import base64
import io
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from PIL import Image

from plancha import SamplingParams
from tests.support.architectures import DELTA, GEMMA, GEMMA4, QWEN_VL
from tests.support.models import TINY, byte_tokenizer, write_model
from tests.support.parity import assert_scores_match

PIECES = [
    *("<image>", "<fake_token_around_image>", "<global-img>"),
    *("<|image_pad|>", "<|vision_start|>", "<|vision_end|>"),
    *("<image_soft_token>", "<start_of_image>", "<end_of_image>"),
    *("<|image|>", "<|image>", "<image|>"),
]
IDS = {piece: token for token, piece in enumerate(PIECES, byte_tokenizer().get_vocab_size())}
LAYERS = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
QWEN_TOWER = {
    "depth": 3,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_heads": 2,
    "patch_size": 4,
}
QWEN_TOWER |= {"out_hidden_size": 96, "num_position_embeddings": 25}
QWEN_IDS = {
    "image_token_id": IDS["<|image_pad|>"],
    "vision_start_token_id": IDS["<|vision_start|>"],
}
GEMMA4_TOWER = LAYERS | {"head_dim": 16, "num_key_value_heads": 2, "position_embedding_size": 256}
GEMMA4_IDS = {"image_token_id": IDS["<|image|>"]}
TWO_WAY = {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
QWEN = (
    "Qwen2VL",
    {"patch_size": 4, "size": {"shortest_edge": 64 * 16, "longest_edge": 64 * 80}} | HALVES,
    "<|vision_start|><|image_pad|><|vision_end|>",
)
GEMMA4_PROCESSOR = "Gemma4", {"max_soft_tokens": 70}, "<|image|>"
# The model's type and config, its image processor's kind and settings, and its template's word.
TOWERS = {
    "smolvlm": (
        "idefics3",
        {
            "text_config": TINY | {"architectures": ["LlamaForCausalLM"]},
            "scale_factor": 2,
            "image_token_id": IDS["<image>"],
        }
        | {"vision_config": LAYERS | {"image_size": 32, "patch_size": 4}},
        "Idefics3",
        {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}},
        "<image>",
    ),
    "qwen3_vl": (
        "qwen3_vl",
        {"text_config": QWEN_VL | {"num_hidden_layers": 3}, **QWEN_IDS}
        | {"vision_config": QWEN_TOWER | {"deepstack_visual_indexes": [0, 2]}},
        *QWEN,
    ),
    "qwen3_5": (
        "qwen3_5",
        {"text_config": TINY | DELTA, "vision_config": QWEN_TOWER, **QWEN_IDS},
        *QWEN,
    ),
    "gemma3": (
        "gemma3",
        {"text_config": TINY | GEMMA, "vision_config": LAYERS | {"image_size": 56, "patch_size": 4}}
        | {"mm_tokens_per_image": 49, "image_token_index": IDS["<image_soft_token>"]},
        "Gemma3",
        {"size": {"height": 56, "width": 56}, "image_seq_length": 49},
        "<start_of_image>",
    ),
    "gemma4": (
        "gemma4",
        {
            "text_config": TINY
            | GEMMA4
            | {"hidden_size_per_layer_input": 32, "num_kv_shared_layers": 2, "pad_token_id": 0}
        }
        | {"vision_config": GEMMA4_TOWER | {"use_clipped_linears": True}, **GEMMA4_IDS},
        *GEMMA4_PROCESSOR,
    ),
    "gemma4_two_way": (
        "gemma4",
        {"text_config": TINY | GEMMA4 | TWO_WAY, **GEMMA4_IDS}
        | {"vision_config": GEMMA4_TOWER | {"standardize": True}},
        *GEMMA4_PROCESSOR,
    ),
    "gemma4_unified": (
        "gemma4_unified",
        {
            "text_config": TINY
            | GEMMA4
            | {"use_bidirectional_attention": "vision", "sliding_window": 75},
            **GEMMA4_IDS,
        }
        | {
            "vision_config": {"mm_embed_dim": 96, "output_proj_dims": 96, "mm_posemb_size": 80},
            "audio_config": {"audio_embed_dim": 32},
        },
        "Gemma4",  # its own needs torchvision, and joins this one's patches by threes
        {"max_soft_tokens": 70, "patch_size": 48, "pooling_kernel_size": 1},
        "<|image|>",
    ),
}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ 'IMAGE' if part.type == 'image' else part.text | trim }}{% endfor %}{% endif %}"
    "</s>{% endfor %}{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


def write_seeing_model(folder, name):
    model_type, config, kind, settings, written = TOWERS[name]
    write_model(folder, model_type, adjust=_unsettle, **config)
    getattr(transformers, f"{kind}ImageProcessorPil")(**settings).save_pretrained(folder)
    (tokenizer := byte_tokenizer()).add_special_tokens(PIECES)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        chat_template=TEMPLATE.replace("IMAGE", written),
    ).save_pretrained(folder)
    return folder


def _unsettle(model):
    """Bounds are infinite at first, and the standardising is whatever the memory held."""
    for name, buffer in model.named_buffers():
        if name.endswith(("put_min", "put_max")):
            buffer.uniform_(1, 2).mul_(-1 if name.endswith("min") else 1)
        elif name.endswith(("std_bias", "std_scale")):
            buffer.uniform_(0.5, 1.5)


def picture(width=90, height=60, seed=0):
    """Blotches of colour, so that every part of it differs from every other."""
    blotches = np.random.default_rng(seed).integers(0, 256, (7, 9, 3), np.uint8)
    return Image.fromarray(blotches).resize((width, height))


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(image):
    content = image if isinstance(image, bytes) else encoded(image)
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def asking(*pieces):
    """A user's message, of texts and pictures."""
    parts = [
        {"type": "text", "text": x}
        if isinstance(x, str)
        else {"type": "image_url", "image_url": {"url": data_url(x)}}
        for x in pieces
    ]
    return [{"role": "user", "content": parts}]


def transformers_inputs(folder, name, *pieces):
    """Whole processors need torchvision for video, so their parts are put together here."""
    _, _, kind, _, written = TOWERS[name]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    processor = getattr(transformers, f"{kind}ImageProcessorPil").from_pretrained(folder)
    images = [each for each in pieces if not isinstance(each, str)]
    extra = {"return_row_col_info": True} if kind == "Idefics3" else {}
    inputs = dict(processor([images], return_tensors="pt", **extra))
    parts = [
        {"type": "text", "text": x} if isinstance(x, str) else {"type": "image"} for x in pieces
    ]
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": parts}], tokenize=False, add_generation_prompt=True
    )
    token = {"Qwen2VL": "<|image_pad|>", "Gemma3": "<image_soft_token>"}.get(kind, written)
    whole = SimpleNamespace(
        image_processor=processor,
        image_token=token,
        image_seq_len=16,
        fake_image_token="<fake_token_around_image>",
        global_image_tag="<global-img>",
        full_image_sequence=f"\n\n<start_of_image>{token * 49}<end_of_image>\n\n",
        boi_token="<|image>",
        eoi_token="<image|>",
    )
    expand = getattr(transformers, f"{kind}Processor").replace_image_token
    first, *rest = text.split(token if kind == "Qwen2VL" else written)
    text = first + "".join(expand(whole, inputs, at) + after for at, after in enumerate(rest))
    for key in ("rows", "cols", "num_crops", "num_soft_tokens_per_image"):
        inputs.pop(key, None)
    return tokenizer.encode(text, add_special_tokens=False), inputs


def assert_sees_as_transformers(llm, model, messages, prompt, inputs, new_tokens=12):
    params = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, logprobs=5)
    [result] = llm.chat(messages, params, use_tqdm=False)
    assert result.prompt_token_ids == prompt
    ids = torch.tensor([prompt + result.outputs[0].token_ids[:-1]])
    is_image = ids == model.config.image_token_id
    is_image[:, len(prompt) :] = False
    kinds = {"gemma3": "token_type_ids", "idefics3": None, "smolvlm": None}
    if key := kinds.get(model.config.model_type, "mm_token_type_ids"):
        inputs = inputs | {key: is_image.long()}
    with torch.no_grad():
        logits = model(input_ids=ids, **inputs, use_cache=False).logits[0, -new_tokens:]
    return assert_scores_match(result.outputs[0], logits.float().log_softmax(-1).numpy())
