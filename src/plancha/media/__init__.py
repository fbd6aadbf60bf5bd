"""Recordings and pictures, from bytes to arrays. The decoders are those of the extra `media`."""

from importlib.util import find_spec

from plancha.errors import ModelError

INSTALL = "pip install 'plancha[media]'"


def require(module: str, what: str) -> None:
    if not find_spec(module):
        raise ModelError(f"{what} needs an extra: {INSTALL}")
