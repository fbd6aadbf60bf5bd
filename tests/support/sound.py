"""Speech for the tests to listen to, and files to put it in."""

import io
import re
from functools import cache

import av
import jiwer
import numpy as np

from plancha.media.audio import Recording
from plancha.speech.names import voice_files
from plancha.speech.voice import Voice

VOICE = "en_US-ljspeech-medium"
WHISPER = "openai/whisper-tiny"
RATE = 16_000
SENTENCES = [
    "The morning train was late again, so we walked along the river.",
    "She put the kettle on and opened the kitchen window.",
    "Nobody knew where the old map had come from.",
    "Please remember to water the plants while we are away.",
    "After the storm, the children found a small boat on the beach.",
    "He wrote the letter twice before he was happy with it.",
    "The museum closes early during the winter months.",
    "We should talk about the budget at our next meeting.",
]
# Each file's container and codec.
FILES = {
    "wav": ("wav", "pcm_s16le"),
    "mp3": ("mp3", "libmp3lame"),
    "m4a": ("ipod", "aac"),
    "ogg": ("ogg", "libopus"),
    "flac": ("flac", "flac"),
    "webm": ("webm", "libopus"),
}


@cache
def voice():
    return Voice(*voice_files(VOICE, None, None), 1)


@cache
def spoken(text):
    return decoded(
        recorded(np.concatenate(list(voice().speak(text))), source_rate=voice().sample_rate)
    )


def silence(seconds):
    return np.zeros(int(seconds * RATE), np.float32)


def recorded(samples, kind="wav", rate=RATE, layout="mono", source_rate=RATE):
    container, codec = FILES[kind]
    with av.open(file := io.BytesIO(), "w", container) as output:
        stream = output.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples[None].astype(np.float32), "flt", "mono")
        frame.sample_rate = source_rate
        output.mux(stream.encode(frame) + stream.encode(None))
    return file.getvalue()


def decoded(content, max_seconds=1e9):
    return np.concatenate(list(Recording(io.BytesIO(content), max_seconds).samples()))


def words(text):
    return re.findall(r"[a-z']+", text.lower())


def word_errors(expected, actual):
    return jiwer.wer(" ".join(words(expected)), " ".join(words(actual)))
