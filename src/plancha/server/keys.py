"""The file of named keys. It holds only their hashes, so it is no secret."""

import hashlib
import secrets
from collections import Counter
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from plancha.errors import PlanchaError, brief
from plancha.files import write_atomically
from plancha.weights.settings import parse_settings

FORMAT_VERSION = 1
_Count = Annotated[int, Field(ge=1, le=1 << 40)]


class Key(BaseModel):
    # A limit that is misspelt must not be passed over.
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    name: str = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.@-]{0,63}$")
    # Of its secrets, the newest last. It has two while it is being rotated.
    sha256: list[Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]] = Field(min_length=1)
    models: list[str] | None = None
    weight: float = Field(1, ge=0.001, le=1000)
    concurrency: _Count | None = None
    tokens_per_minute: _Count | None = None
    admin: bool = False


class _KeysFile(BaseModel):
    model_config = ConfigDict(extra="forbid")

    version: Literal[1]
    keys: list[Key]


def new_secret() -> str:
    """It is too random to be guessed from its hash, so that need not be slow or salted."""
    return f"sk-plancha-{secrets.token_urlsafe(32)}"


def digest(secret: bytes) -> str:
    return hashlib.sha256(secret).hexdigest()


def read_keys(path: Path) -> list[Key]:
    try:
        stored = parse_settings(str(path), path.read_bytes())
        if stored.size("version") > FORMAT_VERSION:
            raise PlanchaError(f"{path} is from a later release of Plancha")
        keys = _KeysFile.model_validate(stored.values).keys
    except OSError as error:
        raise PlanchaError(f"cannot read {path}: {error.strerror}") from error
    except ValidationError as error:
        raise PlanchaError(f"in {path}, {describe(error)}") from None
    counts = Counter(each for key in keys for each in (key.name, *key.sha256))
    if twice := [each for each, count in counts.items() if count > 1]:
        raise PlanchaError(f"{path} has {brief(twice[0])} twice")
    return keys


def write_keys(path: Path, keys: list[Key]) -> None:
    stored = _KeysFile(version=1, keys=keys).model_dump_json(indent=2, exclude_defaults=True)
    write_atomically(path, f"{stored}\n".encode(), keeps_access=True)


def describe(error: ValidationError) -> str:
    """Without the value, which could be a secret in place of its hash."""
    problem = error.errors(include_input=False)[0]
    return f"{brief('.'.join(map(str, problem['loc'])))} is wrong: {problem['msg']}"
