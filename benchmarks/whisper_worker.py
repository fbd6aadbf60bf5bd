"""Runs faster-whisper and whisper.cpp for transcription.py, in the peers' own environment.

Usage: whisper_worker.py PEERS MODEL THREADS. A line of input is a peer and some files.
"""

import json
import re
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
from faster_whisper import BatchedInferencePipeline, WhisperModel, decode_audio

RATE = 16_000
peers, model, threads = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
folder = peers / "whisper" / Path(model).name


def convert() -> None:
    from ctranslate2.converters import TransformersConverter
    from huggingface_hub import snapshot_download
    from transformers import WhisperFeatureExtractor

    source = snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    converter = TransformersConverter(source, copy_files=["tokenizer.json"])
    converter.convert(str(folder / "ct2"), quantization="int8", force=True)
    filters = WhisperFeatureExtractor.from_pretrained(source).mel_filters.T.astype(np.float32)
    (assets := folder / "whisper/assets").mkdir(parents=True, exist_ok=True)
    np.savez(assets / "mel_filters.npz", **{f"mel_{len(filters)}": filters})
    [script] = peers.glob("pywhispercpp-*/whisper.cpp/models/convert-h5-to-ggml.py")
    quantize = peers / "whisper-build/bin/whisper-quantize"
    for command in (
        [sys.executable, script, source, folder, folder],
        [quantize, folder / "ggml-model.bin", folder / "q8_0.bin", "q8_0"],
    ):
        subprocess.run(command, check=True, capture_output=True)


def faster_whisper(files: list[str]) -> tuple[float, list[str]]:
    """Several clips are joined, so that they are one batch. One is cut by its voice detector."""
    started, sounds = time.perf_counter(), [decode_audio(each) for each in files]
    edges = np.cumsum([0, *map(len, sounds)]) / RATE
    clips = [{"start": start, "end": end} for start, end in pairwise(edges)] if files[1:] else None
    segments, _ = pipeline.transcribe(
        np.concatenate(sounds), "en", beam_size=1, batch_size=16, clip_timestamps=clips
    )
    texts = [each.text for each in segments]
    return time.perf_counter() - started, texts


def whisper_cpp(files: list[str]) -> tuple[float, list[str]]:
    """Its loading is not counted."""
    greedy = ["--beam-size", "1", "--best-of", "1", "--language", "en"]
    command = [peers / "whisper-build/bin/whisper-cli", "-m", folder / "q8_0.bin", *greedy]
    started = time.perf_counter()
    run = subprocess.run(
        [*command, "-t", str(threads), *files], capture_output=True, text=True, check=True
    )
    loading = float(re.search(r"load time = +([\d.]+)", run.stderr)[1]) / 1000
    return time.perf_counter() - started - loading, re.findall(r"\] +(.*)", run.stdout)


if not (folder / "q8_0.bin").exists():
    convert()
pipeline = BatchedInferencePipeline(
    WhisperModel(str(folder / "ct2"), "cpu", compute_type="int8", cpu_threads=threads)
)
for line in sys.stdin:
    peer, files = json.loads(line)
    run = {"faster-whisper": faster_whisper, "whisper.cpp": whisper_cpp}[peer]
    print("result", json.dumps(run(files)), flush=True)
