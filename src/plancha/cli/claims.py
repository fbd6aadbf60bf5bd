"""`plancha claims`."""

import json
import os
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from plancha.cli.outputs import output_file
from plancha.cli.trust_options import EXISTING_FILE, Gate, report_option
from plancha.errors import PlanchaError
from plancha.files import write_atomically

if TYPE_CHECKING:
    from plancha.evals.evidence import Evidence

Json = dict[str, Any]


@click.command(cls=Gate)
@click.argument("logs", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option(
    "--claim",
    "kinds",
    multiple=True,
    type=click.Choice(["score", "winner", "order", "pair"]),
    help="Only these. The status is then 1 unless the primary family identifies them.",
)
@click.option("--model", "models", multiple=True, help="Only these.")
@click.option("--family", type=EXISTING_FILE, help="The readings to admit, in YAML or JSON.")
@click.option(
    "--frozen",
    type=output_file,
    metavar="FILE",
    help="The logs' hashes: written once, and then enforced.",
)
@report_option("json", "Write every claim's answers here.")
def claims(
    logs: tuple[Path, ...],
    kinds: tuple[str, ...],
    models: tuple[str, ...],
    family: Path | None,
    frozen: Path | None,
    json_path: Path | None,
) -> None:
    """Say which claims some Inspect AI logs or drift runs support. A folder gets a census."""
    from plancha.evals.claims import Query, examine
    from plancha.evals.evidence import SUFFIXES, read_evidence
    from plancha.evals.readings import USUAL_FAMILIES, read_families
    from plancha.progress import progress

    families = read_families(family) if family else USUAL_FAMILIES
    found = (
        [
            each
            for each in sorted(path.rglob("*"))
            if each.suffix.lower() in SUFFIXES and each.is_file()
        ]
        if path.is_dir()
        else [path]
        for path in logs
    )
    own = {each.resolve() for each in (family, frozen, json_path) if each}
    paths = {path.resolve(): path for each in found for path in each}
    if own & {path.resolve() for path in logs}:
        raise PlanchaError("a log is also named as a family, as hashes or as a report")
    tasks: dict[str, list[Evidence]] = {}
    with progress("Reading", len(paths)) as advance:
        for evidence in (read_evidence(path) for real, path in paths.items() if real not in own):
            tasks.setdefault(evidence.task, []).append(evidence)
            advance(1)
    if not tasks:
        raise PlanchaError(f"there is no file here that ends in {', '.join(SUFFIXES)}")
    hashes = _freeze(frozen, [log for each in tasks.values() for log in each]) if frozen else {}
    results = [examine(each, Query(families, kinds, models, hashes)) for each in tasks.values()]
    if any(path.is_dir() for path in logs):
        _print_census(results)
    else:
        for result in results:
            _print_findings(result)
    if json_path:
        write_atomically(json_path, json.dumps(results, indent=2).encode())
    is_settled = all(
        "stop" not in each and all(c["identified"] for c in _primary(each)) for each in results
    )
    sys.exit(int(bool(kinds) and not is_settled))


def _freeze(path: Path, logs: "Sequence[Evidence]") -> dict[str, str]:
    """The file is as sha256sum writes it, with paths from its own folder."""
    from plancha.toolkit.tables import read_file

    names = {str(log.path): os.path.relpath(log.path, path.parent) for log in logs}
    if not path.exists():
        write_atomically(
            path, "".join(f"{log.sha256}  {names[str(log.path)]}\n" for log in logs).encode()
        )
    listed = {
        os.path.normpath(line[66:]): line[:64].lower()
        for line in map(str.strip, read_file(path).splitlines())
        if line
    }
    if gone := [name for name in listed if not (path.parent / name).is_file()]:
        raise PlanchaError(f"{path} lists {gone[0]}, which is not there")
    return {full: listed.get(name, "") for full, name in names.items()}


def _primary(result: Json) -> list[Json]:
    return list(next(iter(result["families"].values()))["claims"])


def _print_findings(result: Json) -> None:
    from plancha.evals.intervals import span
    from plancha.toolkit.display import print_table

    if stop := result.get("stop"):
        click.echo(f"{result['task']}: stopped at {stop['gate']}. It needs {stop['missing']}.\n")
        return
    rows = [
        [name, f"{each['score']:.1%}", str(each["samples"]), span(each["interval"])]
        for name, each in result["models"].items()
    ]
    print_table(result["task"], ["Model", "Reported", "Samples", "Sampling error, 95%"], rows)
    for name, family in result["families"].items():
        click.echo(f"Under the {name} family of {family['readings']} readings:")
        for claim in family["claims"]:
            answers = list(claim["answers"].items())
            if claim["identified"]:
                click.echo(f"  {claim['claim']}: identified, as {answers[0][0]}")
                continue
            click.echo(f"  {claim['claim']}: not identified; it has {len(answers)} answers")
            for answer, reading in answers[:2]:
                click.echo(f"      {reading}: {answer}")
        click.echo()


def _print_census(results: Sequence[Json]) -> None:
    from plancha.toolkit.display import print_table

    def tally(claims: list[Json], kind: str) -> str:
        own = [each["identified"] for each in claims if each["claim"].startswith(kind)]
        return f"{sum(own)} of {len(own)}" if own else "-"

    kinds, rows = ("score", "winner", "order", "pair"), []
    for result in results:
        if stop := result.get("stop"):
            rows.append([result["task"], f"stopped at {stop['gate']}: it needs {stop['missing']}"])
        for name, family in result.get("families", {}).items():
            rows.append(
                [result["task"], f"{name} family", *(tally(family["claims"], k) for k in kinds)]
            )
    print_table(
        "Claims that are identified", ["Task", "Outcome", *map(str.title, kinds)], rows, labels=2
    )
    stops = Counter(each["stop"]["gate"] for each in results if "stop" in each)
    click.echo(f"{len(results) - stops.total()} of {len(results)} tasks were analysed.")
    for gate, count in stops.most_common():
        click.echo(f"{count} stopped at {gate}.")
