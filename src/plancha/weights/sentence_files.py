"""The files in which sentence-transformers says what follows a model's last layer."""

import re
from typing import NamedTuple

from plancha.errors import ModelError, brief
from plancha.weights.folder import Folder
from plancha.weights.settings import parse_settings

POOLING_FILE = "1_Pooling/config.json"
MODULES_FILE = "modules.json"
MODEL_FILE = "config_sentence_transformers.json"
TRANSFORMER_FILE = "sentence_bert_config.json"
_KINDS = ("Dense", "Dropout", "LayerNorm", "LogitScore", "Normalize", "Pooling")
_STAGE_FOLDER = re.compile(r"[1-9]_([A-Z]\w+)")


class Stage(NamedTuple):
    kind: str
    folder: str


def read_stages(folder: Folder) -> list[Stage]:
    """Those after the transformer. With no list of them, their folders' names tell."""
    has_pooling = folder.find(POOLING_FILE)
    if path := folder.find(MODULES_FILE):
        listed = parse_settings(f"{folder.name}/{MODULES_FILE}", path.read_bytes(), "modules")
        stages = [
            # Only the last word of a type has stayed the same from release to release.
            Stage(each.text("type").rpartition(".")[2], each.text("path"))
            for each in listed.sections("modules")
        ]
        if stages[:1] != [Stage("Transformer", "")]:
            raise ModelError(f"{listed.origin} does not begin with a Transformer in its own folder")
        del stages[0]
    else:
        names = {file.partition("/")[0] for file in folder.files() if "/" in file}
        found = map(
            _STAGE_FOLDER.fullmatch, sorted(names | {"1_Pooling"} if has_pooling else names)
        )
        stages = [Stage(each[1], each[0]) for each in found if each]
    for kind, place in stages:
        if kind not in _KINDS:
            raise ModelError(f"{folder.name} has a {brief(kind)} module, which is not supported")
        if not re.fullmatch(r"\w[\w.-]*", place):
            raise ModelError(f"{folder.name} lists the module {brief(place)}, outside its folder")
    return stages
