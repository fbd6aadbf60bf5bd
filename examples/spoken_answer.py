"""A spoken question, answered aloud from a few notes, all by one process.

    plancha serve HuggingFaceTB/SmolLM2-360M-Instruct sentence-transformers/all-MiniLM-L6-v2 \\
        openai/whisper-base en_US-ljspeech-medium
    python examples/spoken_answer.py answer.mp3 question.m4a

With no recording, the server's own voice asks a question.
"""

import os
import sys
from pathlib import Path

import numpy as np
from openai import OpenAI

NOTES = [
    "The office opens at eight in the morning, and closes at six.",
    "Bicycles are kept in the basement, behind the green door.",
    "Lunch is served on the third floor.",
]

client = OpenAI(base_url=os.getenv("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"), api_key="none")


def speak(text: str) -> bytes:
    return client.audio.speech.create(model="tts-1", voice="alloy", input=text).content


# With no name, a request goes to the model that was trained for it.
answer_file, *recordings = map(Path, sys.argv[1:] or ["answer.mp3"])
sound = recordings[0].read_bytes() if recordings else speak("Where can I leave my bicycle?")
question = client.audio.transcriptions.create(model="", file=sound).text
print("Heard:", question)

*notes, asked = (
    x.embedding for x in client.embeddings.create(model="", input=[*NOTES, question]).data
)
prompt = f"{NOTES[np.argmax(np.dot(notes, asked))]}\n\nAnswer in one sentence: {question}"
reply = client.chat.completions.create(
    model="", messages=[{"role": "user", "content": prompt}], temperature=0, max_tokens=80
)
print("Said:", answer := reply.choices[0].message.content)
answer_file.write_bytes(speak(answer))
