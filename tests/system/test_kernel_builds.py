"""tests/native, built for other CPUs and under sanitisers."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.support.backends import INSTRUCTION_SETS
from tests.support.programs import BUILD, CHECKOUT, needs, needs_x86

pytestmark = needs("cmake", "ninja")

QUICK_CASES = 20


def build(name, *definitions, targets=("check",)):
    """Ninja and this depth of folder are the Python module's, so ccache has its objects."""
    folder = BUILD / name
    configure = ["cmake", "-G", "Ninja", "-S", CHECKOUT / "tests/native", "-B", folder]
    subprocess.run([*configure, *(f"-D{each}" for each in definitions)], check=True)
    jobs = str(os.cpu_count())
    subprocess.run(["cmake", "--build", folder, "-j", jobs, "--target", *targets], check=True)
    return folder


def checked_instruction_sets(folder, emulator=(), *arguments):
    command = [*emulator, folder / "check", *arguments]
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    assert result.returncode == 0, result.stdout
    return [line.split()[1] for line in result.stdout.splitlines() if line.startswith("checked")]


@pytest.fixture(scope="module")
def sanitised():
    # The two checks that are left out would slow the build, and ASan catches what they lead to.
    flags = (
        "CMAKE_CXX_FLAGS=-O0 -fsanitize=address,undefined,float-cast-overflow "
        "-fno-sanitize=null,pointer-overflow -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS"
    )
    return build("sanitised", flags, targets=["check", "fuzz"])


def test_odd_shapes_under_sanitisers(sanitised):
    assert checked_instruction_sets(sanitised) == INSTRUCTION_SETS


def test_random_programs_under_sanitisers(sanitised):
    """FUZZ_SECONDS lengthens the run, and FUZZ_SEED is the seed of its first case."""
    extent = os.getenv("FUZZ_SEED", "0"), str(QUICK_CASES), os.getenv("FUZZ_SECONDS", "0")
    result = subprocess.run([sanitised / "fuzz", *extent], stdout=subprocess.PIPE, text=True)
    cases = result.stdout.splitlines()
    print(len(cases), "cases")
    assert result.returncode == 0, cases[-2:]
    assert {case.split()[-1] for case in cases} == set(INSTRUCTION_SETS)


@needs("aarch64-linux-gnu-g++", "qemu-aarch64")
def test_arm_under_qemu():
    definitions = [
        "CMAKE_SYSTEM_NAME=Linux",
        "CMAKE_SYSTEM_PROCESSOR=aarch64",
        "CMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
        "CMAKE_CXX_FLAGS=-O2",  # which compiles sooner than a release's -O3
        "CMAKE_BUILD_TYPE=",
        "CMAKE_EXE_LINKER_FLAGS=-static",
    ]
    folder = build("neon", *definitions)
    for cpu, best in {"max": "i8mm", "neoverse-n1": "neon", "cortex-a53": "portable"}.items():
        assert checked_instruction_sets(folder, ["qemu-aarch64", "-cpu", cpu], "best") == [best]


@needs_x86
@pytest.mark.skipif(not Path("/usr/include/simde").is_dir(), reason="needs libsimde-dev")
def test_avx512_and_vnni_through_simde():
    # The real kernels are linked in too. Built as pip builds them, they come from the cache.
    like_pip = "CMAKE_BUILD_TYPE=Release", "CMAKE_CXX_COMPILER=g++"
    checked = checked_instruction_sets(build("simde", "EMULATE_X86=ON", *like_pip))
    assert checked == ["emulated_avxvnni", "emulated_avx512", "emulated_avx512vnni"]
