"""A server's batches, which run one after another, and go on after a restart."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Coroutine, Iterable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from plancha.errors import PlanchaError, RequestError, first_line
from plancha.files import lock, write_atomically
from plancha.server.batches.journal import Journal
from plancha.server.batches.lines import BatchFile
from plancha.server.batches.records import MAX_RECORDS, Records
from plancha.server.batches.work import run_batch
from plancha.server.errors import Json, UnavailableError
from plancha.server.models import Models
from plancha.server.request_record import current

logger = logging.getLogger(__name__)

MAX_LINES = 50_000  # as at OpenAI
CONTENT = ".jsonl"
_AT_ONCE = 32
_POLL_SECONDS = 0.05
_UNFINISHED = ("validating", "in_progress", "finalizing", "cancelling")
_TIMES = (
    "in_progress",
    "finalizing",
    "completed",
    "failed",
    "expired",
    "expires",
    "cancelling",
    "cancelled",
)


class Batches:
    def __init__(self, models: Models, folder: Path) -> None:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._claim = (folder / "lock").open("a")
        except OSError as error:
            raise PlanchaError(f"cannot use --batch-dir: {first_line(error)}") from error
        self.folder, self._models = folder, models
        self.is_open, self._has_news = asyncio.Event(), asyncio.Event()
        self.users = 0  # requests that are reading or changing the folder
        self._answering: tuple[Json, asyncio.Task[None]] | None = None
        if not models.options.is_successor:
            self._open()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        holder = asyncio.create_task(self._hold())
        try:
            yield
        finally:
            holder.cancel()
            await asyncio.wait([holder])
            self._claim.close()

    def _open(self) -> None:
        lock(self._claim, self.folder)
        self.files = Records(self.folder, "file", "file-")
        self.records = Records(self.folder, "batch", "batch_")
        self.is_open.set()

    async def _hold(self) -> None:
        """From when the last server lets go of the folder, until the next needs it."""
        while not self.is_open.is_set():
            await asyncio.sleep(_POLL_SECONDS)
            with suppress(PlanchaError):
                self._open()
        worker = asyncio.create_task(self._work())
        try:
            await self._models.retired.wait()
        finally:
            worker.cancel()
            await asyncio.wait([worker])
        while self.users:
            await asyncio.sleep(_POLL_SECONDS)
        self._claim.close()

    async def add_file(
        self, name: str, purpose: str, content: Iterable[bytes], owner: str, key: str | None = None
    ) -> Json:
        key = key or self.files.new_id()
        await asyncio.to_thread(write_atomically, path := self.files.path(key, CONTENT), content)
        record: Json = {"id": key, "object": "file", "filename": name, "purpose": purpose}
        record |= {
            "bytes": path.stat().st_size,
            "created_at": int(time.time()),
            "status": "processed",
        }
        self.files.save(record, owner)
        return record

    def delete_file(self, key: str) -> None:
        self.files.get(key)
        if any(batch["input_file_id"] == key for batch in self._unfinished()):
            raise RequestError("a batch that has not finished needs that file", "file_id")
        self.files.delete(key, CONTENT)

    def create(self, fields: Json) -> Json:
        self.files.get(fields["input_file_id"])
        if len(records := self.records.by_id) >= MAX_RECORDS:
            if not (ended := [key for key in records if records[key]["status"] not in _UNFINISHED]):
                raise UnavailableError(f"there are already {MAX_RECORDS} batches waiting")
            self.records.delete(ended[0])
        record = {"id": self.records.new_id(), "object": "batch", **fields, "status": "validating"}
        record |= dict.fromkeys(
            ("errors", "output_file_id", "error_file_id", *(f"{x}_at" for x in _TIMES))
        )
        record["request_counts"] = {"total": 0, "completed": 0, "failed": 0}
        record["created_at"] = int(time.time())
        self.records.save(record, current().account.key.name)
        self._has_news.set()
        return record

    def cancel(self, key: str) -> Json:
        """The lines that were answered are kept."""
        if (record := self.records.get(key))["status"] in ("validating", "in_progress"):
            self._advance(record, "cancelling")
            if not self._answering or self._answering[0] is not record:
                if not self.records.path(key, ".journal").exists():
                    self._advance(record, "cancelled")
            else:
                self._answering[1].cancel()
        elif not record["status"].startswith("cancel"):
            raise RequestError(f"that batch is {record['status']}, so it cannot be cancelled")
        return record

    def _unfinished(self) -> list[Json]:
        return [each for each in self.records.by_id.values() if each.get("status") in _UNFINISHED]

    def _advance(self, record: Json, status: str) -> None:
        record["status"], record[f"{status}_at"] = (
            status,
            record[f"{status}_at"] or int(time.time()),
        )
        self.records.save(record, self.records.owners[record["id"]])

    async def _work(self) -> None:
        while True:
            self._has_news.clear()
            if not (waiting := self._unfinished()):
                await self._has_news.wait()
                continue
            try:
                await self._run(record := waiting[0])
            except UnavailableError:  # it goes on when the server next starts
                return
            except Exception as error:
                logger.error(
                    "%s failed: %s",
                    record["id"],
                    error,
                    exc_info=not isinstance(error, PlanchaError),
                )
                problem = {
                    "code": "batch_failed",
                    "message": first_line(error).replace(f"{self.folder}/", ""),
                }
                record["errors"] = {"object": "list", "data": [problem]}
                with suppress(PlanchaError):  # the disk may be what has failed
                    self._advance(record, "failed")

    async def _run(self, record: Json) -> None:
        source = self.files.path(record["input_file_id"], CONTENT)
        batch = await asyncio.to_thread(BatchFile.read, source, [record["endpoint"]], MAX_LINES)
        if record["status"] == "cancelled":
            return
        path, owner = self.records.path(record["id"], ".journal"), self.records.owners[record["id"]]
        path.touch()
        with await asyncio.to_thread(Journal, path, {"input": batch.digest}) as journal:

            def count() -> None:
                done = {"completed": len(journal) - journal.failed, "failed": journal.failed}
                record["request_counts"] = {"total": len(batch.lines)} | done

            count()
            if record["status"] != "cancelling":
                work = run_batch(self._models, batch, journal, _AT_ONCE, count, owner)
                await self._answer(record, work)
            if not (is_cancelled := record["status"] == "cancelling"):
                self._advance(record, "finalizing")
            for kind, total in {
                "output": len(journal) - journal.failed,
                "error": journal.failed,
            }.items():
                if total:  # named for the batch, so that a second try replaces the first's file
                    key = record[f"{kind}_file_id"] = (
                        f"file-{record['id'].removeprefix('batch_')}-{kind}"
                    )
                    results = journal.results(is_ok=kind == "output")
                    await self.add_file(
                        f"{record['id']}_{kind}.jsonl", "batch_output", results, owner, key
                    )
            self._advance(record, "cancelled" if is_cancelled else "completed")
        path.unlink()

    async def _answer(self, record: Json, work: Coroutine[Any, Any, None]) -> None:
        self._answering = record, (task := asyncio.create_task(work))
        try:
            self._advance(record, "in_progress")
            await asyncio.wait([task])
        finally:
            self._answering = None
            task.cancel()
            await asyncio.wait([task])
        if not task.cancelled():
            task.result()
