"""Reading a LoRA adapter that PEFT has saved."""

import re
from dataclasses import dataclass

from plancha.errors import MissingError, ModelError, brief
from plancha.files import user_path
from plancha.weights.folder import Folder, LocalFolder
from plancha.weights.formats import BF16, F16, F32
from plancha.weights.safetensors_file import read_safetensors
from plancha.weights.settings import Settings, parse_settings
from plancha.weights.tensor import Tensor

MAX_RANK = 512

# Each of these makes it something other than a plain low-rank update. PEFT names most variants
# use_X or X_config, so those to come are refused too.
_UNSUPPORTED = re.compile(
    r"alora_invocation_tokens|layer_replication|lora_bias|modules_to_save|target_parameters"
    r"|trainable_token_indices|use_(?!rslora$)\w+"
    r"|(?!(astra|corda|eva|loftq|lora_ga|megatron|runtime|velora)_config$)\w+_config"
)


@dataclass(frozen=True)
class Update:
    """One layer's low-rank update, which adds scale * up @ down to its matrix."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: float


def read_lora(source: str) -> dict[str, Update]:
    """The updates in a folder or a Hub repository, by the names of their layers."""
    find = _open_folder(source).find
    if not (config_path := find("adapter_config.json")):
        raise MissingError(f"there is no adapter at {brief(source, 300)}: no adapter_config.json")
    config = parse_settings(f"{source}/adapter_config.json", config_path.read_bytes())
    config.expect("peft_type", "LORA")
    config.expect("bias", "none")
    # The other ways of starting an adapter also change the base model.
    config.expect("init_lora_weights", True, False, "gaussian", "eva", "orthogonal")
    for key in filter(_UNSUPPORTED.fullmatch, config.values):
        config.expect(key, False, [], {})
    if not (weights_path := find("adapter_model.safetensors")):
        raise ModelError(f"{source} has no adapter_model.safetensors (pickles are never loaded)")

    halves: dict[str, dict[str, Tensor]] = {}
    for name, tensor in read_safetensors(weights_path).items():
        match = re.fullmatch(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight", name)
        if not match or len(tensor.shape) != 2 or tensor.format not in (F32, F16, BF16):
            raise ModelError(f"{source} has {brief(name)}, which is no LoRA matrix of a projection")
        halves.setdefault(match[1], {})[match[2]] = tensor
    if not halves:
        raise ModelError(f"{source} has no LoRA matrices")
    return {layer: _update(config, layer, pair) for layer, pair in halves.items()}


def _open_folder(source: str) -> Folder:
    path = user_path(source)
    if not path.exists():
        from plancha.weights.hub import HubFolder
        from plancha.weights.hub_address import HubAddress, is_link

        if is_link(source) or re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):
            return HubFolder(HubAddress.parse(source))
    return LocalFolder(path)


def _update(config: Settings, layer: str, pair: dict[str, Tensor]) -> Update:
    if len(pair) != 2 or pair["A"].rows != pair["B"].columns:
        raise ModelError(f"the lora_A and lora_B of {brief(layer)} do not make a pair")
    rank = pair["A"].rows
    if not 0 < rank <= MAX_RANK:
        raise ModelError(f"{brief(layer)} has rank {rank}, but the limit is {MAX_RANK}")
    # PEFT scales by the rank in the config, so there is no telling what another was meant to do.
    if "r" in config and (declared := _of_layer(config, "rank_pattern", "r", layer)) != rank:
        raise ModelError(f"{brief(layer)} has rank {rank}, but {config.origin} says {declared:g}")
    alpha = _of_layer(config, "alpha_pattern", "lora_alpha", layer)
    return Update(
        pair["A"], pair["B"], alpha / rank ** (0.5 if config.flag("use_rslora", False) else 1)
    )


def _of_layer(config: Settings, section: str, usual: str, layer: str) -> float:
    """A layer's own rank or alpha, if a pattern gives it one."""
    patterns = config.section(section)
    try:
        key = next((key for key in patterns.values if re.match(rf"(.*\.)?({key})$", layer)), None)
    except re.error as error:
        raise config.wrong(section, "keyed by regular expressions") from error
    return config.number(usual, 8) if key is None else patterns.number(key)
