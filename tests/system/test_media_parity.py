"""Whisper and SmolVLM on their real weights, against transformers."""

import asyncio
from contextlib import aclosing

import numpy as np
import pytest
import transformers
from matplotlib import cbook
from PIL import Image
from sklearn.datasets import load_sample_image

from plancha import LLM
from plancha.text.streams import Streams
from plancha.transcription import transcription
from plancha.transcription.listener import Listener
from plancha.transcription.transcription import Transcription, Wishes
from plancha.transcription.words import token_frames
from tests.support.loading import load_generator
from tests.support.models import download, load_transformers
from tests.support.parity import LOGPROB_TOLERANCE
from tests.support.programs import needs
from tests.support.sound import RATE, SENTENCES, silence, spoken, word_errors
from tests.support.vision import asking, assert_sees_as_transformers

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def large(*values):
    return pytest.param(*values, marks=pytest.mark.large)


def transcribe(generator, samples, **wishes):
    async def run():
        (streams := Streams(generator.engine)).start()
        job = Transcription(generator, Listener(generator.hearing), streams, Wishes(**wishes))
        async with aclosing(job.run([samples])) as windows:
            segments = [segment async for each in windows for segment in each]
        streams.stop()
        return job, segments

    return asyncio.run(run())


@needs("espeak-ng")
@pytest.mark.parametrize("size", ["tiny", large("tiny.en"), large("base"), large("small")])
def test_whisper_matches_transformers(size, monkeypatch):
    folder, frames = download(f"openai/whisper-{size}"), []
    generator = load_generator(folder)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(
        folder, attn_implementation="eager"
    )
    samples = np.concatenate([x for each in SENTENCES[:4] for x in (spoken(each), silence(0.7))])
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(folder)
    inputs = extractor(samples, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True)
    monkeypatch.setattr(
        transcription, "token_frames", lambda *x: frames.append(token_frames(*x)) or frames[-1]
    )
    for is_timed in (False, True):
        job, _ = transcribe(generator, samples, is_timed=is_timed, has_words=is_timed)
        ours = next(each.request for each in job.choices if not each.request.only)
        # Unlike `generate`'s own, this gives one window's tokens whole, with its prompt.
        theirs = model.generate(
            **inputs,
            return_timestamps=is_timed,
            return_token_timestamps=is_timed,
            force_unique_generate_call=True,
            return_dict_in_generate=True,
            output_scores=True,
        )
        assert ours.tokens == theirs["sequences"][0].tolist()
        output = ours.tokens[ours.prompt_length :]
        expected = [
            row[0].log_softmax(-1)[x].item()
            for row, x in zip(theirs["scores"], output, strict=True)
        ]
        gap = np.abs(np.subtract(ours.logprobs, expected)).max()
        print(f"whisper-{size}: {len(output)} tokens, largest gap {gap:.4f}")
        assert gap <= LOGPROB_TOLERANCE
    starts = theirs["token_timestamps"][0, ours.prompt_length :].numpy()
    assert np.quantile(np.abs(np.array(frames[0]) * 0.02 - starts[:-1]), 0.9) < 0.01


@needs("espeak-ng")
@pytest.mark.large
@pytest.mark.parametrize("quantization", [None, "q8"])
def test_whisper_small_understands_our_voice(quantization):
    generator = load_generator("openai/whisper-small", quantization=quantization)
    text = " ".join(SENTENCES)
    _, segments = transcribe(generator, spoken(text))
    print(errors := word_errors(text, "".join(each.text for each in segments)))
    assert errors < 0.05


@pytest.mark.parametrize(
    ("name", "edge"),
    [
        (SMOLVLM, 512),
        large(SMOLVLM, 2048),
        large("HuggingFaceTB/SmolVLM2-256M-Video-Instruct", 1024),
    ],
)
def test_smolvlm_matches_transformers(name, edge):
    folder, size = download(name), {"size": {"longest_edge": edge}}
    llm, model = LLM(folder, mm_processor_kwargs=size), load_transformers(folder, attention="sdpa")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    images = transformers.Idefics3ImageProcessorPil.from_pretrained(folder, **size)
    processor = transformers.Idefics3Processor(
        images, tokenizer, 64, llm._generator.template.source
    )
    with cbook.get_sample_data("grace_hopper.jpg") as file:
        photos = [Image.open(file).convert("RGB"), Image.fromarray(load_sample_image("china.jpg"))]
    for photo in photos[: 1 + (edge > 512)]:
        content = [{"type": "image"}, {"type": "text", "text": "Describe this picture."}]
        text = processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        inputs = dict(processor(text=text, images=[photo], return_tensors="pt"))
        prompt, _ = inputs.pop("input_ids")[0].tolist(), inputs.pop("attention_mask")
        print(
            assert_sees_as_transformers(
                llm, model, asking(photo, content[1]["text"]), prompt, inputs, 32
            )
        )
