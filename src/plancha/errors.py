"""Errors whose one-line message is meant for the user."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any


class PlanchaError(Exception):
    """The base of Plancha's errors."""


class ModelError(PlanchaError, ValueError):
    """A model cannot be found, read, or run with the given options."""


class MissingError(ModelError):
    """There is nothing at the place that was named."""


class RequestError(PlanchaError, ValueError):
    """A request is at fault. `param` names the field, where one is to blame."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class PromptTooLongError(RequestError):
    """A prompt has `length` tokens, or at least so many, where `most` would fit."""

    def __init__(self, message: str, length: int, most: int) -> None:
        super().__init__(message, "prompt")
        self.length = length
        self.most = most


@contextmanager
def naming_index(is_list: bool) -> Iterator[Callable[[Iterable[Any]], Iterator[Any]]]:
    """Yield a way to go through a list, so that an error says which item was in hand."""
    index = None

    def numbered(items: Iterable[Any]) -> Iterator[Any]:
        nonlocal index
        for index, item in enumerate(items):  # noqa: B007
            yield item
        index = None

    try:
        yield numbered
    except RequestError as error:
        if is_list and index is not None:
            error.args = (f"{error} (at index {index})",)
        raise


def brief(value: object, limit: int = 80) -> str:
    """Quote something that a user or a file supplied, on one line of bounded length."""
    text = repr(value)
    return text if len(text) <= limit else f"{text[:limit]}..."


def first_line(error: BaseException) -> str:
    """What another library's error has to say, in one line."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300]
