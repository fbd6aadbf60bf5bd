import functools
import gc
import ssl
from importlib.util import find_spec

import pytest
import torch
from httpx._config import DEFAULT_TIMEOUT_CONFIG
from hypothesis import HealthCheck, settings

from tests.support import environment  # noqa: F401
from tests.support.calibration import write_calibration
from tests.support.encoders import write_encoder, write_reranker
from tests.support.models import SMALL, download, write_model
from tests.support.shaders import best_device
from tests.support.vision import write_seeing_model

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
if find_spec("triton"):  # which only Linux has
    from tests.support import interpreter

    interpreter.mend()
# Each call of httpx's makes a client, which would read every root certificate again.
ssl.create_default_context = functools.cache(ssl.create_default_context)
# A reply may take longer than its usual five seconds on a busy machine.
DEFAULT_TIMEOUT_CONFIG.read = DEFAULT_TIMEOUT_CONFIG.write = 120


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all that the libraries' imports made


@pytest.fixture(autouse=True)
def one_torch_thread():
    """Tiny models gain nothing from more, and loading the torch back end changes the number."""
    torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def own_schedules(tmp_path_factory):
    """Keeps the tests and the developer's own tuning and models apart."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PLANCHA_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("OLLAMA_MODELS", str(tmp_path_factory.mktemp("ollama")))
        patch.delenv("PLANCHA_MODELS_DIR", raising=False)
        yield


@pytest.fixture
def gpu_adapter():
    """wgpu's best. With none, the test is skipped."""
    return best_device().adapter


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A folder with a random-weight Llama. Tests that change it must copy it first."""
    return write_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_embedder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="session")
def tiny_reranker(tmp_path_factory):
    return write_reranker(tmp_path_factory.mktemp("reranker"))


@pytest.fixture(scope="session")
def tiny_seer(tmp_path_factory):
    return write_seeing_model(tmp_path_factory.mktemp("seer"), "smolvlm")


@pytest.fixture(scope="session")
def small_model():
    """The folder of the smallest real chat model."""
    return download(SMALL)


@pytest.fixture(scope="session")
def deep_model(tmp_path_factory):
    """One with enough layers for InfiniGen to pass over tokens in some."""
    return write_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=4)


@pytest.fixture(scope="session")
def deep_calibration(deep_model, tmp_path_factory):
    return write_calibration(deep_model, tmp_path_factory.mktemp("calibration") / "file")
