"""With fewer rows than threads, each row is cut up among them."""

import pytest

from plancha.backends.batch import Batch, Chunk, LogitsRequest, Sampling, pack_tokens, tables_of
from plancha.backends.cpu.schedule import Schedule
from tests.support.architectures import write_architecture
from tests.support.backends import INSTRUCTION_SETS, native
from tests.support.logits import all_logits, open_model
from tests.support.models import random_tokens

ALWAYS, SELDOM = Schedule(barrier_columns=0), Schedule(barrier_columns=32768)


def check_bits(backend):
    tokens = random_tokens(12)
    expected = all_logits(backend, tokens).tobytes()
    backend.use(ALWAYS)
    assert all_logits(backend, tokens, chunk=[1, 2, 3]).tobytes() == expected


@pytest.mark.parametrize(
    "name", ["qwen3", "gemma3_text", "gemma4_shared", "granite", "gpt2", "olmo3", "qwen3_5"]
)
@pytest.mark.parametrize("quantization", [None, "q4", "q8"])
def test_slices_change_no_bit(tmp_path, name, quantization):
    model = open_model(write_architecture(tmp_path, name), quantization)
    for instruction_set in INSTRUCTION_SETS:
        check_bits(native(model, instruction_set, threads=7))


@pytest.fixture(scope="module")
def task_counts(tmp_path_factory):
    """Of each job on 64 threads, for a model with the heads of an 8B one."""
    sizes = {"hidden_size": 2048, "intermediate_size": 2048, "vocab_size": 2048, "head_dim": 128}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "num_hidden_layers": 2}
    folder = write_architecture(tmp_path_factory.mktemp("wide"), "qwen3", **sizes, **heads)
    backend = native(open_model(folder, "q4"), max_tokens=16)

    def count(schedule, rows=1, context=300, requests=None):
        backend.use(schedule)
        chunk = Chunk(random_tokens(rows), context, tables_of(range(10), 1))
        [times] = backend.task_times(Batch([chunk], requests or [LogitsRequest(rows - 1)]), 64, 1)
        return [len(tasks) for tasks in times.jobs]

    return count


@pytest.mark.parametrize(("context", "attention_jobs"), [(0, 1), (100, 1), (300, 2)])
def test_each_phase_of_one_stream_has_64_tasks(task_counts, context, attention_jobs):
    counts = task_counts(ALWAYS, context=context)
    assert min(counts) == 64
    # Work on one thread is no job, so only their number shows that none is left there. A layer has
    # four matmuls and their roundings, two norms, and the heads' norms, RoPE and storing.
    layer = 4 + 4 + 2 + 3 + attention_jobs
    assert len(counts) == 2 * layer + len(["embedding", "selection", "norm", "rounding", "head"])


@pytest.mark.parametrize("rows", [1, 16])
def test_each_pass_of_sampling_has_64_tasks_for_each_row(task_counts, rows):
    asked = {"allowed": b"\xff" * 256, "prompt": pack_tokens([1]), "logprobs": 5}
    plain = [LogitsRequest(row) for row in range(rows)]
    sampled = [LogitsRequest(row, Sampling(temperature=1), **asked) for row in range(rows)]
    before, after = (task_counts(SELDOM, rows, requests=each) for each in (plain, sampled))
    passes = ["mask", "copy", "best", "race", "best without penalties", "logprobs"]
    assert after[len(before) :].count(64 * rows) == len(passes)


def test_by_default_a_head_is_kept_whole_to_save_barriers(task_counts):
    assert min(task_counts(Schedule())) == 32


def test_a_few_rows_are_cut_wherever_that_adds_no_barrier(task_counts):
    # Those that are left are the norms, whose rounding would need one.
    assert task_counts(SELDOM, 16).count(16) == 2 * 2
