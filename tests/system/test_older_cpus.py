"""One build must run on any x86-64 CPU, without an illegal instruction."""

import subprocess
import sys

import pytest

from plancha import LLM, SamplingParams
from tests.support.programs import needs, needs_x86

PROGRAM = """
import sys
from plancha import LLM, SamplingParams
from plancha._native import instruction_sets
llm = LLM(sys.argv[1], quantization="q4", kv_cache_memory_bytes=1 << 24)
print(instruction_sets()[0], llm.generate("hello", SamplingParams(seed=1))[0].outputs[0].token_ids)
"""


@needs_x86
@needs("qemu-x86_64")
@pytest.mark.parametrize(("cpu", "kernels"), [("IvyBridge", "portable"), ("Haswell", "avx2")])
def test_the_best_kernels_that_the_cpu_has_are_chosen(tiny_model, cpu, kernels):
    command = ["qemu-x86_64", "-cpu", cpu, sys.executable, "-c", PROGRAM, tiny_model]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    llm = LLM(tiny_model, quantization="q4", instruction_set=kernels)
    expected = llm.generate("hello", SamplingParams(seed=1))[0].outputs[0].token_ids
    assert printed == f"{kernels} {expected}\n"
