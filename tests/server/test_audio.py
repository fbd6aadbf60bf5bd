"""Transcription and speech through OpenAI's client, with real weights."""

import base64
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import httpx
import numpy as np
import openai
import pytest
from click.testing import CliRunner

from plancha.cli.transcribe import transcribe
from plancha.engine.hearing import WindowRequest
from plancha.speech.names import voice_files
from plancha.speech.phonemes import sentences
from plancha.speech.voice import Voice
from tests.support.programs import needs
from tests.support.servers import offering, wait_until
from tests.support.sound import (
    FILES,
    RATE,
    SENTENCES,
    VOICE,
    WHISPER,
    decoded,
    recorded,
    silence,
    spoken,
    voice,
    word_errors,
)

pytestmark = needs("espeak-ng")

FIRST = SENTENCES[0]


@pytest.fixture(scope="module")
def server(tiny_model):
    limits = "--max-audio-bytes", "8M", "--max-audio-seconds", "200"
    with offering(tiny_model, WHISPER, VOICE, "-q", "q8", "--threads", 1, *limits) as (url, models):
        yield url, models


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server[0]}/v1", api_key="none", max_retries=0)


def hear(client, sound, **options):
    content = sound if isinstance(sound, bytes) else recorded(sound)
    return client.audio.transcriptions.create(
        file=("blob", content), **{"model": WHISPER} | options
    )


def meeting():
    """Over a minute, with a silence that is longer than a window."""
    half = len(SENTENCES) // 2
    pieces = [piece for each in SENTENCES for piece in (spoken(each), silence(3))]
    return np.concatenate([*pieces[: 2 * half], silence(40), *pieces[2 * half :]])


@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize(("rate", "layout"), [(8000, "mono"), (48_000, "stereo")])
def test_every_kind_of_file(client, kind, rate, layout):
    assert word_errors(FIRST, hear(client, recorded(spoken(FIRST), kind, rate, layout)).text) < 0.2


def test_a_long_recording_has_its_segments_and_words_where_they_were_said(client):
    reply = hear(
        client,
        meeting(),
        response_format="verbose_json",
        timestamp_granularities=["word", "segment"],
    )
    assert reply.language == "en" and reply.duration == len(meeting()) / RATE
    assert word_errors(" ".join(SENTENCES), reply.text) < 0.08
    assert " ".join(each.word for each in reply.words) == reply.text
    assert all(a.start <= a.end <= b.start for a, b in pairwise(reply.words))
    assert all(a.start < a.end <= b.start and a.id + 1 == b.id for a, b in pairwise(reply.segments))
    start = 0
    for at, sentence in enumerate(SENTENCES):
        start, seconds = start + 40 * (at == 4), len(spoken(sentence)) / RATE
        heard = [
            each.word
            for each in reply.words
            if start - 0.3 < each.end and each.start < start + seconds
        ]
        assert word_errors(sentence, " ".join(heard)) < 0.35
        start += seconds + 3


def test_every_response_format(client):
    sound = spoken(FIRST)
    reply = hear(client, sound, model="whisper-1", language="en-US")
    assert reply.usage.seconds == -(-len(sound) // RATE)
    assert hear(client, sound, response_format="text") == f"{reply.text}\n"
    [segment] = hear(client, sound, response_format="verbose_json").segments
    cue = f"00:00:00.000 --> 00:00:{segment.end:06.3f}\n"
    assert (
        hear(client, sound, response_format="vtt") == f"WEBVTT\n\n{cue}{segment.text.strip()}\n\n"
    )
    assert (
        hear(client, sound, response_format="srt")
        == f"1\n{cue.replace('.', ',')}{segment.text.strip()}\n\n"
    )
    assert (
        word_errors(
            FIRST, client.audio.translations.create(file=recorded(sound), model=WHISPER).text
        )
        < 0.2
    )


def test_a_stream_adds_up_to_the_whole(client):
    *deltas, done = hear(client, meeting(), stream=True)
    assert len(deltas) > 1 and done.type == "transcript.text.done"
    assert "".join(each.delta for each in deltas) == done.text == hear(client, meeting()).text
    assert "".join(each.choices[0]["delta"]["content"] for each in deltas) == done.text


def test_a_prompt_teaches_a_spelling(client):
    sound, prompt = (
        spoken("Catherine called this morning."),
        "Kathryn is my sister. Kathryn lives here.",
    )
    assert "Kathryn" not in hear(client, sound).text
    assert "Kathryn" in hear(client, sound, prompt=prompt).text


def test_same_bits_alone_or_among_sixteen_clients(client):
    def timed(sentence):
        options = {"response_format": "verbose_json", "timestamp_granularities": ["word"]}
        return hear(client, spoken(sentence), **options).model_dump()

    alone = list(map(timed, SENTENCES[:4]))
    with ThreadPoolExecutor(16) as clients:
        assert list(clients.map(timed, SENTENCES[:4] * 4)) == alone * 4


def test_silence_and_noise_give_no_text(client):
    hiss = np.random.default_rng(0).normal(0, 0.03, 20 * RATE)
    click = np.concatenate([silence(3), hiss[:400] * 9, silence(3)])
    for sound in (silence(0.01), silence(65), hiss, click):
        assert (
            hear(client, sound).text
            == hear(client, sound, response_format="verbose_json").text
            == ""
        )


def test_a_loop_is_tried_again_and_is_never_passed_on(client, monkeypatch):
    accept, looping = WindowRequest.accept, {"below": 0.1}

    def stutter(request, position, sample):
        is_stuck = request.generated >= 3 and request.params.temperature < looping["below"]
        return accept(
            request, position, sample._replace(token=request.tokens[-2]) if is_stuck else sample
        )

    monkeypatch.setattr(WindowRequest, "accept", stutter)
    assert word_errors(FIRST, hear(client, spoken(FIRST)).text) < 0.2
    looping["below"] = 2
    assert len(hear(client, spoken(FIRST)[: int(1.5 * RATE)]).text.split()) <= 3


@pytest.mark.parametrize(
    ("options", "status", "complaint"),
    [
        ({"sound": b"not a sound"}, 400, "not a recording"),
        ({"sound": bytes(9 << 20)}, 413, "at most 8.0 MiB"),
        ({"sound": recorded(silence(201), "flac")}, 400, "longer than 200 seconds"),
        ({"language": "klingon"}, 400, "language must be one of af, "),
        ({"prompt": "word " * 300}, 400, "the limit is 223"),
        ({"prompt": "<|endoftext|>"}, 400, "special tokens"),
        ({"temperature": 3}, 400, "temperature"),
        ({"response_format": "diarized_json"}, 400, "response_format"),
        ({"timestamp_granularities": ["word"]}, 400, "needs the response_format verbose_json"),
        ({"stream": True, "response_format": "srt"}, 400, "stream needs"),
        ({"include": ["logprobs"]}, 400, "include is not supported"),
        ({"model": "other"}, 404, "does not exist"),
        ({"model": VOICE}, 400, "is a voice"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_transcription_is_refused(client, options, status, complaint):
    with pytest.raises(openai.APIStatusError, match=complaint) as caught:
        hear(client, **{"sound": silence(1)} | options)
    assert caught.value.status_code == status


def test_each_model_does_only_its_own_work(client, server, tiny_model):
    cards = {each.id: each.can_generate for each in client.models.list()}
    assert cards == {str(tiny_model): True, WHISPER: False, VOICE: False}
    assert client.models.retrieve(VOICE).id == VOICE
    with pytest.raises(openai.BadRequestError, match="cannot transcribe"):
        hear(client, silence(1), model=str(tiny_model))
    with pytest.raises(openai.BadRequestError, match="only transcribes"):
        client.completions.create(model=WHISPER, prompt="a")
    with pytest.raises(openai.BadRequestError, match="only transcribes"):
        client.embeddings.create(model=WHISPER, input="a")
    assert httpx.post(f"{server[0]}/v1/audio/transcriptions", json={}).status_code == 400
    assert httpx.get(f"{server[0]}/health_generate").is_success


def test_a_client_that_leaves_gives_its_windows_back(client, server):
    service = server[1].slots[1].service
    with hear(client, np.tile(meeting()[: 20 * RATE], 9), stream=True) as events:
        next(events)
    wait_until(lambda: not service.runner.admitted)
    assert len(service.listener._free) == len(service.listener.hearing.memories)
    assert not service.runner.unfinished


def say(client, text, **options):
    return client.audio.speech.create(
        **{"model": "tts-1", "voice": "alloy", "input": text} | options
    ).content


@pytest.mark.parametrize("form", ["mp3", "opus", "aac", "flac", "wav"])
def test_speech_is_understood_and_is_the_same_each_time(client, form):
    content = say(client, FIRST, response_format=form)
    assert word_errors(FIRST, hear(client, content).text) < 0.2
    assert say(client, FIRST, response_format=form, model=VOICE, voice=VOICE) == content


def test_raw_samples_events_and_speed(client):
    raw = say(client, FIRST, response_format="pcm")
    assert len(raw) / 2 / 24_000 == pytest.approx(len(spoken(FIRST)) / RATE, abs=0.01)
    lines = say(client, FIRST, response_format="pcm", stream_format="sse").split(b"\n\n")[:-1]
    *deltas, done = (json.loads(each.removeprefix(b"data: ")) for each in lines)
    assert b"".join(base64.b64decode(each["audio"]) for each in deltas) == raw
    assert done["type"] == "speech.audio.done"
    for speed in (0.5, 2):
        assert len(say(client, FIRST, response_format="pcm", speed=speed)) * speed == pytest.approx(
            len(raw), rel=0.25
        )


def test_the_samples_do_not_depend_on_the_threads():
    many = Voice(*voice_files(VOICE, None, None), 3)
    assert next(many.speak(FIRST)).tobytes() == next(voice().speak(FIRST)).tobytes()


@pytest.mark.parametrize("form", ["mp3", "opus", "wav"])
def test_the_first_sentence_arrives_before_the_second_is_made(client, monkeypatch, form):
    has_arrived, make = threading.Event(), Voice._say

    def wait_for_the_listener(self, phonemes, *rest):
        assert not made or has_arrived.wait(60)
        made.append(phonemes)
        return make(self, phonemes, *rest)

    made, least = [], 0.8 * len(say(client, FIRST, response_format=form))
    monkeypatch.setattr(Voice, "_say", wait_for_the_listener)
    options = {
        "model": VOICE,
        "voice": "",
        "input": " ".join(SENTENCES[:2]),
        "response_format": form,
    }
    with client.audio.speech.with_streaming_response.create(**options) as reply:
        content = b""
        for piece in reply.iter_bytes():
            if len(content := content + piece) > least:
                has_arrived.set()
    assert len(made) == 2 and len(decoded(content)) > 1.5 * len(spoken(FIRST))


def test_sentences_end_only_where_a_reader_would_pause():
    text = 'Dr. J. Smith paid 3.50, e.g. for tea. "Why?" Nobody knew!\n\n- One\n- Two\n...'
    assert list(sentences(text)) == [
        "Dr. J. Smith paid 3.50, e.g. for tea.",
        '"Why?"',
        "Nobody knew!",
        "- One",
        "- Two ...",
    ]
    assert max(map(len, sentences("word " * 900))) <= 300


def test_text_is_only_text_to_espeak():
    phonemize = voice()._phonemize
    assert phonemize("[[hello]] \x01 *there*") == phonemize("hello there")
    assert phonemize("--version") == phonemize("version")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"input": "..."}, "no words"),
        ({"input": "a" * 4097}, "at most 4096"),
        ({"speed": 5}, "speed"),
        ({"voice": "nobody"}, f"this server has {VOICE}"),
        ({"model": WHISPER}, "is not a voice"),
        ({"instructions": "Whisper it."}, "cannot follow instructions"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_bad_speech_is_refused(client, options, complaint):
    with pytest.raises(openai.APIStatusError, match=complaint):
        say(client, "Hello.", **options)


def test_the_command_writes_each_file_that_it_can(tmp_path):
    (good := tmp_path / "good.m4a").write_bytes(recorded(spoken(FIRST), "m4a"))
    (bad := tmp_path / "bad.wav").write_text("no sound")
    arguments = [bad, good, "--model", WHISPER, "--format", "srt", "-o", tmp_path]
    result = CliRunner().invoke(transcribe, list(map(str, arguments)))
    assert (
        "1 of 2 recordings" in str(result.exception)
        and "bad.wav: the file is damaged" in result.stderr
    )
    number, times, text = (tmp_path / "good.srt").read_text().strip().split("\n")
    assert (number, times[:16]) == ("1", "00:00:00,000 -->") and word_errors(FIRST, text) < 0.2
    assert not (tmp_path / "bad.srt").exists()


def test_the_example_answers_aloud_from_one_process(small_model, tmp_path):
    script = Path(__file__).parents[2] / "examples/spoken_answer.py"
    with offering(small_model, "sentence-transformers/all-MiniLM-L6-v2", WHISPER, VOICE) as (
        url,
        _,
    ):
        environment = os.environ | {"OPENAI_BASE_URL": f"{url}/v1"}
        command = [sys.executable, script, tmp_path / "answer.mp3"]
        heard, said = subprocess.check_output(command, env=environment, text=True).split("\nSaid:")
    assert "bicycle" in heard and "basement" in said
    assert len(decoded((tmp_path / "answer.mp3").read_bytes())) > RATE
