"""Rendering the Helm chart."""

import json
import subprocess
from pathlib import Path

import yaml

CHART = Path(__file__).parents[2] / "deploy/helm/plancha"
VARIANTS = {"plain": {}} | {
    path.stem: yaml.safe_load(path.read_text()) for path in sorted(CHART.glob("examples/*.yaml"))
}


def helm(*arguments, values, **options):
    command = ["helm", *map(str, arguments), "--values", "-"]
    return subprocess.run(
        command, input=json.dumps(values), text=True, capture_output=True, **options
    )


def render(values, kind):
    result = helm("template", "chat", CHART, "--namespace", "ai", values=values)
    assert not result.returncode, result.stderr
    return [each for each in yaml.safe_load_all(result.stdout) if each and each["kind"] == kind]
