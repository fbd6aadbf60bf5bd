"""Plancha: fast LLM inference on CPUs, with the same answer every time.

The names here are the public Python API. So are `plancha.sampling_params` and
`plancha.lora.request`, where vLLM has some of them. Other submodules are internal and may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from plancha.engine.adapters import LoRARequest
    from plancha.engine.params import (
        BeamSearchParams,
        PoolingParams,
        RequestOutputKind,
        SamplingParams,
        StructuredOutputsParams,
    )
    from plancha.errors import ModelError, PlanchaError, RequestError
    from plancha.evals.critic import Critic, CriticAnswer
    from plancha.llm.arguments import (
        AsyncEngineArgs,
        EngineArgs,
        FlexibleArgumentParser,
        cleanup_dist_env_and_memory,
        print_embeddings,
    )
    from plancha.llm.asynchronous import AsyncLLM
    from plancha.llm.blocking import LLM
    from plancha.llm.prompts import TextPrompt, TokensPrompt
    from plancha.llm.stepping import LLMEngine
    from plancha.text.outputs import (
        BeamSearchOutput,
        ClassificationOutput,
        ClassificationRequestOutput,
        CompletionOutput,
        EmbeddingOutput,
        EmbeddingRequestOutput,
        Logprob,
        PoolingOutput,
        PoolingRequestOutput,
        RequestOutput,
        ScoringOutput,
        ScoringRequestOutput,
    )

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "BeamSearchOutput",
    "BeamSearchParams",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "Critic",
    "CriticAnswer",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "FlexibleArgumentParser",
    "LLMEngine",
    "LoRARequest",
    "Logprob",
    "ModelError",
    "PlanchaError",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "RequestError",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "cleanup_dist_env_and_memory",
    "print_embeddings",
]

_HOMES = (
    "errors",
    "engine.params",
    "text.outputs",
    "engine.adapters",
    "llm.prompts",
    "llm.arguments",
    "llm.blocking",
    "llm.asynchronous",
    "llm.stepping",
    "evals.critic",
)


def __getattr__(name: str) -> object:
    # Importing on first use keeps `plancha --help` instant.
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name in __all__:
        for home in _HOMES:
            if found := getattr(import_module(f"{__name__}.{home}"), name, None):
                return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
