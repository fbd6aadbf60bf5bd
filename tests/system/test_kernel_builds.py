"""tests/native/check.cpp, built for other CPUs and under sanitisers."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.backends import INSTRUCTION_SETS

pytestmark = pytest.mark.parallel

SOURCE = Path(__file__).parents[1] / "native"


def checked_instruction_sets(folder, *definitions, emulator=()):
    subprocess.run(
        ["cmake", "-S", SOURCE, "-B", folder, *(f"-D{each}" for each in definitions)], check=True
    )
    subprocess.run(["cmake", "--build", folder, "-j", str(os.cpu_count())], check=True)
    result = subprocess.run([*emulator, folder / "check"], stdout=subprocess.PIPE, text=True)
    assert result.returncode == 0, result.stdout
    return [line.split()[1] for line in result.stdout.splitlines() if line.startswith("checked")]


def test_odd_shapes_under_address_sanitizer(tmp_path):
    flags = "CMAKE_CXX_FLAGS=-O0 -fsanitize=address"
    assert checked_instruction_sets(tmp_path, flags) == INSTRUCTION_SETS


@pytest.mark.skipif(
    not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")),
    reason="needs g++-aarch64-linux-gnu and qemu-user",
)
def test_neon_under_qemu(tmp_path):
    definitions = [
        "CMAKE_SYSTEM_NAME=Linux",
        "CMAKE_SYSTEM_PROCESSOR=aarch64",
        "CMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
        "CMAKE_BUILD_TYPE=Release",
        "CMAKE_EXE_LINKER_FLAGS=-static",
    ]
    for cpu, expected in {"neoverse-n1": ["neon", "portable"], "cortex-a53": ["portable"]}.items():
        emulator = ["qemu-aarch64", "-cpu", cpu]
        assert checked_instruction_sets(tmp_path, *definitions, emulator=emulator) == expected


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not Path("/usr/include/simde").is_dir(),
    reason="needs libsimde-dev",
)
def test_avx512_and_vnni_through_simde(tmp_path):
    checked = checked_instruction_sets(tmp_path, "EMULATE_X86=ON", "CMAKE_CXX_FLAGS=-O0")
    assert checked == ["emulated_avxvnni", "emulated_avx512", "emulated_avx512vnni"]
