"""The systemd units."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.programs import needs

UNITS = Path(__file__).parents[2] / "deploy/systemd"

pytestmark = needs("systemd-analyze")


@pytest.fixture
def folder(tmp_path):
    """The units, as on a machine that has Plancha and Docker."""
    for unit in UNITS.glob("plancha*.s*"):
        text = unit.read_text().replace("/opt/plancha/bin", str(Path(sys.executable).parent))
        (tmp_path / unit.name).write_text(text)
    (tmp_path / "docker.service").write_text(f"[Service]\nExecStart={shutil.which('true')}\n")
    return tmp_path


@pytest.mark.parametrize("name", ["plancha.service", "plancha.socket", "plancha-container.service"])
def test_systemd_finds_no_fault(folder, name):
    result = subprocess.run(["systemd-analyze", "verify", folder / name], capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")


def test_the_drop_in_for_a_gpu_opens_its_devices(folder):
    (folder / "plancha.service.d").mkdir()
    shutil.copy(UNITS / "gpu.conf", folder / "plancha.service.d")
    command = ["systemd-analyze", "verify", folder / "plancha.service"]
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""
    debugging = os.environ | {"SYSTEMD_LOG_LEVEL": "debug"}
    settings = subprocess.run(command, capture_output=True, text=True, env=debugging).stdout
    assert "ExecPaths: /var/cache/private/plancha" in settings
    assert "PrivateDevices: no" in settings


def test_systemd_rates_the_sandbox_as_tight(folder):
    flags = "--offline=true", "--threshold=15"
    subprocess.run(["systemd-analyze", "security", *flags, folder / "plancha.service"], check=True)
