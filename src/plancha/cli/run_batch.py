"""`plancha run-batch`."""

import asyncio
import hashlib
import logging
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from plancha.cli.offering import model_arguments, open_models, use_download_dir
from plancha.cli.options import batch_flags
from plancha.cli.other_servers import CompatibleCommand
from plancha.errors import PlanchaError
from plancha.files import user_path, write_atomically
from plancha.progress import progress

if TYPE_CHECKING:
    from plancha.server.batches.journal import Journal
    from plancha.server.batches.lines import BatchFile
    from plancha.server.models import Models

logger = logging.getLogger(__name__)

_LOG_SECONDS = 30
# Those that can change an answer, so that a batch cannot go on without them.
_DECISIVE = (
    *("auto_truncate", "chat_template", "chat_template_date", "default_chat_template_kwargs"),
    *("generation_config", "hf_overrides", "kv_budget", "kv_cache_dtype", "kv_policy"),
    *("lora_modules", "max_model_len", "override_generation_config", "pooler_config"),
    *("quantization", "reasoning_parser", "revision", "seed", "tokenizer", "tool_call_parser"),
)


@click.command("run-batch", cls=CompatibleCommand)
@click.option(
    "-i",
    "--input-file",
    required=True,
    type=user_path,
    metavar="FILE",
    help="Requests, in OpenAI's batch format.",
)
@click.option(
    "-o",
    "--output-file",
    required=True,
    type=user_path,
    metavar="FILE",
    help="Where the results go, in the same order.",
)
@click.option(
    "--max-inflight",
    type=click.IntRange(1, 4096),
    default=128,
    help="Requests that are worked on at once.",
)
@model_arguments
@batch_flags
def run_batch(
    input_file: Path,
    output_file: Path,
    max_inflight: int,
    models: tuple[str, ...],
    entries: tuple[str, ...],
    **options: Any,
) -> None:
    """Answer a file of requests with MODELS, or with those on disk that its lines name.

    If it is interrupted, the same command goes on from where it stopped.
    """
    use_download_dir(options["download_dir"])

    from plancha.server.batches.journal import Journal
    from plancha.server.batches.lines import BatchFile

    if output_file.is_dir() or output_file.resolve() == input_file.resolve():
        raise PlanchaError(f"{output_file} is a folder or the input, so name another output")
    batch = BatchFile.read(input_file)
    given = ascii((models, entries, [(name, options[name]) for name in _DECISIVE if options[name]]))
    identity = {
        "input": batch.digest,
        "models or flags": hashlib.sha256(given.encode()).hexdigest(),
    }
    path = output_file.with_name(f"{output_file.name}.partial")
    with Journal(path, identity) as journal:
        try:
            if done := len(journal):
                logger.info("Going on from %s, which has %d of %d", path, done, len(batch.lines))
            served = open_models(models, entries, options | {"disable_log_stats": True})
            asyncio.run(_answer(served, batch, journal, max_inflight))
            write_atomically(output_file, journal.results())
        finally:
            if not len(journal):  # or it would stand in the way of a command that was corrected
                path.unlink()
        path.unlink()
    logger.info(
        "Wrote %s: %d answered, %d failed",
        output_file,
        len(journal) - journal.failed,
        journal.failed,
    )


async def _answer(models: "Models", batch: "BatchFile", journal: "Journal", at_once: int) -> None:
    from plancha.server.batches import work

    logged = time.monotonic()

    def note() -> None:
        nonlocal logged
        advance(1)
        if time.monotonic() - logged > _LOG_SECONDS and not sys.stderr.isatty():
            logged = time.monotonic()
            logger.info("Done: %d of %d", len(journal), len(batch.lines))

    with progress("Answering", len(batch.lines)) as advance:
        advance(len(journal))
        async with models.running():
            await work.run_batch(models, batch, journal, at_once, note)
