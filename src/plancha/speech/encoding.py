"""Writing sound in OpenAI's formats, as it is made."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, cast

from plancha.weights.formats import Floats

_RATE = 24_000  # that OpenAI's clients assume of raw samples


class Format(NamedTuple):
    container: str
    codec: str
    media_type: str


FORMATS = {
    "mp3": Format("mp3", "libmp3lame", "audio/mpeg"),
    "opus": Format("ogg", "libopus", "audio/ogg"),
    "aac": Format("adts", "aac", "audio/aac"),
    "flac": Format("flac", "flac", "audio/flac"),
    "wav": Format("wav", "pcm_s16le", "audio/wav"),
    "pcm": Format("s16le", "pcm_s16le", "audio/pcm"),
}
# Without the first, Ogg draws a serial number. The last keeps its pages from holding sound back.
_OPTIONS = {"fflags": "+bitexact", "flush_packets": "1", "page_duration": "100000"}


class _Sink:
    """It cannot seek, so that no header is left to be filled in at the end."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []

    def write(self, content: bytes) -> int:
        self._pieces.append(bytes(content))
        return len(content)

    def take(self) -> bytes:
        content, self._pieces = b"".join(self._pieces), []
        return content


def encode(pieces: Iterable[Floats], sample_rate: int, form: Format) -> Iterator[bytes]:
    import av

    sink = _Sink()
    with av.open(sink, "w", form.container, container_options=_OPTIONS) as container:
        stream = cast(av.AudioStream, container.add_stream(form.codec, _RATE, layout="mono"))
        stream.bit_rate = 64_000
        for samples in pieces:
            frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
            frame.sample_rate = sample_rate
            container.mux(stream.encode(frame))
            yield sink.take()
        container.mux(stream.encode(None))
    yield sink.take()
