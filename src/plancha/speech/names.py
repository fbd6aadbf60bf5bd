"""How a voice is named, and where its files then are."""

import re
from pathlib import Path

from plancha.errors import ModelError
from plancha.files import user_path
from plancha.weights.checkpoint import Cache
from plancha.weights.folder import Folder, LocalFolder

_HOME = "rhasspy/piper-voices"
_NAME = re.compile(
    r"((?P<repository>[\w.-]+/[\w.-]+):)?"
    r"(?P<voice>(?P<locale>(?P<language>[a-z]{2,3})_[A-Z]{2})"
    r"-(?P<speaker>\w+)-(?P<quality>x_low|low|medium|high))"
)


def is_voice(name: str) -> bool:
    return name.lower().endswith(".onnx") or bool(_NAME.fullmatch(name))


def short_name(name: str) -> str:
    return found["voice"] if (found := _NAME.fullmatch(name)) else Path(name).stem


def voice_files(name: str, revision: str | None, cache: Cache) -> tuple[Path, Path]:
    """Its settings and its network, which are downloaded if they have to be."""
    folder: Folder
    if found := _NAME.fullmatch(name):
        from plancha.weights.hub import HubFolder
        from plancha.weights.hub_address import HubAddress

        address = HubAddress.parse(found["repository"] or _HOME, revision)
        folder = HubFolder(address, user_path(cache) if cache else None)
        network = (
            "/".join(found.group("language", "locale", "speaker", "quality", "voice")) + ".onnx"
        )
    else:
        folder, network = LocalFolder(user_path(name).parent), user_path(name).name

    def require(filename: str) -> Path:
        if not (path := folder.find(filename)):
            raise ModelError(f"{folder.name} has no {filename}")
        return path

    return require(f"{network}.json"), require(network)
