"""MTP heads that transformers' classes have written, and a view of what a drafter computes."""

import copy
import json

import numpy as np
import safetensors.torch
import torch
from transformers.modeling_layers import MtpLayer, MtpLayerHC

from plancha import SamplingParams
from plancha.engine.speculation.acceptance import AcceptanceRates, DraftToken
from plancha.engine.speculation.costs import StepCosts
from plancha.engine.speculation.source import Offer
from tests.support.architectures import write_architecture
from tests.support.loading import load_generator
from tests.support.models import load_transformers, log_softmax, random_tokens, randomise
from tests.support.speculation import FixedCosts

WITH_MTP = ["qwen3_5", "qwen3_5_moe", "qwen3_next", "qwen4_moe", "glm4_moe_lite", "deepseek_v3"]
_QWEN_NAMES = {
    "mtp_block.": "mtp.layers.0.",
    "enorm.": "mtp.pre_fc_norm_embedding.",
    "hnorm.": "mtp.pre_fc_norm_hidden.",
    "eh_proj.": "mtp.fc.",
    "e_proj.": "mtp.fc_embedding.",
    "h_proj.": "mtp.fc_hidden.",
    "post_norm.": "mtp.norm.",
    "hyper_connection_mixer.": "mtp.hyper_connection_mixer.",
}


def _as_published(name, tensor):
    """DeepSeek's layout has each expert's matrices apart."""
    home, _, role = name.partition(".experts.")
    if not role or name.startswith("mtp"):
        return {name: tensor}
    parts = (
        {"down": tensor}
        if role == "down_proj"
        else dict(zip(("gate", "up"), tensor.chunk(2, 1), strict=True))
    )
    return {
        f"{home}.experts.{at}.{part}_proj.weight": x
        for part, stack in parts.items()
        for at, x in enumerate(stack)
    }


def _last_attending(decoder):
    return max(at for at, layer in enumerate(decoder.layers) if hasattr(layer, "self_attn"))


def write_with_mtp(folder, name):
    """Returns the model and its head, whose tensors have the names that their makers publish."""
    is_qwen4 = name.startswith("qwen4")
    write_architecture(folder, name, **{"indexer_budget": 512} if is_qwen4 else {})
    model = load_transformers(folder)
    decoder, config = model.get_decoder(), copy.deepcopy(model.config.get_text_config())
    layer = decoder.layers[index := _last_attending(decoder)]
    if is_qwen4:
        config.ple_layer_ids = []
        kinds = type(layer), type(layer.self_attn.q_norm), type(decoder.hyper_connection_mixer)
        head = MtpLayerHC(config, *kinds, index)
    else:
        head = MtpLayer(config, type(layer), type(layer.input_layernorm), index)
    torch.manual_seed(1)
    for each in head.parameters():  # some are made empty
        torch.nn.init.normal_(each, 0.5, 0.2)
    names, key = _QWEN_NAMES, "mtp_num_hidden_layers"
    if not name.startswith("qwen"):
        home, key = f"model.layers.{len(decoder.layers)}.", "num_nextn_predict_layers"
        names = {"mtp_block.": home, "post_norm.": f"{home}shared_head.norm.", "": home}
    tensors = safetensors.torch.load_file(path := folder / "model.safetensors")
    for own, tensor in randomise(head).eval().state_dict().items():
        start = next(each for each in names if own.startswith(each))
        tensors |= _as_published(names[start] + own.removeprefix(start), tensor)
    safetensors.torch.save_file({name: x.clone() for name, x in tensors.items()}, path)
    path = folder / "config.json"
    whole = json.loads(path.read_text())
    whole.get("text_config", whole)[key] = 1
    path.write_text(json.dumps(whole))
    return model, head


@torch.no_grad()
def mtp_logits(model, head, tokens, drafts):
    """After the tokens, and after each draft token."""
    decoder, wide = model.get_decoder(), []
    is_wide = isinstance(head, MtpLayerHC)
    for owner in (decoder, head) if is_wide else ():
        owner.hyper_connection_mixer.register_forward_pre_hook(
            lambda _, given: wide.append(given[0])
        )
    features = decoder(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state
    features, rows = wide[-1] if is_wide else features, []
    # The head takes the masks and the angles that the model gives to a layer of its own.
    settings, layer = {}, decoder.layers[_last_attending(decoder)]
    layer.register_forward_pre_hook(lambda _, __, given: settings.update(given), with_kwargs=True)
    for count in range(len(drafts) + 1):
        decoder(ids := torch.tensor([tokens[1:] + drafts[:count]]), use_cache=False)
        given = {"position_ids": None, "cache": None} | settings
        out = head(decoder.embed_tokens(ids), features, **given)
        features = torch.cat([features, (wide[-1] if is_wide else out)[:, -1:]], dim=1)
        rows.append(model.lm_head(out[0, -1]))
    return torch.stack(rows).numpy()


def eager_generator(model, **options):
    """One whose drafter always drafts, whatever this machine's speed."""
    generator = load_generator(model, kv_cache_memory_bytes=1 << 25, **options)
    speculator = generator.engine.speculator
    speculator.costs, speculator.sources[-1].drafter.costs = FixedCosts(), StepCosts(0, 0, 0)
    return generator


def decoding_request(engine):
    """Its prompt's start came from the cache, and it has had both right and wrong guesses."""
    params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
    for seed in range(2):
        [request] = engine.prepare(random_tokens(103) + random_tokens(12, seed + 1), params)
        request.max_length += 50 * seed
        engine.add(request)
        while request.generated < 12:
            engine.step()
    assert request.cached >= 96 and engine.speculator.stats.drafted
    return request


def stepwise_logits(engine, request, drafts):
    drafter, rows = engine.speculator.sources[-1].drafter, []
    for count in range(len(drafts) + 1):
        drafter._go_on({request: [DraftToken(each, 0) for each in drafts[:count]]})
        rows.append(drafter._backend.logits[0].copy())
    return np.stack(rows)


def block_guesses(engine, request):
    """Its tokens, and their logits."""
    drafter = engine.speculator.sources[-1].drafter
    guesses = drafter.propose({request: Offer(64, AcceptanceRates(), 0, 0)})[request]
    return [each.token for each in guesses], drafter._backend.logits[: len(guesses)].copy()


def samples(engine, jobs):
    """Each job's tokens and logprobs. One more arrives in each step."""
    requests = [engine.prepare(*job)[0] for job in jobs]
    found, pending = {request: [] for request in requests}, requests.copy()
    while pending or engine.has_work:
        if pending:
            engine.add(pending.pop(0))
        for output in engine.step():
            found[output.request].append(output.sample)
    return list(found.values())


def assert_same_logits(ours, theirs):
    assert ours.shape == theirs.shape and theirs.std() > 0.5
    np.testing.assert_allclose(log_softmax(ours), log_softmax(theirs), rtol=0, atol=0.005)


def assert_has_mtp(source, model, head, **options):
    engine, drafts = eager_generator(source, **options).engine, [40, 41, 42]
    request = decoding_request(engine)
    ours = stepwise_logits(engine, request, drafts)
    assert_same_logits(ours, mtp_logits(model, head, request.tokens, drafts))
