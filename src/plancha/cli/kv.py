"""`plancha kv`."""

import json
import logging
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import click

from plancha.backends.kv_layout import KV_FORMATS, KV_POLICIES
from plancha.cli.loading import load_generator, open_generator
from plancha.cli.options import loading_flags
from plancha.cli.outputs import output_file, plot_file
from plancha.errors import ModelError, PlanchaError, brief
from plancha.files import write_atomically
from plancha.flags import size
from plancha.kv.config import CacheConfig, budget

if TYPE_CHECKING:
    from plancha.text.generator import Generator

_TEXT = click.Path(exists=True, dir_okay=False, path_type=Path)
_MAX_TEXT_BYTES = 64 << 20
# Several times what text averages, so that a large file is not tokenized for a few tokens.
_CHARACTERS_PER_TOKEN = 32
_CALIBRATION_CONTEXT = 2048


@click.group()
def kv() -> None:
    """Choose and calibrate the KV cache."""


@kv.command()
@click.argument("model", required=False)
@click.option("--text", type=_TEXT, help="Text like that which MODEL will see.")
@click.option("--server", metavar="URL", help="Or a server that was started with --kv-statistics.")
@click.option("--api-key", envvar="VLLM_API_KEY", help="Its key.")
@click.option("--tokens", default=8192, type=click.IntRange(256, 65536), help="How much to read.")
@click.option(
    "--output",
    "-o",
    required=True,
    type=output_file,
    metavar="FILE",
    help="The file for --kv-calibration.",
)
@loading_flags
def calibrate(
    model: str | None,
    text: Path | None,
    server: str | None,
    api_key: str | None,
    tokens: int,
    output: Path,
    **loading: Any,
) -> None:
    """Fit mean keys, centroids and rotations, to a text or to a server's traffic."""
    from plancha.backends.calibration import Calibration
    from plancha.toolkit.endpoint import Endpoint
    from plancha.toolkit.tables import read_file
    from plancha.tuning import kv_compare

    if server and not (model or text):
        endpoint = Endpoint(server, api_key)
        click.echo("The server is fitting its statistics, which can take a minute.", err=True)
        content = endpoint.download("/kv/calibration")
        with tempfile.NamedTemporaryFile(prefix="reply-") as reply:
            Path(reply.name).write_bytes(content)
            Calibration.read(Path(reply.name))
    elif model and text and not server:
        words = read_file(text, _MAX_TEXT_BYTES)
        generator = load_generator(model, kv_statistics=True, **loading)
        read = _tokenize(generator, words, tokens)
        content = kv_compare.calibrate(generator.engine, read, _CALIBRATION_CONTEXT).to_bytes()
        click.echo(f"Read {len(read)} tokens.")
    else:
        raise click.UsageError("Give MODEL and --text, or else --server.")
    write_atomically(output, content)
    click.echo(f"Saved in {output}")


def method(text: str) -> str:
    names = text.lower().split("+")
    formats, policies = (
        sum(name in each for name in names) for each in (KV_FORMATS, KV_POLICIES[1:])
    )
    if max(formats, policies) > 1 or formats + policies < len(names):
        raise ValueError(f"{brief(text)} is not a KV format, a policy, or FORMAT+POLICY")
    return text.lower()


@kv.command()
@click.argument("model")
@click.option("--text", type=_TEXT, required=True, help="Text like that which MODEL will see.")
@click.option(
    "--method",
    "methods",
    type=method,
    multiple=True,
    help="A format, a policy or FORMAT+POLICY. By default, each alone.",
)
@click.option(
    "--context",
    "contexts",
    type=click.IntRange(1),
    multiple=True,
    default=[1024],
    help="Prompt lengths.",
)
@click.option(
    "--output", default=256, type=click.IntRange(1, 4096), help="Tokens that follow a prompt."
)
@click.option("--trials", default=1, type=click.IntRange(1, 64), help="Each plants 8 other facts.")
@click.option(
    "--rate",
    "rates",
    type=click.FloatRange(0.001),
    multiple=True,
    default=[1.0],
    help="Requests a second.",
)
@click.option(
    "--requests", default=4, type=click.IntRange(0, 128), help="At each rate. 0 measures no speed."
)
@click.option(
    "--memory", type=size, help="The KV cache that you can afford. By default, this machine's."
)
@click.option(
    "--streams", default=16, type=click.IntRange(1), help="Requests that it must hold at once."
)
@click.option("--kv-budget", type=budget, default="20%", help="For h2o and infinigen.")
@click.option("--window", default=128, type=click.IntRange(1), help="For prefix-sliding.")
@click.option(
    "--kv-calibration", type=_TEXT, help="By default, one is fitted to text that is not scored."
)
@click.option(
    "--json", "json_path", type=output_file, metavar="FILE", help="Write the results here too."
)
@click.option(
    "--plot", type=plot_file, metavar="FILE", help="Draw them in this PNG, SVG or PDF file."
)
@loading_flags
def compare(
    model: str,
    text: Path,
    methods: tuple[str, ...],
    contexts: tuple[int, ...],
    output: int,
    trials: int,
    rates: tuple[float, ...],
    requests: int,
    memory: int | None,
    streams: int,
    kv_budget: float,
    window: int,
    kv_calibration: Path | None,
    json_path: Path | None,
    plot: Path | None,
    **loading: Any,
) -> None:
    """Measure the KV formats and policies on MODEL, and name the flags that suit a budget."""
    from plancha.backends.cpu.backend import CpuBackend
    from plancha.engine.statistics import MIN_TOKENS
    from plancha.toolkit.tables import read_file
    from plancha.tuning import kv_compare
    from plancha.tuning.kv_trials import RecallTest

    CacheConfig(kv_policy="h2o", kv_budget=kv_budget)
    names = dict.fromkeys([kv_compare.BASELINE, *(methods or kv_compare.METHODS)])
    chosen = {name: kv_compare.method_options(name, kv_budget, window) for name in names}
    must_fit = not kv_calibration and any("kv_calibration" in each for each in chosen.values())
    words, scored = read_file(text, _MAX_TEXT_BYTES), max(contexts) + output
    held = click.get_current_context().with_resource(ExitStack())  # one model at a time

    def load(**options: Any) -> "Generator":
        return held.enter_context(open_generator(model, **loading, **options))

    generator = load(kv_statistics=must_fit)
    logging.getLogger("plancha").setLevel(logging.WARNING)

    tokens = _tokenize(generator, words, scored + _CALIBRATION_CONTEXT)
    if len(tokens) < (needed := scored + MIN_TOKENS * must_fit):
        raise PlanchaError(f"{text} has {len(tokens)} tokens, and this needs {needed}")
    encode = partial(generator.tokenizer.encode, add_special_tokens=False)
    tests = [
        [RecallTest.of(tokens, encode, context, output, seed) for seed in range(trials)]
        for context in sorted(set(contexts))
    ]
    if (length := max(len(each.tokens) for each in tests[-1])) > (
        limit := generator.engine.max_model_len
    ):
        raise PlanchaError(f"with its questions that is {length} tokens, and the limit is {limit}")

    backend = cast(CpuBackend, generator.engine.backend)
    comparison, results = (
        kv_compare.Comparison(tests, rates, requests, memory or backend.kv_bytes),
        [],
    )
    # A slow tier is reserved whole, so it gets only what the requests could use.
    slow_bytes = (requests + 2) * (length // backend.page_tokens + 1) * backend.page_bytes
    with tempfile.TemporaryDirectory() as folder:
        files = {"kv_calibration": kv_calibration or Path(folder, "fitted"), "kv_disk_dir": folder}
        if must_fit:
            fitted = kv_compare.calibrate(generator.engine, tokens[scored:], _CALIBRATION_CONTEXT)
            write_atomically(Path(folder, "fitted"), fitted.to_bytes())
        del generator, backend
        for number, (name, options) in enumerate(chosen.items(), 1):
            held.close()
            click.echo(f"Measuring {name} ({number} of {len(chosen)})", err=True)
            try:
                real: dict[str, Any] = {
                    key: files.get(key, value) for key, value in options.items()
                }
                engine = load(max_model_len=length, kv_disk_bytes=slow_bytes, **real).engine
            except ModelError as error:
                if name == kv_compare.BASELINE:
                    raise
                click.echo(f"Leaving out {name}: {error}", err=True)
                continue
            flags = " ".join(f"--{key.replace('_', '-')} {value}" for key, value in options.items())
            results += [each | {"flags": flags} for each in comparison.measure(name, engine)]
            del engine

    kv_compare.print_comparison(results)
    best, wish = kv_compare.recommend(results, streams), f"{streams} requests of {scored} tokens"
    limit_flag = f" --kv-cache-memory-bytes {memory}" if memory else ""
    click.echo(
        f"For {wish}: {best['flags']}{limit_flag}" if best else f"None of these holds {wish}."
    )
    full = results[len(tests) - 1]["recall"]  # the baseline's, at the longest context
    if best and best["recall"] < full:
        click.echo(
            f"But it recalled {best['recall']:.0%} of the facts, where float16 had {full:.0%}."
        )
    if json_path:
        write_atomically(json_path, json.dumps(results, indent=2).encode())
    if plot:
        kv_compare.plot_comparison(results, plot)


def _tokenize(generator: "Generator", text: str, most: int) -> list[int]:
    start = text[: most * _CHARACTERS_PER_TOKEN]
    return generator.tokenizer.encode(start, add_special_tokens=True)[:most]
