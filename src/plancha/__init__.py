"""Plancha: fast LLM inference on CPUs, with the same answer every time.

The names here are the public Python API. Submodules are internal and may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from plancha.engine.adapters import LoRARequest
    from plancha.engine.params import SamplingParams, StructuredOutputsParams
    from plancha.errors import ModelError, PlanchaError, RequestError
    from plancha.evals.critic import Critic, CriticAnswer
    from plancha.llm import LLM
    from plancha.text.outputs import (
        CompletionOutput,
        EmbeddingOutput,
        EmbeddingRequestOutput,
        Logprob,
        RequestOutput,
    )

__all__ = [
    "LLM",
    "CompletionOutput",
    "Critic",
    "CriticAnswer",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "LoRARequest",
    "Logprob",
    "ModelError",
    "PlanchaError",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
]

_HOMES = ("errors", "engine.params", "text.outputs", "engine.adapters", "llm", "evals.critic")


def __getattr__(name: str) -> object:
    # Importing on first use keeps `plancha --help` instant.
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name in __all__:
        for home in _HOMES:
            if found := getattr(import_module(f"{__name__}.{home}"), name, None):
                return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
