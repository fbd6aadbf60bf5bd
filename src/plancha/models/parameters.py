"""Handing a checkpoint's tensors to a model, checked against what its config implies."""

import logging
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import cast

import numpy as np

from plancha.errors import ModelError, brief
from plancha.graph.layers import Linear, Norm
from plancha.models.smoothing import smooth
from plancha.weights.checkpoint import Checkpoint
from plancha.weights.formats import FORMATS, Floats
from plancha.weights.quantize import METHODS, check_unquantised, quantize
from plancha.weights.tensor import Tensor
from plancha.weights.vision_files import VisionFiles

logger = logging.getLogger(__name__)

# Buffers that old checkpoints saved, although they follow from the config.
_DERIVED = re.compile(
    r"rotary_emb\.((original_)?inv_freq|cos_cached|sin_cached)$|\.attn\.(masked_)?bias$"
)
# Parts that read the language model's states or feed it images, and leave its text as it is.
_SIDE_PARTS = re.compile(
    r"(model\.)?(v_head|value_head|multiple_choice_head|medusa_head|mtp|mtp_layers"
    r"|vision_tower|vision_model|visual|multi_modal_projector|mm_projector|connector"
    r"|audio_tower|embed_audio|embed_vision|vision_embedder)\."
)
_WRAPPER = re.compile(r"language_model\.|(?<=^model\.)text_model\.")


class Parameters:
    def __init__(
        self, checkpoint: Checkpoint | VisionFiles, quantization: str | None, needs_head: bool
    ) -> None:
        if quantization is not None and quantization not in METHODS:
            raise ModelError(
                f"quantization must be one of {', '.join(METHODS)}, not {brief(quantization)}"
            )
        self._checkpoint = checkpoint
        self._quantization = quantization
        self._needs_head = needs_head
        self._fused: dict[str, tuple[str, Sequence[int], int]] = {}
        self._rescaled: set[str] = set()

    @cached_property
    def _unused(self) -> dict[str, Tensor]:
        # Lazy, so that a config can be refused before its weights are downloaded.
        stored = self._checkpoint.tensors()
        tensors = {_WRAPPER.sub("", name): each for name, each in stored.items()}
        if len(tensors) < len(stored):
            raise self.error("has the same tensor both within its language_model and outside it")
        return tensors

    def __contains__(self, name: str) -> bool:
        return name in self._unused

    def tensor(self, name: str, *shape: int) -> Tensor:
        if name not in self._unused:
            raise self.error(f"has no tensor {name}")
        tensor = self._unused.pop(name)
        if tensor.shape != shape:
            raise self.error(
                f"gives {name} the shape {brief(tensor.shape)}, but the config implies {shape}"
            )
        if tensor.format not in FORMATS.values():
            raise self.error(f"gives {name} the unsupported type {tensor.format.name}")
        return tensor

    def values(self, name: str, *shape: int) -> Floats:
        """A small tensor. Files differ in their axes of length 1, and in how they fold a vector."""
        stored = self.shape(name)
        is_folded = len(shape) == 1 and math.prod(stored) == shape[0]
        fits = is_folded or [size for size in stored if size != 1] == [s for s in shape if s != 1]
        return self.tensor(name, *stored if fits else shape).values().reshape(shape)

    def integers(self, name: str, count: int) -> list[int]:
        tensor = self._unused.pop(name, None)
        if not tensor or (tensor.shape, tensor.format.name) != ((count,), "I64"):
            raise self.error(f"does not have {name} as {count} integers")
        return list(map(int, tensor.read(0, 1)[0]))

    def shape(self, name: str) -> tuple[int, ...]:
        return self._unused[name].shape if name in self else ()

    def matrix(self, name: str, rows: int, columns: int, *, is_vocabulary: bool = False) -> Tensor:
        tensor = self.tensor(f"{name}.weight", rows, columns)
        if self._quantization:
            return quantize(tensor, self._quantization, is_vocabulary=is_vocabulary)
        return tensor

    def bias(self, name: str, outputs: int) -> Tensor | None:
        return self.tensor(f"{name}.bias", outputs) if f"{name}.bias" in self else None

    def linear(self, name: str, outputs: int, inputs: int) -> Linear:
        matrix = self.matrix(name, outputs, inputs)
        return Linear(
            matrix, self.bias(name, outputs), name, self._fused.get(name), name in self._rescaled
        )

    def smoothed(self, norm: Norm, *names: str) -> Norm:
        """The norm to put before those of these layers that exist. Quantising changes it."""
        found = [name for name in names if f"{name}.weight" in self]
        if not (self._quantization and found):
            return norm
        layers = []
        for name in found:
            rows = max(1, self._unused[f"{name}.weight"].rows)
            layers.append(
                (self.tensor(f"{name}.weight", rows, norm.weight.columns), self.bias(name, rows))
            )
            check_unquantised(layers[-1][0])
        norm, layers = smooth(norm, layers)
        for name, (weight, bias) in zip(found, layers, strict=True):
            self.put(f"{name}.weight", weight)
            self.put(f"{name}.bias", cast(Tensor, bias))
        self._rescaled.update(names)
        return norm

    def exact_linear(self, name: str, outputs: int, inputs: int) -> Linear:
        """One that is never quantised, as it is tiny and an error in it does much harm."""
        weight = f"{name}.weight"
        if outputs == 1 and self.shape(weight) == (inputs,):
            self.put(weight, replace(self._unused.pop(weight), shape=(1, inputs)))
        matrix = self.tensor(weight, outputs, inputs)
        return Linear(matrix, self.bias(name, outputs), name, self._fused.get(name))

    def vocabulary(
        self, name: str, rows: int, columns: int, *, tied: bool
    ) -> tuple[Tensor, Linear]:
        """The embedding and the head.

        As in transformers, a tie shares the one that is stored, but keeps two that differ apart.
        """
        table, head = f"{name}.weight", "lm_head.weight"
        if tied and head in self and table not in self:
            self._unused[table] = self._unused.pop(head)
        if not self._needs_head:
            tied = True
        elif tied and head in self:
            stored = self._unused[head] = self.tensor(head, rows, columns)
            self._unused[table] = self.tensor(table, rows, columns)
            if not (tied := stored.equals(self._unused[table])):
                logger.warning("lm_head differs from the embedding, so they are not tied")

        embedding = self.matrix(name, rows, columns, is_vocabulary=True)
        if embedding.column_order is not None:
            raise self.error(f"has reordered the columns of {name}, which is not supported")
        if tied:
            self._unused.pop(head, None)
        matrix = embedding if tied else self.matrix("lm_head", rows, columns, is_vocabulary=True)
        return embedding, Linear(matrix, name="lm_head")

    def rename(self, new_name: Callable[[str], str]) -> None:
        old, self._unused = self._unused, {}
        for name, tensor in old.items():
            self.put(new_name(name), tensor)

    def move(self, old: str, new: str) -> None:
        """Change the start of those names that have it."""
        for name in [each for each in self._unused if each.startswith(old)]:
            self.put(new + name.removeprefix(old), self._unused.pop(name))

    def ignore(self, pattern: str) -> None:
        """Drop the tensors whose names start with a match."""
        self._unused = {n: each for n, each in self._unused.items() if not re.match(pattern, n)}

    def flatten(self, name: str, shape: tuple[int, ...], *axes: int) -> None:
        """Make a matrix of a convolution's weight, with its other axes in this order."""
        self.put(f"{name}.weight", self.tensor(f"{name}.weight", *shape).flattened(*axes))

    def transpose(self, name: str) -> None:
        if name in self:
            self._unused[name] = self._unused[name].transposed()

    def unfuse(self, name: str, parts: Mapping[str, Sequence[int]], inputs: int) -> None:
        """Deal out a fused projection's outputs to the layers that it stands for."""
        outputs = sum(map(len, parts.values()))
        for part, rows in parts.items():
            self._fused.setdefault(
                part, (name, rows if isinstance(rows, range) else tuple(rows), outputs)
            )
        for suffix, shape in ((".weight", (outputs, inputs)), (".bias", (outputs,))):
            if name + suffix in self:
                fused = self.tensor(name + suffix, *shape)
                for part, rows in parts.items():
                    self.put(part + suffix, fused.take(np.array(rows)))

    def unstack(
        self, name: str, count: int, name_of: Callable[[int], str], *, transposed: bool = False
    ) -> None:
        """Split a tensor that holds a matrix or vector for each expert, if there is one."""
        if not (stack := self._unused.pop(name, None)):
            return
        if len(stack.shape) < 2 or stack.shape[0] != count or not stack.nbytes:
            raise self.error(
                f"gives {name} the shape {brief(stack.shape)}, but has {count} experts"
            )
        for index in range(count):
            item = stack.item(index)
            self.put(name_of(index), item.transposed() if transposed else item)

    def join_shards(self, name: str, columns: int) -> None:
        """Make one matrix of `name.shard_0` and those that follow it, if it is stored so."""
        parts: list[Tensor] = []
        while shape := self.shape(part := f"{name}.shard_{len(parts)}.weight"):
            parts.append(self.tensor(part, shape[0], columns))
        if len({part.format for part in parts}) > 1:
            raise self.error(f"gives the shards of {name} different types")
        if parts:
            self.put(f"{name}.weight", Tensor.joining(parts))

    def check_all_used(self) -> None:
        for name in self._unused:
            if not (_DERIVED.search(name) or _SIDE_PARTS.match(name)):
                raise self.error(
                    f"has the tensor {brief(name)}, for which its architecture has no place"
                )

    def error(self, complaint: str) -> ModelError:
        return ModelError(f"{self._checkpoint.name} {complaint}")

    def put(self, name: str, tensor: Tensor) -> None:
        if name in self:
            raise self.error(f"has two tensors that stand for {brief(name)}")
        self._unused[name] = tensor
