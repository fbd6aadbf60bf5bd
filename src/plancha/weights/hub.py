"""A model's folder on the Hugging Face Hub, all at one commit.

The cache is preferred, so that a start needs no network and a model never changes unasked. A file
is absent only if the Hub has said so. One that merely cannot be fetched is an error.
"""

import glob
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from plancha.errors import ModelError, brief, first_line
from plancha.progress import format_bytes
from plancha.weights.folder import UnknownFileError
from plancha.weights.hub_address import HubAddress

logger = logging.getLogger(__name__)

PATIENCE_SECONDS = 3.0
_LARGE_FILE_BYTES = 32 << 20
# Few models have these, and few programs ask for them, so a whole cache may say nothing of them.
_RARE_FILES = ("additional_chat_templates/", "special_tokens_map.json")

# Hears a file's name, the bytes that have come, and its size.
on_download: ContextVar[Callable[[str, int, int], object] | None] = ContextVar(
    "on_download", default=None
)


class HubFolder:
    def __init__(self, address: HubAddress, cache: Path | None = None) -> None:
        self._cache = cache
        self._repository, self._revision = address.repository, address.revision or None
        self._prefix = address.folder and f"{address.folder}/"
        self.name = f"{self._repository}/{address.folder}".rstrip("/")
        self._unlisted_because: ModelError | None = None
        self._serves_files = False

    def files(self) -> list[str]:
        if self._listing is None:
            return self.cached_files()
        return self._within(self._listing)

    def cached_files(self) -> list[str]:
        return self._within(self._snapshot_files())

    def find(self, filename: str) -> Path | None:
        path = self._prefix + filename
        cached = hub.try_to_load_from_cache(
            self._repository, path, self._cache, revision=self._commit
        )
        if cached is not None:  # the cache also remembers some files as absent
            return Path(cached) if isinstance(cached, str) else None
        if self._listing is not None:
            return self._download(path, self._commit) if path in self._listing else None
        if self._serves_files:  # some mirrors cannot list them
            with suppress(_NoSuchFileError):
                return self._download(path, self._commit)
            return None
        if self._seems_absent(filename):
            return None
        raise UnknownFileError(
            f"the cache does not say whether {self.name} has {filename}, "
            f"so it must be opened once with the Hub in reach: {self._unlisted_because}"
        )

    def must_fetch(self, filenames: Sequence[str]) -> bool:
        return not set(filenames) <= set(self.cached_files())

    def sizes(self) -> dict[str, int]:
        return self._sizes

    def peek(self, filename: str, size: int) -> bytes:
        url = hub.hf_hub_url(self._repository, self._prefix + filename, revision=self._commit)
        headers = build_hf_headers() | {"Range": f"bytes=0-{size - 1}"}
        start, timeout = bytearray(), constants.HF_HUB_ETAG_TIMEOUT
        # The download that follows explains any fault. A server may also ignore the range.
        with (
            suppress(Exception),
            hub.get_session().stream(
                "GET", url, headers=headers, timeout=timeout, follow_redirects=True
            ) as reply,
        ):
            for piece in reply.raise_for_status().iter_bytes():
                if len(start := start + piece) >= size:
                    break
        return bytes(start)

    @cached_property
    def _sizes(self) -> dict[str, int]:
        with suppress(ModelError), self._asking("its files' sizes"):
            self._check_reachable()
            tree = hub.list_repo_tree(self._repository, recursive=True, revision=self._commit)
            sizes = {each.path: each.size for each in tree if isinstance(each, hub.RepoFile)}
            return {name: sizes[self._prefix + name] for name in self._within([*sizes])}
        return {}

    def newer_files(self) -> list[str]:
        """What the Hub has now, which may be more than it had at the cached commit."""
        with self._asking("its list of files"):
            self._check_reachable()
            return self._within(hub.list_repo_files(self._repository, revision=self._revision))

    def update(self) -> None:
        """Move to the commit that the Hub has now."""
        self._commit = self._resolve()
        self.__dict__.pop("_listing", None)

    @cached_property
    def _commit(self) -> str:
        if not self._snapshot(self._revision):
            # Of the client's calls, only a download has both a timeout and retries.
            with suppress(_NoSuchFileError):
                self._download("config.json", self._revision)
        snapshot = self._snapshot(self._revision)
        return snapshot.name if snapshot else self._resolve()

    def _resolve(self) -> str:
        with self._asking("its latest commit"):
            return hub.resolve_revision(
                self._repository, revision=self._revision, cache_dir=self._cache
            ).resolved

    @cached_property
    def _listing(self) -> list[str] | None:
        """The repository's files, or None if neither the cache nor the Hub can list them."""
        commit, cached = self._commit, self._snapshot_files()
        if listing := self._cached_listing():
            return listing
        try:
            with self._asking("its list of files"):
                self._check_reachable()
                if cached:  # a snapshot, even of a file that is already here, caches the listing
                    hub.snapshot_download(
                        self._repository,
                        revision=commit,
                        cache_dir=self._cache,
                        allow_patterns=glob.escape(cached[0]),
                        tqdm_class=_NoBar,
                    )
                return self._cached_listing() or hub.list_repo_files(
                    self._repository, revision=commit
                )
        except ModelError as error:
            if not cached:
                raise
            if not self._serves_files:
                logger.warning("Using only what is cached: %s", error)
            self._unlisted_because = error
        # Every repository has this file, and only a download of all of it takes it.
        return cached if ".gitattributes" in cached else None

    def _cached_listing(self) -> list[str] | None:
        try:
            tree = hub.get_cached_repo_tree(
                self._repository, revision=self._commit, cache_dir=self._cache
            )
        except errors.CachedRepoTreeNotFoundError:
            return None
        return [file.path for file in tree]

    def _seems_absent(self, filename: str) -> bool:
        """Whether, with no listing, a file can be skipped: it is rare, or another replaces it."""
        cached = self.cached_files()
        if filename == "model.safetensors":
            return "model.safetensors.index.json" in cached
        if filename == "chat_template.jinja" and "tokenizer_config.json" in cached:
            config = self.find("tokenizer_config.json")
            return config is not None and b'"chat_template"' in config.read_bytes()
        return filename.startswith(_RARE_FILES)

    def _snapshot(self, revision: str | None) -> Path | None:
        try:
            folder = hub.snapshot_download(
                self._repository,
                revision=revision,
                cache_dir=self._cache,
                local_files_only=True,
                ignore_patterns="*",
            )
        except errors.LocalEntryNotFoundError:
            return None
        return Path(folder)

    def _snapshot_files(self) -> list[str]:
        if not (snapshot := self._snapshot(self._commit)):
            return []
        files = (path for path in snapshot.rglob("*") if path.is_file())
        return sorted(path.relative_to(snapshot).as_posix() for path in files)

    def _within(self, paths: list[str]) -> list[str]:
        return [path.removeprefix(self._prefix) for path in paths if path.startswith(self._prefix)]

    def _check_reachable(self) -> None:
        """Find a hung Hub with a call that has a timeout, since a listing has none."""
        url = hub.hf_hub_url(self._repository, "config.json", revision=self._commit)
        try:
            hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
            self._serves_files = True
        except errors.HfHubHTTPError as error:  # a gated model can still be listed
            self._serves_files = type(error) is errors.RemoteEntryNotFoundError

    def _download(self, path: str, revision: str | None) -> Path:
        report = on_download.get()
        with self._asking(path, ", or for another process's lock on it in the cache") as notice:

            class Bar(tqdm):  # the client makes one when the bytes begin to come
                def __init__(self, *, total: int | None = None, **options: Any) -> None:
                    notice.cancel()
                    is_second = str(options.get("name")).endswith(".transfer")  # as Xet has two
                    if (total or 0) > _LARGE_FILE_BYTES and not is_second:
                        logger.info("Downloading %s (%s)", path, format_bytes(total or 0))
                    super().__init__(total=total, **options)  # type: ignore[no-untyped-call]
                    self._size, self._done = (
                        0 if is_second else total or 0,
                        options.get("initial", 0),
                    )

                def update(self, n: float | None = 1) -> Any:
                    self._done += int(n or 0)
                    if report and self._size:
                        report(path, self._done, self._size)
                    return super().update(n)

            return Path(
                hub.hf_hub_download(
                    self._repository, path, revision=revision, cache_dir=self._cache, tqdm_class=Bar
                )
            )

    @contextmanager
    def _asking(self, subject: str, other_cause: str = "") -> Iterator[threading.Timer]:
        """Around a call to the Hub: warn if it is slow, and explain why if it fails."""
        message = f"{self._repository}: waiting for the Hub to give {subject}{other_cause}"
        notice = threading.Timer(PATIENCE_SECONDS, logger.warning, ["%s", message])
        notice.start()
        try:
            yield notice
        except Exception as error:  # the client lets through those of its HTTP libraries
            raise self._explain(error, subject) from error
        finally:
            notice.cancel()

    def _explain(self, error: Exception, subject: str) -> ModelError:
        name = self._repository
        match error:
            case errors.GatedRepoError():
                return ModelError(f"{name} is gated: accept its terms on the Hub, and set HF_TOKEN")
            case errors.RevisionNotFoundError():
                if self._snapshot(self._revision):
                    return ModelError(f"{name} has lost the cached commit: run hf download {name}")
                return ModelError(f"{name} has no revision {brief(self._revision)}")
            case errors.RepositoryNotFoundError():
                return ModelError(
                    f"{name} is not a file, a folder or a model on the Hub "
                    "(if private, set HF_TOKEN)"
                )
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        # Mirrors leave out the header by which the client tells what is missing.
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if constants.is_offline_mode():
            reason = "HF_HUB_OFFLINE is set"
        else:
            reason = f"status {status}" if status else first_line(cause or error)
        kind = _NoSuchFileError if status == 404 else ModelError
        return kind(f"{name}: {subject} is not cached, and the Hub did not give it ({reason})")


class _NoSuchFileError(ModelError):
    pass


class _NoBar(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]
