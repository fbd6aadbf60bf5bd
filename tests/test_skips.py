"""The rule that CI skips a test only for want of hardware."""

import os
import subprocess
import sys

import pytest

MARKED = """
import pytest

@pytest.mark.hardware("abacus", present=False)
def test_absent(): assert False

@pytest.mark.hardware("abacus", present=True)
def test_present(): pass

@pytest.mark.hardware("abacus", present=True)
def test_another_excuse(): pytest.skip()

@pytest.mark.skipif(True, reason="needs a program")
def test_program(): pass
"""
WHOLE_FILE = "import pytest; pytest.importorskip('no_such_module')"


@pytest.mark.parametrize(
    ("flags", "summary"),
    [([], "1 passed, 4 skipped"), (["--forbid-skips"], "1 failed, 1 passed, 1 skipped, 2 errors")],
)
def test_only_hardware_excuses_a_skip(tmp_path, pytestconfig, flags, summary):
    (tmp_path / "test_marked.py").write_text(MARKED)
    (tmp_path / "test_whole_file.py").write_text(WHOLE_FILE)
    command = [sys.executable, "-m", "pytest", "-p", "tests.support.skips", *flags]
    result = subprocess.run(
        [*command, "--continue-on-collection-errors"],
        cwd=tmp_path,
        env=os.environ
        | {"PYTHONPATH": str(pytestconfig.rootpath), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert f"= {summary} in " in result.stdout, result.stdout
    assert result.returncode == bool(flags)
