"""The ways in which people name a model on the Hugging Face Hub."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath
from urllib.parse import parse_qs

from huggingface_hub import constants, errors, parse_hf_uri
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from plancha.errors import ModelError, brief


@dataclass(frozen=True)
class HubAddress:
    repository: str
    revision: str | None = None
    folder: str = ""  # within the repository
    tag: str = ""  # the end of a GGUF file's name

    @classmethod
    def parse(cls, text: str, revision: str | None = None) -> "HubAddress":
        """Parse an id or a link, either of which may end in `:TAG`."""
        if is_link(text):
            return cls._of_link(text, revision)
        repository, _, tag = text.partition(":")
        try:
            validate_repo_id(repository)
        except errors.HFValidationError as error:
            raise ModelError(f"{brief(text)} is not a file, a folder or a Hub id") from error
        return cls(repository, revision, tag=_plain_tag(tag))

    @classmethod
    def _of_link(cls, text: str, revision: str | None) -> "HubAddress":
        link, _, query = text.partition("#")[0].partition("?")
        link, tag = link.rstrip("/").replace("//www.", "//").removeprefix("www."), ""
        if tagged := re.fullmatch(r"(.*):([^:/]+)", link):
            link, tag = tagged.groups()
        try:
            uri = parse_hf_uri(link, constants.ENDPOINT)
        except ValueError as error:
            raise ModelError(
                f"{brief(text, 300)} is no link to a model, such as https://huggingface.co/ORG/NAME"
            ) from error
        if uri.type != "model":
            raise ModelError(f"{brief(text, 300)} is a link to a {uri.type}, not to a model")
        if revision and uri.revision and revision != uri.revision:
            raise ModelError(f"{text} names another revision than {brief(revision)}")

        # A repository's page keeps in its query the GGUF file that was clicked on.
        path = PurePosixPath(parse_qs(query).get("show_file_info", [uri.path_in_repo])[0])
        if path.is_absolute() or ".." in PurePosixPath(uri.revision or "", path).parts:
            raise ModelError(f"{brief(text, 300)} leads out of its repository")
        if path.suffix.lower() == ".gguf":
            path, tag = path.parent, path.name
        elif re.search(r"/(blob|raw|resolve)/", link):
            path = path.parent
        return cls(uri.id, revision or uri.revision, "/".join(path.parts), _plain_tag(tag))


def is_link(text: str) -> bool:
    return bool(re.match(r"\w+://|(www\.)?(hf|huggingface)\.co/[^/]+/", text, re.IGNORECASE))


def _plain_tag(tag: str) -> str:
    return "" if tag == "latest" else tag  # Ollama's word for no tag
