"""One of Piper's voices, on ONNX Runtime."""

import os
import textwrap
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from plancha import media
from plancha.errors import ModelError, RequestError, brief, first_line
from plancha.speech.phonemes import Phonemizer, sentences
from plancha.weights.formats import Floats
from plancha.weights.settings import parse_settings

_PAUSE_SECONDS = 0.2
# Digits and symbols say far more than their length, so this bounds the memory where that does not.
_MOST_PHONEMES = 500
_PEAK = 0.9
_WORKING_BYTES = 256 << 20


class Voice:
    def __init__(self, settings: Path, network: Path, threads: int) -> None:
        for module in ("av", "onnxruntime"):
            media.require(module, "a voice")
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        config = parse_settings(str(settings), settings.read_bytes())
        config.expect("phoneme_type", "espeak")
        self.sample_rate = config.section("audio").size("sample_rate")
        self.memory_bytes = 2 * network.stat().st_size + _WORKING_BYTES
        speakers, ids = config.section("speaker_id_map"), config.section("phoneme_id_map")
        self.speakers: dict[str, int] = {name: speakers.get(name, int) for name in speakers.values}
        self._ids = {phoneme: ids.items(phoneme, int) for phoneme in {*ids.values, *"^_$"}}
        self._pace = config.section("inference").number("length_scale", 1)
        self._phonemize = Phonemizer(config.section("espeak").text("voice"))

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        # Its idle threads would spin on the kernels' cores, and its arena would never shrink.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.enable_cpu_mem_arena = False
        try:
            # From bytes, a network cannot name other files.
            self._session = onnxruntime.InferenceSession(
                network.read_bytes(), options, ["CPUExecutionProvider"]
            )
            self._say("a", 1, 0)
        except Exception as error:  # the library's errors have no common base
            raise ModelError(f"{network} is not a Piper voice: {first_line(error)}") from error

    def speak(self, text: str, speed: float = 1, speaker: str | None = None) -> Iterator[Floats]:
        """A sentence at a time, each made only when it is asked for."""
        if speaker is not None and speaker not in self.speakers:
            raise RequestError(f"this voice has no speaker {brief(speaker)}", "voice")
        if not (parts := list(sentences(text))):
            raise RequestError("input has no words to say", "input")
        return self._speak(parts, speed, self.speakers.get(speaker or "", 0))

    def _speak(self, parts: list[str], speed: float, speaker: int) -> Iterator[Floats]:
        pause = int(_PAUSE_SECONDS / speed * self.sample_rate)
        for sentence in parts:
            for phonemes in textwrap.wrap(self._phonemize(sentence), _MOST_PHONEMES):
                samples = self._say(phonemes, speed, speaker)
                yield np.pad(samples * (_PEAK / max(0.01, np.abs(samples).max())), (0, pause))

    def _say(self, phonemes: str, speed: float, speaker: int) -> Floats:
        table = self._ids
        ids = [each for x in f"^{phonemes}" if x in table for each in table[x] + table["_"]]
        ids += table["$"]
        given = {
            "input": np.array([ids], np.int64),
            "input_lengths": np.array([len(ids)], np.int64),
            # The two noises are drawn inside the network, where no seed reaches, so they are off.
            "scales": np.array([0, self._pace / speed, 0], np.float32),
            "sid": np.array([speaker], np.int64),
        }
        wanted = {each.name: given[each.name] for each in self._session.get_inputs()}
        return np.asarray(self._session.run(None, wanted)[0], np.float32).ravel()
