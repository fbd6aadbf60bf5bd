"""Answering a batch's lines, through the same protocols as live requests."""

import asyncio
import hashlib
import json
import logging
from collections.abc import Callable

from plancha.engine.scheduler import BACKGROUND
from plancha.errors import PlanchaError, RequestError
from plancha.server.batches.journal import Journal
from plancha.server.batches.lines import BatchFile, Line
from plancha.server.errors import Json, RateLimitError, UnavailableError, openai_error
from plancha.server.models import Models
from plancha.server.posts import find_model, prepare
from plancha.server.protocols.reply import Reply
from plancha.server.request_record import RequestRecord, current
from plancha.server.wire import whole_response

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_RETRY_SECONDS = 1


async def run_batch(
    models: Models,
    batch: BatchFile,
    journal: Journal,
    at_once: int,
    on_result: Callable[[], object],
    owner: str = "",
) -> None:
    """Answer the lines that have no result yet. While there is live traffic, one at a time."""
    lines, running = (line for line in batch.lines if line.number not in journal), 0

    async def work() -> None:
        nonlocal running
        while True:
            while models.live and running:
                await asyncio.sleep(_POLL_SECONDS)
            if not (line := next(lines, None)):
                return
            running += 1
            result, is_ok = await _result(models, batch, line, owner)
            running -= 1
            journal.add(line.number, result, is_ok=is_ok)
            on_result()
            await asyncio.sleep(0)  # a line that is refused awaits nothing

    workers = [asyncio.create_task(work()) for _ in range(at_once)]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
        await asyncio.wait(workers)


async def _result(models: Models, batch: BatchFile, line: Line, owner: str) -> tuple[bytes, bool]:
    name, status, problem = f"{batch.digest[:16]}-{line.number}", 200, None
    while True:
        record = RequestRecord("BATCH", id=name).begin()
        try:
            record.account = models.accounts.named(owner)
            body = await _answer(models, line, name)
            record.status, record.is_complete = 200, True
            break
        except Exception as error:
            if trouble := models.trouble:  # which is no fault of the line's
                raise UnavailableError(trouble) from error
            status, content = openai_error(error)
            if status == 500 and not isinstance(error, PlanchaError):
                logger.exception("Line %d of a batch failed", line.number)
            if status != 503 and not (isinstance(error, RateLimitError) and error.seconds):
                record.fail(error)
                problem = {"code": content["error"]["type"], "message": content["error"]["message"]}
                body = json.dumps(content).encode()
                break
        status = 200
        await asyncio.sleep(_RETRY_SECONDS)
    models.reporter.report(record)
    fields: Json = {"id": f"batch_req_{name}", "custom_id": line.custom_id, "error": problem}
    fields["response"] = {"status_code": status, "request_id": name, "body": 0}
    # The body is JSON already, and may be large.
    return json.dumps(fields).removesuffix("0}}").encode() + body + b"}}", problem is None


async def _answer(models: Models, line: Line, name: str) -> bytes:
    path, values = await models.aside(line.request)
    current().path = path
    slot, _ = await find_model(models, path, values)
    values |= {"request_id": values.get("request_id") or name, "priority": 0}
    if values.get("seed") in (None, -1):  # so that an interruption changes no answer
        basis = ascii((slot.offer.config.scheduler.seed, line.custom_id)).encode()
        values["seed"] = int.from_bytes(hashlib.sha256(basis).digest()[:7])
    async with models.use(slot, is_live=False) as service:
        reply = await models.aside(prepare, service, path, values)
        assert isinstance(reply, Reply)
        for choice in reply.choices:
            choice.request.priority = BACKGROUND
        if reply.places > (limit := service.options.max_num_queued_reqs):  # so waiting is no use
            raise RequestError(f"it has more than the {limit} sequences that the queue holds")
        with service.runner.admit(reply.choices, reply.places):
            if (response := await whole_response(reply)).media_type != "application/json":
                raise RequestError("a batch's replies must be JSON", "encoding_format")
    return bytes(response.body)
