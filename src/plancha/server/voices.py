"""The voices that a server offers. They are small, so they stay in memory."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from plancha.errors import RequestError, brief
from plancha.server.errors import Json, NotFoundError
from plancha.server.request_record import current

if TYPE_CHECKING:
    from plancha.speech.voice import Voice

# Many clients can send no names but OpenAI's, which therefore stand for the first voice.
_OPENAI_MODELS = {"", "tts-1", "tts-1-hd", "gpt-4o-mini-tts"}
_OPENAI_VOICES = {
    *("", "alloy", "ash", "ballad", "cedar", "coral", "echo", "fable"),
    *("marin", "nova", "onyx", "sage", "shimmer", "verse"),
}


@dataclass(frozen=True)
class VoiceOffer:
    names: Sequence[str]
    source: str
    voice: "Voice"
    created: int = field(default_factory=lambda: int(time.time()))

    def card(self) -> Json:
        fixed = {"object": "model", "owned_by": "plancha", "parent": None, "max_model_len": None}
        own = {"id": self.names[0], "root": self.source, "created": self.created}
        return own | fixed | {"permission": [], "can_generate": False}


def permitted_voices(offers: Sequence[VoiceOffer]) -> list[VoiceOffer]:
    return [each for each in offers if current().account.may_use(each.names)]


def find_voice(
    offers: Sequence[VoiceOffer], model: str, voice: str
) -> tuple[VoiceOffer, str | None]:
    """Either field may name it. `voice` may also name a speaker, which is then returned too."""
    if not (offers := permitted_voices(offers)):
        raise NotFoundError(
            "this server has no voice; serve one, such as en_US-ljspeech-medium", "model"
        )
    named = {name: offer for offer in offers for name in offer.names}
    listed = ", ".join(each.names[0] for each in offers)
    if model not in named and model not in _OPENAI_MODELS:
        raise NotFoundError(
            f"The model {brief(model)} is not a voice; this server has {listed}", "model"
        )
    offer = named.get(voice) or named.get(model) or offers[0]
    if voice in offer.voice.speakers:
        return offer, voice
    if voice not in named and voice not in _OPENAI_VOICES:
        raise RequestError(f"there is no voice {brief(voice)}; this server has {listed}", "voice")
    return offer, None
