"""GGUF files beside a model's: `mmproj` for its image tower, and `mtp` for its drafter."""

import re
from pathlib import Path, PurePosixPath

from plancha.errors import ModelError
from plancha.weights.gguf_checkpoint import GgufCheckpoint
from plancha.weights.gguf_file import gguf_models

_TAG = re.compile(r"([-._](ud-)?(b?f(16|32)|mxfp4|[it]?q\d)[^/]*)?\.gguf$")


def find_side_file(checkpoint: GgufCheckpoint, kind: str) -> Path | None:
    """One in the model's folder. Among other models' files, it must have this one's name."""
    folder, own = checkpoint.folder, _stem(checkpoint.name)
    files = [each for each in folder.files() if each.lower().endswith(".gguf")]
    is_alone = len({_stem(each) for each in gguf_models(files, "")}) == 1
    fitting = [
        each
        for each in files
        if kind in (stem := _stem(each))
        and not gguf_models([each], "")
        and re.sub(rf"[-._]?{kind}[-._]?", "", stem) in (own, *("", "model") * is_alone)
    ]
    if not fitting:
        return None
    # Half precision loses nothing that shows, and is half the size of full.
    best = min(fitting, key=lambda each: ("f16" not in each.lower(), each))
    if not (path := folder.find(best)):
        raise ModelError(f"{folder.name} has no {best}")
    return path


def _stem(filename: str) -> str:
    return _TAG.sub("", PurePosixPath(filename).name.lower())
