"""Segments as plain text, and as subtitles."""

import html
from collections.abc import Callable, Iterable, Iterator

from plancha.transcription.segments import Segment


def plain_text(segments: Iterable[Segment]) -> str:
    return "".join(each.text for each in segments).strip()


def srt(segments: Iterable[Segment]) -> str:
    return "".join(
        f"{number}\n{times.replace('.', ',')}\n{text.replace('-->', '->')}\n\n"
        for number, (times, text) in enumerate(_cues(segments), 1)
    )


def vtt(segments: Iterable[Segment]) -> str:
    cues = (f"{times}\n{html.escape(text, quote=False)}\n\n" for times, text in _cues(segments))
    return "".join(["WEBVTT\n\n", *cues])


WRITERS: dict[str, Callable[[Iterable[Segment]], str]] = {
    "text": lambda segments: f"{plain_text(segments)}\n",
    "srt": srt,
    "vtt": vtt,
}


def _cues(segments: Iterable[Segment]) -> Iterator[tuple[str, str]]:
    """An empty line would end a cue, so its text is one line."""
    for each in segments:
        yield f"{_clock(each.start)} --> {_clock(each.end)}", " ".join(each.text.split())


def _clock(seconds: float) -> str:
    whole, thousandths = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}.{thousandths:03}"
