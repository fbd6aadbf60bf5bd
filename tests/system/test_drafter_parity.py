"""EAGLE-3 and DFlash against the classes of `dflash` and `speculators`, which write their files."""

import json
import subprocess
import sys
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import safetensors.torch
import torch
from transformers import AutoConfig

from plancha import LLM, LoRARequest, ModelError, SamplingParams
from tests.support.adapters import write_adapter
from tests.support.architectures import write_architecture
from tests.support.drafters import (
    assert_same_logits,
    block_guesses,
    decoding_request,
    eager_generator,
    samples,
    stepwise_logits,
)
from tests.support.engine_checks import crowd
from tests.support.loading import load_generator
from tests.support.models import TINY, load_transformers, write_model
from tests.support.programs import BUILD

PACKAGES = ["dflash==0.1.0", "speculators==0.9.0", "loguru", "pydantic-settings", "python-dotenv"]
# They are for training, and would bring gigabytes.
UNUSED = ["datasets", "hs_connectors"]
SHAPE = TINY | {"head_dim": 32, "rope_theta": 500.0}
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True}
SECOND = {"conv_kernel_size": 3, "conv_group_size": 16, "selector_rank": 24, "selector_top_k": 5}


@pytest.fixture(scope="module")
def theirs():
    if not (home := BUILD / "drafters").exists():
        install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", home]
        subprocess.run([*install, *PACKAGES], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(home)
        patch.setenv("TORCHDYNAMO_DISABLE", "1")
        for name in UNUSED:
            patch.setitem(sys.modules, name, MagicMock())
        classes = import_module("dflash.model"), import_module("speculators.models")
    return SimpleNamespace(authors=classes[0], speculators=classes[1])


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    plain = write_model(tmp_path_factory.mktemp("llama"), num_hidden_layers=7)
    return {
        "llama": plain,
        "qwen3_5": write_architecture(tmp_path_factory.mktemp("qwen"), "qwen3_5"),
    }


def shape(model_type="qwen3", **changes):
    return AutoConfig.for_model(model_type, **SHAPE | changes, attn_implementation="eager")


def filled(drafter, target):
    torch.manual_seed(2)
    with torch.no_grad():
        for weight in drafter.parameters():
            weight.normal_(*(1, 0.2) if weight.ndim == 1 else (0, 1.5 * weight.shape[-1] ** -0.5))
        for name, weight in drafter.named_parameters():
            if "kernel_projection" in name:  # at full size, they would make attention a step
                weight.mul_(0.2)
            elif name.endswith("base_kernel"):
                weight[:, 0].add_(1)
        if hasattr(drafter, "embed_tokens"):
            drafter.embed_tokens.weight.copy_(target.get_input_embeddings().weight)
        if getattr(drafter, "use_draft_vocab", False):
            ids = torch.randperm(300)[: len(drafter.d2t)].sort().values
            drafter.d2t.copy_(ids - torch.arange(len(ids)))
            drafter.t2d[ids] = True
    return drafter.eval()


def states(target, tokens, taps):
    hidden = target(
        torch.tensor([tokens]), output_hidden_states=True, use_cache=False
    ).hidden_states
    return torch.cat([hidden[tap] for tap in taps], dim=-1)


def kept_ids(drafter):
    return drafter.t2d.numpy() if drafter.use_draft_vocab else slice(None)


def started(target, folder, **config):
    options = {"speculative_config": {"model": str(folder)} | config, "max_num_batched_tokens": 23}
    engine = eager_generator(target, **options).engine
    return engine, decoding_request(engine)


def as_eagle_s_authors_have_it(folder):
    config = json.loads((folder / "config.json").read_text())
    flat = config["transformer_layer_config"] | {"draft_vocab_size": config["draft_vocab_size"]}
    (folder / "config.json").write_text(json.dumps(flat))
    tensors = safetensors.torch.load_file(path := folder / "model.safetensors")
    own = {
        k.replace("layers.0.", "midlayer."): x.clone()
        for k, x in tensors.items()
        if "embed" not in k
    }
    safetensors.torch.save_file(own, path)


@pytest.mark.parametrize(
    ("target", "layer", "settings"),
    [
        ("llama", {"model_type": "llama"}, {}),
        ("llama", {}, {"norm_before_residual": True, "norm_before_fc": True}),
        ("llama", {"num_hidden_layers": 2}, {"draft_vocab_size": 300}),
        ("qwen3_5", {}, {"fc_norm": True, "norm_output": True}),
    ],
)
@torch.no_grad()
def test_eagle_3(theirs, targets, tmp_path, target, layer, settings):
    model, taps = load_transformers(targets[target]), [2, 1, 0] if settings else [2, 3, 4]
    config = theirs.speculators.Eagle3SpeculatorConfig(
        transformer_layer_config=shape(**{"num_hidden_layers": 1} | layer),
        **{"draft_vocab_size": 120, "eagle_aux_hidden_state_layer_ids": taps} | settings,
    )
    drafter = filled(theirs.speculators.Eagle3DraftModel(config), model)
    drafter.save_pretrained(tmp_path)
    if not settings:
        as_eagle_s_authors_have_it(tmp_path)
    engine, request = started(targets[target], tmp_path)
    tokens, drafts, logits = request.tokens, [40, 41, 42], []
    # Its step i has, at each place, the guess that follows i more of the tokens that it is given.
    drafter.lm_head.register_forward_hook(
        lambda _, given, out: logits.append(out[0, len(tokens) - 2])
    )
    given = torch.tensor([tokens[1:] + drafts])
    drafter(states(model, tokens + drafts[:-1], taps), given, torch.zeros_like(given), ttt_steps=4)
    ours = stepwise_logits(engine, request, drafts)
    assert_same_logits(ours[:, kept_ids(drafter)], torch.stack(logits).numpy())
    assert (ours > -100).sum() == 4 * config.draft_vocab_size


@pytest.mark.parametrize(
    ("target", "kind", "layer", "settings"),
    [
        ("llama", "DFlashDraftModel", {}, {}),
        ("llama", "DFlashDraftModel", SLIDING, {"target_layer_ids": [0, 6], "block_size": 5}),
        ("qwen3_5", "DFlash2DraftModel", {}, SECOND | {"target_layer_ids": [0, 1]}),
        (
            "llama",
            "DFlash2DraftModel",
            SLIDING | {"is_causal": False},
            SECOND
            | {"input_embedding_scale": 3, "output_multiplier": 2, "final_logit_softcapping": 6},
        ),
    ],
)
@torch.no_grad()
def test_dflash_as_its_authors_have_it(theirs, targets, tmp_path, target, kind, layer, settings):
    model, config = load_transformers(targets[target]), shape(sliding_window=50, **layer)
    config.num_target_layers, config.dflash_config = 7, {"mask_token_id": 299} | settings
    drafter = filled(getattr(theirs.authors, kind)(config), model)
    drafter.save_pretrained(tmp_path)
    engine, request = started(targets[target], tmp_path, method="dflash")
    *before, anchor = request.tokens
    block = torch.tensor([[anchor, *[299] * (drafter.block_size - 1)]])
    hidden = drafter(
        position_ids=torch.arange(len(before) + drafter.block_size)[None],
        noise_embedding=model.get_input_embeddings()(block)
        * settings.get("input_embedding_scale", 1),
        target_hidden=states(model, before, [each + 1 for each in drafter.target_layer_ids]),
    )[:, 1:]
    tokens, ours = block_guesses(engine, request)
    assert_same_logits(ours, (logits := drafter.compute_logits(hidden, model.lm_head)[0]).numpy())
    if kind == "DFlash2DraftModel":
        assert tokens == drafter.propose(hidden, block[:, 0], model.lm_head, 0)[0][0].tolist()
    else:
        assert tokens == logits.argmax(-1).tolist()


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("DFlash", {"draft_vocab_size": 120}),
        ("DFlash", {"draft_vocab_size": 300, "sample_from_anchor": True}),
        ("DFlash2", SECOND | {"draft_vocab_size": 300}),
    ],
)
@torch.no_grad()
def test_dflash_as_speculators_has_it(theirs, targets, tmp_path, kind, settings):
    model, taps = load_transformers(targets["llama"]), [1, 4]
    config = getattr(theirs.speculators, f"{kind}SpeculatorConfig")(
        transformer_layer_config=shape(sliding_window=400, **SLIDING),
        aux_hidden_state_layer_ids=taps,
        mask_token_id=299,
        **settings,
    )
    drafter = filled(getattr(theirs.speculators, f"{kind}DraftModel")(config), model)
    if not drafter.use_draft_vocab:
        drafter.lm_head.weight.copy_(model.lm_head.weight)
    drafter.save_pretrained(tmp_path)
    engine, request = started(targets["llama"], tmp_path)
    tokens = request.tokens + [5] * 20
    given, is_anchor = torch.tensor([tokens]), torch.arange(len(tokens))[None] == request.computed
    last = torch.zeros(1, len(tokens), 96)
    inputs = states(model, tokens, taps), given, is_anchor, last, torch.zeros_like(given)
    logits = drafter._backbone_forward(*inputs, max_anchors=1)[1][0]
    ours = block_guesses(engine, request)[1][:, kept_ids(drafter)]
    assert_same_logits(ours, logits[int(not config.sample_from_anchor) :].numpy())


@pytest.mark.parametrize("target", ["llama", "qwen3_5"])
def test_a_block_s_guesses_change_no_bit_of_any_answer(theirs, targets, tmp_path, caplog, target):
    config = shape(sliding_window=50, **SLIDING)
    config.num_target_layers = 3
    config.dflash_config = SECOND | {"mask_token_id": 299, "target_layer_ids": [0, 1]}
    filled(theirs.authors.DFlash2DraftModel(config), None).save_pretrained(tmp_path / "drafter")
    drafting = {"speculative_config": {"model": str(tmp_path / "drafter"), "quantization": "q8"}}
    engine, jobs = eager_generator(targets[target], **drafting).engine, crowd()
    assert samples(engine, jobs) == samples(load_generator(targets[target]).engine, jobs)
    assert engine.speculator.stats.drafted > 200 and "The drafter failed" not in caplog.text
    with pytest.raises(ModelError, match="is for the method dflash"):
        LLM(
            targets[target],
            speculative_config=drafting["speculative_config"] | {"method": "eagle3"},
        )
    if target == "llama":  # whose layers have the same names as the drafter's
        write_adapter(targets[target], tmp_path / "lora")
        job = {"prompts": [[5]], "sampling_params": SamplingParams(seed=1, logprobs=1)}
        job["lora_request"] = LoRARequest("a", 1, str(tmp_path / "lora"))
        ours, plain = (LLM(targets[target], **each).generate(**job) for each in (drafting, {}))
        assert ours[0].outputs == plain[0].outputs
