"""Sentences, and their phonemes. eSpeak NG is under the GPL, so it runs as a program of its own."""

import re
import shutil
import subprocess
import textwrap
import unicodedata
from collections.abc import Iterator

from plancha.errors import ModelError, PlanchaError, brief

# A voice's memory grows with the square of a sentence's length.
_LONGEST_SENTENCE = 300
_SECONDS = 30
_SENTENCE_END = re.compile(
    # A full stop does not end one after an initial or a title, or before a small letter.
    r"(?<!\b[A-Z])(?<!\b[DMS][rst])(?<!\bMrs)(?<!\bProf)[.!?]+[\"')\u201d]*\s+(?=[^a-z\s])"
    r"|[\u3002\uff01\uff1f]|\n\s*\n|\n(?=\s*[-*#\d])"
)
_CLAUSE_END = re.compile(r"([,;:]|[.!?](?=[\s.!?\"')\u201d]*$))[\"')\u201d]*(?:\s+|$)")


def sentences(text: str) -> Iterator[str]:
    start = 0
    for end in (*(each.end() for each in _SENTENCE_END.finditer(text)), len(text)):
        pieces = textwrap.wrap(text[start:end], _LONGEST_SENTENCE, break_on_hyphens=False)
        yield from (each for each in pieces if any(map(str.isalnum, each)))
        start = end


class Phonemizer:
    def __init__(self, language: str) -> None:
        if not (program := shutil.which("espeak-ng")):
            raise ModelError(
                "a voice needs the program espeak-ng: apt install espeak-ng, or brew's"
            )
        if not re.fullmatch(r"[a-z][a-z0-9-]*", language, re.IGNORECASE):
            raise ModelError(f"the voice's language cannot be {brief(language)}")
        self._command = [program, "-q", "--ipa", "-b", "1", "-v", language, "--stdin"]
        self("a")

    def __call__(self, sentence: str) -> str:
        """eSpeak drops punctuation, by which a voice knows to pause, so clauses go one by one."""
        parts = [*_CLAUSE_END.split(sentence), ""]
        clauses = zip(parts[::2], parts[1::2], strict=True)
        said = (self._clause(text) + mark for text, mark in clauses if text.strip())
        return unicodedata.normalize("NFD", " ".join(said))

    def _clause(self, text: str) -> str:
        # It would obey control characters, and read double brackets as phonemes. Markdown's signs
        # would be spelled out.
        plain = "".join(x if x.isprintable() and x not in "[]*_`#" else " " for x in text)
        try:
            run = subprocess.run(
                self._command,
                input=f"{plain}\n",
                capture_output=True,
                encoding="utf-8",
                timeout=_SECONDS,
            )
        except subprocess.TimeoutExpired as error:
            raise PlanchaError(f"espeak-ng took more than {_SECONDS} seconds") from error
        if run.returncode:
            raise PlanchaError(f"espeak-ng failed: {brief(run.stderr.strip())}")
        return " ".join(re.sub(r"\([a-z-]+\)", "", run.stdout).split())  # switches of language
