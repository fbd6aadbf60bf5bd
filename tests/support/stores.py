"""Models where people keep them."""

import hashlib
import json


def add_to_ollama(store, name, weights, **layers):
    """`name` is HOST/OWNER/MODEL/TAG, and each further layer is text."""
    listed = []
    for kind, content in {
        "model": weights.read_bytes(),
        **{k: v.encode() for k, v in layers.items()},
    }.items():
        digest = hashlib.sha256(content).hexdigest()
        (store / "blobs").mkdir(parents=True, exist_ok=True)
        (store / "blobs" / f"sha256-{digest}").write_bytes(content)
        listed.append(
            {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}
        )
    (manifest := store / "manifests" / name).parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": listed}))


def files_of(folder, prefix=""):
    return {prefix + path.name: path.read_bytes() for path in folder.iterdir()}
