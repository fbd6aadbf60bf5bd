"""The models that are on this machine: in the Hub's cache, a folder, or Ollama's store."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from plancha.errors import ModelError
from plancha.files import user_path
from plancha.weights.checkpoint import Cache
from plancha.weights.downloads import QUANT_TAG, gguf_tag
from plancha.weights.gguf_families import read_family
from plancha.weights.gguf_file import gguf_models, read_architecture, split_names
from plancha.weights.settings import Settings, parse_settings

# Ollama's own, and that of its service on Linux.
_OLLAMA_STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")
_LAYER_TYPE = "application/vnd.ollama.image."
_PEEKED_BYTES = 64 << 10
# Without one of these that its repository has, a model would load and then answer differently.
_VITAL_FILES = re.compile(
    r"(generation_config|tokenizer|tokenizer_config|modules|sentence_bert_config"
    r"|config_sentence_transformers|[1-9]_\w+/config)\.json|chat_template\.jinja"
)


@dataclass(frozen=True, kw_only=True)
class LocalModel:
    name: str
    path: Path  # of its folder or its GGUF file
    files: Sequence[Path]  # of its weights
    config: Settings  # only its `model_type`, for a GGUF file
    home: str  # "hub", "folder" or "ollama"
    # What an Ollama model's Modelfile has added.
    options: Mapping[str, Any] = field(default_factory=dict)
    system: str = ""
    size: int = field(init=False)
    modified: float = field(init=False)

    def __post_init__(self) -> None:
        found = [file.stat() for file in self.files]
        object.__setattr__(self, "size", sum(each.st_size for each in found))
        object.__setattr__(self, "modified", max(each.st_mtime for each in found))

    @property
    def is_gguf(self) -> bool:
        return self.path in self.files

    @property
    def quant(self) -> str:
        """As its name or its config has it."""
        if found := QUANT_TAG.search(f"{self.name}.gguf") or QUANT_TAG.search(self.path.name):
            return found[0].upper()
        return str(self.config.values.get("dtype") or self.config.values.get("torch_dtype") or "")


def local_models(folder: str | None, cache: Cache = None) -> list[LocalModel]:
    """Those that are whole. Of two with one name, the first found stands."""
    found = [*own_models(folder), *_in_hub_cache(cache)]
    return sorted({each.name: each for each in found[::-1]}.values(), key=lambda x: x.name.lower())


def own_models(folder: str | None) -> list[LocalModel]:
    """Those that are known by a name which is no Hub id."""
    if folder and not user_path(folder).is_dir():
        raise ModelError(f"{folder} is no folder, so it cannot be the models' one")
    return [*(_in_folder(user_path(folder)) if folder else ()), *_in_ollama_stores()]


def matching(name: str, names: Iterable[str]) -> str | None:
    """Failing an exact match, case and Ollama's `:latest` do not matter."""

    def plain(text: str) -> str:
        return text.lower().removesuffix(":latest").removeprefix("hf.co/")

    alike = [each for each in names if plain(each) == plain(name)]
    return name if name in alike else next(iter(alike), None)


def _in_folder(root: Path) -> Iterator[LocalModel]:
    """Down to PUBLISHER/MODEL/FILE, as LM Studio keeps them."""
    paths = sorted(path for depth in ("*", "*/*", "*/*/*") for path in root.glob(depth))
    names = [path.relative_to(root).as_posix() for path in paths]
    for name in gguf_models(names, ""):
        stem = re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", name, flags=re.IGNORECASE)
        yield from _gguf(stem, root / name, "folder")
    for name, path in zip(names, paths, strict=True):
        if name.endswith("/config.json"):
            yield from _safetensors(name.removesuffix("/config.json"), path.parent, "folder")


def _in_hub_cache(cache: Cache) -> Iterator[LocalModel]:
    from huggingface_hub import constants, errors, get_cached_repo_tree

    root = user_path(cache or constants.HF_HUB_CACHE)
    for reference in sorted(root.glob("models--*/refs/main")):
        with suppress(OSError, ValueError):
            repository = reference.parents[1].name.removeprefix("models--").replace("--", "/")
            commit = reference.read_text().strip()
            snapshot = reference.parents[1] / "snapshots" / commit
            paths = (path for path in snapshot.rglob("*") if path.is_file())
            files = listed = [path.relative_to(snapshot).as_posix() for path in paths]
            with suppress(errors.CachedRepoTreeNotFoundError):
                tree = get_cached_repo_tree(repository, revision=commit, cache_dir=root)
                listed = [each.path for each in tree]
            for name in gguf_models(files, ""):
                yield from _gguf(f"{repository}:{gguf_tag(listed, name)}", snapshot / name, "hub")
            if set(filter(_VITAL_FILES.fullmatch, listed)) <= set(files):
                yield from _safetensors(repository, snapshot, "hub")


def _in_ollama_stores() -> Iterator[LocalModel]:
    named = os.environ.get("OLLAMA_MODELS")
    for store in map(user_path, [named] if named else _OLLAMA_STORES):
        with suppress(OSError):
            for manifest in sorted(store.glob("manifests/*/*/*/*")):
                with suppress(OSError, ModelError):
                    yield from _ollama_model(store, manifest)


def _ollama_model(store: Path, manifest: Path) -> Iterator[LocalModel]:
    host, owner, model, tag = manifest.parts[-4:]
    prefix = "" if owner == "library" else f"{owner}/" if "ollama" in host else f"{host}/{owner}/"
    blobs = {}
    for layer in parse_settings(str(manifest), manifest.read_bytes()).sections("layers"):
        if digest := re.fullmatch(r"sha256[:-](\w+)", layer.text("digest")):
            kind = layer.text("mediaType").removeprefix(_LAYER_TYPE)
            blobs[kind] = store / "blobs" / f"sha256-{digest[1]}"
    # With an adapter or messages of its own, it would not be the model that its name promises.
    if "model" in blobs and not blobs.keys() & {"adapter", "messages"}:
        options = blobs["params"].read_bytes() if "params" in blobs else b"{}"
        yield from _gguf(
            f"{prefix}{model}:{tag}",
            blobs["model"],
            "ollama",
            options=parse_settings(str(manifest), options).values,
            system=blobs["system"].read_text("utf-8", "replace") if "system" in blobs else "",
        )


def _gguf(name: str, path: Path, home: str, **more: Any) -> Iterator[LocalModel]:
    with suppress(OSError, ModelError), path.open("rb") as file:
        architecture = read_architecture(name, file.read(_PEEKED_BYTES))
        family = read_family(Settings(name, {"general.architecture": architecture}))
        config = Settings(name, family.config | {"model_type": family.model_type})
        files = [path.with_name(each) for each in split_names(path.name)]
        yield LocalModel(name=name, path=path, files=files, config=config, home=home, **more)


def _safetensors(name: str, path: Path, home: str) -> Iterator[LocalModel]:
    with suppress(OSError, ModelError):
        config = parse_settings(name, (path / "config.json").read_bytes())
        files = [path / "model.safetensors"]
        if not files[0].exists():
            index = parse_settings(name, (path / "model.safetensors.index.json").read_bytes())
            homes = index.section("weight_map")
            files = [path / shard for shard in sorted(set(map(homes.text, homes.values)))]
        if files and any((path / each).exists() for each in ("tokenizer.json", "vocab.txt")):
            yield LocalModel(name=name, path=path, files=files, config=config, home=home)
