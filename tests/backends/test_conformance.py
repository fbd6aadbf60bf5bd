"""One suite for every back end. Triton's kernels run in its interpreter."""

from functools import partial
from importlib.util import find_spec

import pytest
import torch

from plancha.graph.ops import Ops
from tests.backends.test_drafter_ops import OPS as DRAFTER_OPS
from tests.backends.test_tower_ops import OPS as TOWER_OPS
from tests.support.backends import native
from tests.support.conformance import CASES, ENCODER_CASES, SERVING_CASES
from tests.support.shaders import on_wgpu
from tests.support.subjects import REFERENCE, Subject, torch_subject

SUBJECTS = {
    "reference": REFERENCE,
    "cpu": Subject(native, attention_error=1e-3),  # it rounds queries and weights to 15 bits
    # It rounds keys and values to 16 bits.
    "wgpu": Subject(partial(on_wgpu, has_subgroups=False), attention_error=1e-4),
    "wgpu in slabs": Subject(partial(on_wgpu, slab_bytes=1 << 12), attention_error=1e-4),
    "torch float32": torch_subject(torch.float32),
    "torch bfloat16": torch_subject(torch.bfloat16),
    "torch float16": torch_subject(torch.float16),
}
if find_spec("triton"):
    # It serves only in 16 bits, as the system tests run it, but float32 shows smaller faults.
    SUBJECTS["triton float32"] = torch_subject(torch.float32, uses_triton=True)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("subject", SUBJECTS)
def test_op(subject, case):
    CASES[case](SUBJECTS[subject])


@pytest.mark.parametrize("case", SERVING_CASES)
@pytest.mark.parametrize("subject", [x for x in SUBJECTS if SUBJECTS[x].serves and "wgpu" not in x])
def test_what_only_a_serving_back_end_has(subject, case):
    """wgpu refuses all of these at start-up."""
    SERVING_CASES[case](SUBJECTS[subject])


@pytest.mark.parametrize("case", ENCODER_CASES)
@pytest.mark.parametrize("subject", ["reference", "cpu", "wgpu", "wgpu in slabs"])
def test_what_encoders_need(subject, case):
    ENCODER_CASES[case](SUBJECTS[subject])


def test_every_op_has_a_case():
    named = {word for case in CASES | ENCODER_CASES for word in case.split()[0].split("_and_")}
    assert {
        name for name in vars(Ops) if not name.startswith("_")
    } <= named | TOWER_OPS | DRAFTER_OPS
