"""Other programs that the tests use."""

import platform
import shutil
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
# What is slow to build or fetch is kept here from one run to the next.
BUILD = CHECKOUT / "build"

needs_x86 = pytest.mark.hardware("x86-64 CPU", present=platform.machine() == "x86_64")


def needs(*programs):
    missing = [name for name in programs if not shutil.which(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {missing}; see docs/developing.md")
