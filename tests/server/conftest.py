import openai
import pytest

from tests.support.loading import load_generator
from tests.support.servers import serving


@pytest.fixture(scope="session")
def url(tiny_model):
    with serving(load_generator(tiny_model, max_model_len=256)) as url:
        yield url


@pytest.fixture(scope="session")
def client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)
