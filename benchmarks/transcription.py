"""Whisper in int8 through Plancha's HTTP, against faster-whisper and whisper.cpp, in turns.

The speech is the licence, read by three of Piper's voices. It needs the extra `dev`.
"""

import json
import re
import statistics
import subprocess
import sys
import time
import wave
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import cycle
from pathlib import Path

import click
import jiwer
import numpy as np
import openai
from compare import listening, running
from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

from plancha import topology
from plancha.speech.names import voice_files
from plancha.speech.phonemes import sentences
from plancha.speech.voice import Voice

# Transcribes some files, and returns the seconds that it took and the texts.
Transcriber = Callable[[list[Path]], tuple[float, list[str]]]

VOICES = ["en_US-ljspeech-medium", "en_US-john-medium", "en_US-kristin-medium"]
_RATE = 22_050  # of all three
_LONG_SECONDS, _CLIPS, _CLIP_SECONDS = 600, 16, (4, 12)
_REST_SECONDS = 0.3


def record(folder: Path) -> dict[str, list[Path]]:
    """Each workload's files. Beside each is its text."""
    workloads = {
        "ten minutes": [folder / "long.wav"],
        f"{_CLIPS} clips": [folder / f"{at}.wav" for at in range(_CLIPS)],
    }
    if (folder / "long.txt").exists():
        return workloads
    licence = (Path(__file__).parents[1] / "LICENSE").read_text()
    # Its clauses' numbers have no one right spelling, and the scoring drops what is bracketed.
    text = " ".join(re.sub(r"\(\w{1,3}\)|\b\d\. |\(50%\)|[()\[\]/]", " ", licence).split())
    voices = [Voice(*voice_files(name, None, None), topology.default_threads()) for name in VOICES]
    said, seconds = [], 0.0
    for voice, sentence in zip(
        cycle(voices), cycle(sentences(text[text.index('"License"') : text.index("END OF")]))
    ):
        said.append((sentence, np.concatenate(list(voice.speak(sentence.lower())))))
        if (seconds := seconds + len(said[-1][1]) / _RATE) >= _LONG_SECONDS:
            break
    short = [[each] for each in said if _CLIP_SECONDS[0] < len(each[1]) / _RATE < _CLIP_SECONDS[1]]
    [long], clips = workloads.values()
    for path, parts in [*zip(clips, short[:_CLIPS], strict=True), (long, said)]:
        with wave.open(str(path), "wb") as file:
            file.setparams((1, 2, _RATE, 0, "NONE", ""))
            file.writeframes(np.concatenate([x * 32767 for _, x in parts]).astype("<i2").tobytes())
        path.with_suffix(".txt").write_text(" ".join(sentence for sentence, _ in parts))
    return workloads


@contextmanager
def plancha(model: str) -> Iterator[Transcriber]:
    def transcribe(files: list[Path]) -> tuple[float, list[str]]:
        create = partial(client.audio.transcriptions.create, model=model, language="en")
        started = time.perf_counter()
        with ThreadPoolExecutor(len(files)) as clients:
            texts = list(clients.map(lambda file: create(file=file).text, files))
        return time.perf_counter() - started, texts

    with listening(sys.executable, "-m", "plancha", "serve", model, "-q", "q8") as (address, _):
        client = openai.OpenAI(base_url=f"http://{address}/v1", api_key="none")
        yield transcribe


def ask(worker: subprocess.Popen[str], peer: str, files: list[Path]) -> tuple[float, list[str]]:
    print(json.dumps([peer, list(map(str, files))]), file=worker.stdin, flush=True)
    answers = (line[7:] for line in worker.stdout if line.startswith("result "))
    return json.loads(next(answers, "null")) or sys.exit(f"{peer} has stopped")


def race(contestants: dict[str, Transcriber], files: list[Path], rounds: int) -> Iterator[str]:
    normalise = EnglishTextNormalizer({})
    truth = normalise(" ".join(each.with_suffix(".txt").read_text() for each in files))
    seconds, errors = {name: [] for name in contestants}, {}
    for _ in range(rounds):
        for name, transcribe in contestants.items():
            time.sleep(_REST_SECONDS)
            taken, texts = transcribe(files)
            seconds[name].append(taken)
            errors[name] = jiwer.wer(truth, normalise(" ".join(texts)))
    for name, own in seconds.items():
        ratio = statistics.median(np.divide(own, seconds["Plancha"]))
        note = "" if name == "Plancha" else f"; Plancha is {ratio:.2f}x"
        yield f"{name:15} {statistics.median(own):6.2f} s, {errors[name]:.2%} word errors{note}"


@click.command(help=__doc__)
@click.argument("peers", type=click.Path(exists=True, path_type=Path))
@click.argument("models", nargs=-1)
@click.option("--rival", "rivals", multiple=True, default=["faster-whisper", "whisper.cpp"])
@click.option("--rounds", default=3, type=click.IntRange(1))
def main(peers: Path, models: list[str], rivals: list[str], rounds: int) -> None:
    (folder := peers / "speech").mkdir(exist_ok=True)
    workloads, script = record(folder), Path(__file__).with_name("whisper_worker.py")
    for model in models or ["openai/whisper-small"]:
        command = peers / "venv/bin/python", script, peers, model, topology.default_threads()
        with ExitStack() as stack:
            worker = stack.enter_context(
                running(*command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            )
            contestants = {"Plancha": stack.enter_context(plancha(model))}
            contestants |= {name: partial(ask, worker, name) for name in rivals}
            for transcribe in contestants.values():
                transcribe([folder / "0.wav"])
            for workload, files in workloads.items():
                for line in race(contestants, files, rounds):
                    click.echo(f"{model} {workload:12} {line}")


if __name__ == "__main__":
    main()
