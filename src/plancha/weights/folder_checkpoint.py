"""A model in Hugging Face's layout, on disk or on the Hub."""

import logging
import re
from functools import cached_property
from pathlib import Path

from plancha.errors import ModelError, brief
from plancha.weights import downloads, mlx, prequantized
from plancha.weights.folder import Folder, RemoteFolder
from plancha.weights.safetensors_file import read_safetensors
from plancha.weights.sentence_files import Stage, read_stages
from plancha.weights.settings import Settings, parse_settings
from plancha.weights.tensor import Tensor

logger = logging.getLogger(__name__)

_SMALL_FILES = re.compile(
    r"(generation_config|tokenizer|tokenizer_config|chat_template)\.json"
    r"|(chat_template|additional_chat_templates/[^/]+)\.jinja"
)
_NO_PICKLES = "(pickled .bin and .pt weights are never loaded, as they can run code)"
_INDEX = "model.safetensors.index.json"


class FolderCheckpoint:
    def __init__(self, folder: Folder) -> None:
        self.name = folder.name
        self.find = folder.find
        self._folder = folder

    @cached_property
    def config(self) -> Settings:
        """config.json, read on first use, as a folder with only a tokenizer need not have one."""
        if not self.find("config.json") and "adapter_config.json" in self._folder.files():
            raise ModelError(f"{self.name} is an adapter: give it to --lora-modules, with its base")
        config = self.settings("config.json", required=True)
        config.expect("transformers_weights", "model.safetensors", _INDEX)
        if mlx.is_mlx(quantization := _quantization(config)):
            mlx.check_mode(quantization)
        else:
            prequantized.check_method(quantization)
        return config

    def require(self, filename: str) -> Path:
        if path := self.find(filename):
            return path
        raise ModelError(f"{self.name} has no {filename}")

    def settings(self, filename: str, *, required: bool = False) -> Settings:
        path = self.require(filename) if required else self.find(filename)
        return parse_settings(f"{self.name}/{filename}", path.read_bytes() if path else b"{}")

    def generation_config(self) -> Settings:
        """The sampling defaults, from generation_config.json or, in older models, config.json."""
        has_own = self.find("generation_config.json")
        return self.settings("generation_config.json" if has_own else "config.json")

    def end_tokens(self) -> set[int]:
        sources = (self.config, self.config.section("text_config"), self.generation_config())
        return {token for source in sources for token in source.items("eos_token_id", int, [])}

    def stages(self) -> list[Stage]:
        return read_stages(self._folder)

    def stage_tensors(self, stage: Stage) -> dict[str, Tensor]:
        if not (path := self.find(f"{stage.folder}/model.safetensors")):
            raise ModelError(f"{self.name} has no {stage.folder}/model.safetensors {_NO_PICKLES}")
        return read_safetensors(path)

    def tensors(self) -> dict[str, Tensor]:
        return self._tensors

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        files = self._folder.files()
        if "hadamard_packing.json" in files:
            raise ModelError(f"{self.name} has rotated weights (hadamard_packing.json)")
        if "adapter_config.json" in files:
            logger.warning("%s also holds an adapter, which only --lora-modules applies", self.name)
        # The small files come before the weights, and no request is left to wait for the Hub.
        for file in filter(_SMALL_FILES.fullmatch, files):
            self.find(file)
        quantization = _quantization(self.settings("config.json"))
        assemble = mlx.assemble if mlx.is_mlx(quantization) else prequantized.assemble
        tensors = assemble(quantization, self._stored_tensors())
        return {mlx.usual_name(name): tensor for name, tensor in tensors.items()}

    def check_size(self, memory: int, quantization: str | None) -> None:
        """Refuse weights that would have to be downloaded, and would then not fit."""
        bits = 32 if "float32" in map(self.config.values.get, ("dtype", "torch_dtype")) else 16
        is_quantised = bool(_quantization(self.config).values)
        if isinstance(self._folder, RemoteFolder):
            downloads.check_safetensors(
                self._folder, memory, None if is_quantised else bits, quantization
            )

    def _stored_tensors(self) -> dict[str, Tensor]:
        wants_index = self.config.text("transformers_weights", "") == _INDEX
        if not wants_index and (path := self.find("model.safetensors")):
            return read_safetensors(path)
        homes = self.settings(_INDEX).section("weight_map")
        if not homes.values:
            raise ModelError(
                f"{self.name} has no model.safetensors, whole or in shards {_NO_PICKLES}"
            )
        tensors: dict[str, Tensor] = {}
        for shard in sorted({homes.text(name) for name in homes.values}):
            if Path(shard).name != shard or not shard.isprintable():
                raise ModelError(f"{self.name} lists the shard {brief(shard)}, outside its folder")
            for name, tensor in read_safetensors(self.require(shard)).items():
                if name not in tensors or homes.values.get(name) == shard:
                    tensors[name] = tensor
        return tensors


def _quantization(config: Settings) -> Settings:
    own = config.values.get("quantization")  # MLX's key
    is_mlx = isinstance(own, dict) and mlx.is_mlx(config.section("quantization"))
    return config.section("quantization" if is_mlx else "quantization_config")
