"""Load results as a table and as a plot. Each result is a summary, with its workload and server."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from plancha.toolkit.display import print_table, save_figure
from plancha.toolkit.endpoint import Json

if TYPE_CHECKING:
    pass


def print_results(results: Sequence[Json]) -> None:
    def milliseconds(percentiles: Json | None) -> str:
        return (
            " / ".join(f"{1000 * value:.0f}" for value in percentiles.values())
            if percentiles
            else "-"
        )

    firsts: dict[str, float] = {}
    rows = []
    for result in results:
        score = result.get(result["score"], 0)
        first = firsts.setdefault(result["workload"], score)
        rows.append(
            [
                f"{result['workload']} ({result['score']})",
                result["server"],
                f"{score:.1f}" if score else "-",
                f"{score / first:.2f}" if score and first else "-",
                milliseconds(result.get("ttft")),
                milliseconds(result.get("inter_token")),
                f"{result['slo_attainment']:.0%}" if "slo_attainment" in result else "-",
                f"{result['failed']} of {result['requests']}",
            ]
        )
    headings = [
        "Workload",
        "Server",
        "Tokens/s",
        "Ratio",
        "First token",
        "Between tokens",
        "SLO met",
        "Failed",
    ]
    print_table("Times are in milliseconds, at p50 / p90 / p99.", headings, rows, labels=2)


def plot_results(results: Sequence[Json], path: Path) -> None:
    """Plot a panel for each workload, with its throughput and any latencies."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    workloads = list(dict.fromkeys(result["workload"] for result in results))
    servers = list(dict.fromkeys(result["server"] for result in results))
    measures: dict[str, Callable[[Json], float]] = {
        "tokens/s": lambda result: result.get(result["score"], 0)
    }
    if any(result.get("ttft") for result in results):
        measures |= {
            "first token, p90 ms": lambda result: 1000 * (result.get("ttft") or {}).get("p90", 0),
            "between tokens, p99 ms": lambda result: (
                1000 * (result.get("inter_token") or {}).get("p99", 0)
            ),
        }
    with rc_context({"text.parse_math": False, "svg.fonttype": "none"}):
        figure = Figure(
            (max(5, 2 * len(workloads)), 0.7 + 2.2 * len(measures)), layout="constrained"
        )
        grid = figure.subplots(len(measures), len(workloads), squeeze=False)
        handles = {}
        for row, (label, read) in zip(grid, measures.items(), strict=True):
            row[0].set_ylabel(label)
            for axes, workload in zip(row, workloads, strict=True):
                for result in (each for each in results if each["workload"] == workload):
                    at = servers.index(result["server"])
                    handles[result["server"]] = bars = axes.bar(at, read(result), color=f"C{at}")
                    axes.bar_label(bars, fmt="%.0f")
                axes.set(title=workload, xticks=[], yticks=[])
                axes.margins(y=0.12)
                axes.spines[["top", "right", "left"]].set_visible(False)
        figure.legend(handles.values(), handles, loc="outside lower center", ncols=3, frameon=False)
        save_figure(figure, path)
