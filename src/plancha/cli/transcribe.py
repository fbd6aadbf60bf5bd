"""`plancha transcribe`."""

import asyncio
import math
from collections import Counter
from contextlib import aclosing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from plancha import media
from plancha.cli.loading import load_generator
from plancha.cli.options import transcribe_flags
from plancha.errors import PlanchaError, RequestError
from plancha.files import write_atomically
from plancha.progress import progress

if TYPE_CHECKING:
    from plancha.text.generator import Generator
    from plancha.transcription.segments import Segment
    from plancha.transcription.transcription import Transcription, Wishes

_SUFFIXES = {"text": ".txt", "srt": ".srt", "vtt": ".vtt"}


@click.command()
@click.argument(
    "files", nargs=-1, required=True, type=click.Path(True, dir_okay=False, path_type=Path)
)
@click.option("--model", default="openai/whisper-small", help="A Whisper model.")
@click.option("--format", "form", type=click.Choice(list(_SUFFIXES), False), default="text")
@click.option(
    "--output-dir",
    "-o",
    type=click.Path(exists=True, file_okay=False, writable=True, path_type=Path),
    help="Write a file here for each recording, in place of printing.",
)
@click.option("--language", help="A code such as en.", show_default="detected")
@click.option("--translate", is_flag=True, help="Write in English, whatever is spoken.")
@click.option("--prompt", default="", help="Text with the names and spellings to expect.")
@transcribe_flags
def transcribe(
    files: tuple[Path, ...],
    model: str,
    form: str,
    output_dir: Path | None,
    language: str | None,
    translate: bool,
    prompt: str,
    **options: Any,
) -> None:
    """Write down what is said in recordings, as text or as subtitles."""
    media.require("av", "transcribing")
    from plancha.transcription.transcription import Wishes

    if len(files) > 1 and form != "text" and not output_dir:
        raise PlanchaError("subtitles for several recordings need --output-dir")
    name, uses = Counter(each.stem for each in files).most_common(1)[0]
    if output_dir and uses > 1:
        raise PlanchaError(f"two recordings would both be written to {name}{_SUFFIXES[form]}")
    task = "translate" if translate else "transcribe"
    wishes = Wishes(task=task, language=language, prompt=prompt, is_timed=form != "text")
    generator = load_generator(model, **options)
    if failed := asyncio.run(_write_all(generator, files, wishes, form, output_dir)):
        raise PlanchaError(f"{failed} of {len(files)} recordings could not be transcribed")


async def _write_all(
    generator: "Generator",
    files: tuple[Path, ...],
    wishes: "Wishes",
    form: str,
    folder: Path | None,
) -> int:
    """Returns how many failed. One bad file does not cost the others their turn."""
    from plancha.text.streams import Streams
    from plancha.transcription.formats import WRITERS
    from plancha.transcription.listener import Listener
    from plancha.transcription.transcription import Transcription

    listener, streams, failed = Listener(generator.require_hearing()), Streams(generator.engine), 0
    streams.start()
    try:
        for path in files:
            job = Transcription(generator, listener, streams, wishes)
            try:
                text = WRITERS[form](await _segments(job, path))
            except (RequestError, OSError) as error:
                click.echo(f"{path}: {error}", err=True)
                failed += 1
            else:
                if folder:
                    write_atomically(folder / f"{path.stem}{_SUFFIXES[form]}", text.encode())
                else:
                    click.echo(text, nl=False)
    finally:
        streams.stop()
    return failed


async def _segments(job: "Transcription", path: Path) -> list["Segment"]:
    from rich.markup import escape

    from plancha.media.audio import Recording

    segments, shown = [], 0
    with path.open("rb") as file:
        recording = Recording(file, math.inf)
        with progress(escape(path.name), math.ceil(recording.stated_seconds)) as advance:
            async with aclosing(job.run(recording.samples())) as windows:
                async for more in windows:
                    segments += more
                    advance(int(job.seconds) - shown)
                    shown = int(job.seconds)
    return segments
