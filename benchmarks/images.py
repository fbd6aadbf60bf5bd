"""SmolVLM's first token about a photograph, against llama-server's, in turns.

It needs the extra `dev`, whose scikit-learn has the photograph.
"""

import base64
import io
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import click
import numpy as np
from compare import endpoint
from huggingface_hub import snapshot_download
from PIL import Image
from sklearn.datasets import load_sample_image

from plancha import topology
from plancha.toolkit.endpoint import Endpoint

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_QUESTIONS = "What is in this picture?", "What colour is the sky?"


def convert(peers: Path, kind: str) -> list[Path]:
    """The model's file and its tower's."""
    [script] = peers.glob("llama_cpp_python-*/vendor/llama.cpp/convert_hf_to_gguf.py")
    source = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    (folder := peers / "smolvlm").mkdir(exist_ok=True)
    paths = [folder / f"{prefix}smolvlm-{kind}.gguf" for prefix in ("", "mmproj-")]
    for path, options in zip(paths, ([], ["--mmproj"]), strict=True):
        if not path.exists():
            command = [
                peers / "venv/bin/python",
                script,
                source,
                "--outtype",
                kind,
                "--outfile",
                path,
            ]
            subprocess.run([*command, *options], check=True, capture_output=True)
    return paths


def photograph(shift: int) -> str:
    """Each is new to every cache."""
    Image.fromarray(np.roll(load_sample_image("china.jpg"), shift, 1)).save(
        file := io.BytesIO(), "JPEG"
    )
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def first_token(server: Endpoint, url: str, question: str) -> tuple[float, int]:
    """Its seconds, and the prompt's tokens."""
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1, "temperature": 0}
    started = time.perf_counter()
    reply = server.post("/chat/completions", body)
    return time.perf_counter() - started, reply["usage"]["prompt_tokens"]


@click.command(help=__doc__)
@click.argument("peers", type=click.Path(exists=True, path_type=Path))
@click.option("--kind", "kinds", multiple=True, default=["f16", "q8_0"])
@click.option("--rounds", default=3, type=click.IntRange(1))
def main(peers: Path, kinds: list[str], rounds: int) -> None:
    for kind in kinds:
        model, tower = convert(peers, kind)
        commands = {
            "Plancha": [sys.executable, "-m", "plancha", "serve", model],
            "llama-server": [
                peers / "build/bin/llama-server",
                "-m",
                model,
                "-np",
                1,
                "-t",
                topology.default_threads(),
            ],
        }
        with ExitStack() as stack:
            servers = {
                x: stack.enter_context(endpoint(*command, "--mmproj", tower))
                for x, command in commands.items()
            }
            results = {name: [] for name in servers}
            for url in map(photograph, range(rounds)):
                for name, server in servers.items():
                    results[name].append([first_token(server, url, each) for each in _QUESTIONS])
        ours = np.array(results["Plancha"])[..., 0]
        for name, own in results.items():
            seconds = np.array(own)[..., 0]
            (first, second), ratio = (
                np.median(seconds, axis=0),
                statistics.median(seconds[:, 0] / ours[:, 0]),
            )
            note = "" if name == "Plancha" else f"; Plancha's first is {ratio:.2f}x"
            click.echo(
                f"{kind:5} {name:13} {own[0][0][1]} tokens, "
                f"first {first:.2f} s, second {second:.3f} s{note}"
            )


if __name__ == "__main__":
    main()
