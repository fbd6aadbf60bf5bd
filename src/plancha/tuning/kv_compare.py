"""The KV formats and policies side by side, on the user's model and text."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from plancha.backends.calibration import Calibration
from plancha.backends.cpu.backend import CpuBackend
from plancha.backends.kv_layout import KV_FORMATS, KV_POLICIES
from plancha.engine.engine import Engine
from plancha.engine.params import SamplingParams
from plancha.kv.hybrid import manager_for
from plancha.kv.pool import PagePool
from plancha.progress import format_bytes, progress
from plancha.toolkit.display import print_table, save_figure
from plancha.toolkit.endpoint import Json
from plancha.tuning.kv_trials import RecallTest, differences, pages_held, replay, run_recall
from plancha.weights.formats import Floats

BASELINE = "float16"
METHODS = [name for name in (*KV_FORMATS, *KV_POLICIES) if name not in ("auto", "fp8_e4m3", "full")]


def method_options(method: str, budget: float, window: int) -> dict[str, Any]:
    """The engine options for a method: a KV format, a policy, or FORMAT+POLICY."""
    options: dict[str, Any] = {}
    for name in method.split("+"):
        if name in KV_FORMATS:
            options["kv_cache_dtype"] = name
        else:
            options |= {
                "kv_policy": name,
                "kv_budget": window if name == "prefix-sliding" else budget,
            }
        if name == "infinigen" or (name in KV_FORMATS and KV_FORMATS[name].calibration):
            options["kv_calibration"] = "FILE"
        if name == "infinigen":
            options["kv_disk_dir"] = "FOLDER"
    return options


def calibrate(engine: Engine, tokens: Sequence[int], context: int) -> Calibration:
    """Fit a calibration to `tokens`, in prompts of `context`. It needs `kv_statistics` on."""
    assert engine.statistics
    size = min(context, engine.max_model_len)
    with progress("Reading", len(tokens)) as advance:
        for start in range(0, len(tokens), size):
            prompt = tokens[start : start + size]
            engine.add(engine.prepare(prompt, SamplingParams(max_tokens=0), salt=str(start))[0])
            while engine.has_work:
                engine.step()
                advance(engine.step_tokens)
    with progress(
        "Fitting", len(cast(CpuBackend, engine.backend).tapped(1)[0]) if tokens else 0
    ) as advance:
        return engine.statistics.fit(advance)


@dataclass
class Comparison:
    """Measures KV methods against the first one that it is given, which is the baseline."""

    tests: Sequence[Sequence[RecallTest]]  # for each context; the further ones add only to recall
    rates: Sequence[float]
    requests: int
    memory: int
    _expected: dict[int, tuple[Floats, float]] = field(default_factory=dict)

    def measure(self, method: str, engine: Engine) -> Iterator[Json]:
        page_bytes = cast(CpuBackend, engine.backend).page_bytes
        pages = self.memory // page_bytes
        for test, *further in self.tests:
            measured = run_recall(engine, test)
            recalls = [measured.recall, *(run_recall(engine, each).recall for each in further)]
            expected, read = self._expected.setdefault(
                test.prompt, (measured.logprobs, measured.read_bytes)
            )
            kl, agreement = differences(expected, measured.logprobs)
            held, most = pages_held(engine, test.prompt, test.output)
            fits = most <= pages
            rates = self.rates if self.requests and fits else ()
            yield {
                "method": method,
                "context": test.prompt,
                "bytes": held * page_bytes,
                "fit": (pages - most) // held + 1 if fits else 0,
                "read_share": measured.read_bytes / read,
                "kl": kl,
                "agreement": agreement,
                "recall": statistics.mean(recalls),
                "loads": [self._load(engine, test, pages, rate) for rate in rates],
            }

    def _load(self, engine: Engine, test: RecallTest, pages: int, rate: float) -> Json:
        pool = PagePool(
            min(pages, engine.backend.pages), engine.backend.page_tokens, prefix_caching=False
        )
        engine = Engine(
            engine.backend,
            manager_for(engine.cache.state_pages, pool, engine.cache.windows, engine.cache.config),
            engine.config,
            vocab_size=engine.vocab_size,
            max_model_len=engine.max_model_len,
            end_tokens=(),
        )
        params = SamplingParams(n=self.requests, seed=0, max_tokens=test.output, ignore_eos=True)
        result = replay(engine, engine.prepare(test.tokens[: test.prompt], params), rate)
        return {
            "rate": rate,
            "ttft": statistics.median(times[0] for times in result.times),
            "throughput": result.throughput,
            "most_running": result.most_running,
        }


def recommend(results: Sequence[Json], streams: int) -> Json | None:
    """The result with the best recall, then KL, among those that fit `streams` long requests."""
    longest = max(result["context"] for result in results)
    suitable = [each for each in results if each["context"] == longest and each["fit"] >= streams]
    # To recall more than the full cache does is luck.
    enough = next(each["recall"] for each in results if each["context"] == longest)
    return min(suitable, key=lambda each: (-min(each["recall"], enough), each["kl"]), default=None)


def print_comparison(results: Sequence[Json]) -> None:
    for context in dict.fromkeys(result["context"] for result in results):
        alike = [result for result in results if result["context"] == context]
        rates = [load["rate"] for load in max((result["loads"] for result in alike), key=len)]
        headings = ["Method", "Memory", "Fit", "Read", "KL", "Same top", "Recall"]
        headings += [f"{name} at {rate:g}/s" for rate in rates for name in ("TTFT", "Tokens/s")]
        rows = [
            [
                result["method"],
                format_bytes(result["bytes"]),
                str(result["fit"]),
                f"{result['read_share']:.0%}",
                f"{result['kl']:.4f}",
                f"{result['agreement']:.1%}",
                f"{result['recall']:.0%}",
                *(
                    text
                    for load in result["loads"]
                    for text in (f"{load['ttft']:.2f} s", f"{load['throughput']:.1f}")
                ),
            ]
            for result in alike
        ]
        print_table(f"Prompts of {context} tokens", headings, rows)


def plot_comparison(results: Sequence[Json], path: Path) -> None:
    """Plot a panel for each measure, with a bar for each method and context."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    def measures(result: Json) -> dict[str, float]:
        found = {
            "MiB a request": result["bytes"] / 2**20,
            "KL, nats": result["kl"],
            "same top token, %": 100 * result["agreement"],
            "recall, %": 100 * result["recall"],
        }
        for load in result["loads"]:
            found[f"TTFT at {load['rate']:g}/s, s"] = load["ttft"]
            found[f"tokens/s at {load['rate']:g}/s"] = load["throughput"]
        return found

    methods, contexts = (
        list(dict.fromkeys(each[key] for each in results)) for key in ("method", "context")
    )
    titles = list(dict.fromkeys(title for each in results for title in measures(each)))
    height = 0.8 / len(contexts)
    with rc_context({"svg.fonttype": "none", "font.size": 9}):
        size = 1.5 + 1.6 * len(titles), 1.2 + 0.22 * len(results)
        figure = Figure(size, layout="constrained")
        panels = figure.subplots(1, len(titles), sharey=True)
        for axes, title in zip(panels, titles, strict=True):
            for index, context in enumerate(contexts):
                alike = [
                    each
                    for each in results
                    if each["context"] == context and title in measures(each)
                ]
                places = [
                    methods.index(each["method"]) + (index + 0.5) * height - 0.4 for each in alike
                ]
                bars = axes.barh(
                    places,
                    [measures(each)[title] for each in alike],
                    height,
                    label=f"{context} tokens",
                )
                axes.bar_label(bars, fmt="%.4f" if title.startswith("KL") else "%.3g", padding=2)
            axes.set(title=title, xticks=[])
            axes.margins(x=0.45)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        panels[0].set_yticks(range(len(methods)), methods)
        panels[0].invert_yaxis()
        figure.legend(
            *panels[0].get_legend_handles_labels(),
            loc="outside lower center",
            ncols=4,
            frameon=False,
        )
        save_figure(figure, path)
