"""With fewer rows than threads, each row is cut up among them."""

import pytest

from plancha.backends.batch import Batch, Chunk, LogitsRequest, tables_of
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


@pytest.mark.parametrize("name", ["qwen3", "gemma3_text", "gpt2", "olmo3", "qwen3_5"])
@pytest.mark.parametrize("quantization", [None, "q4", "q8"])
def test_slices_change_no_bit(tmp_path, name, quantization):
    model = open_model(write_architecture(tmp_path, name), quantization)
    for instruction_set in INSTRUCTION_SETS:
        check_bits(native(model, instruction_set, threads=7))


@pytest.fixture(scope="module")
def task_counts(tmp_path_factory):
    """Of each job on 64 threads, for a model with the heads of an 8B one."""
    sizes = {"hidden_size": 2048, "intermediate_size": 2048, "vocab_size": 2048, "head_dim": 64}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "num_hidden_layers": 2}
    folder = write_architecture(tmp_path_factory.mktemp("wide"), "qwen3", **sizes, **heads)
    backend = native(open_model(folder, "q4"), max_tokens=16)

    def count(schedule, rows):
        backend.use(schedule)
        chunk = Chunk(random_tokens(rows), 300, tables_of(range(10), 1))
        [times] = backend.task_times(Batch([chunk], [LogitsRequest(rows - 1)]), 64, 1)
        return [len(tasks) for tasks in times.jobs]

    return count


def test_a_lone_row_is_cut_by_column_or_by_head(task_counts):
    cut, whole = task_counts(ALWAYS, 1), task_counts(SELDOM, 1)
    assert min(cut) == 32
    # A layer has two norms, four roundings and the heads' ops. The output has a norm and one more.
    # The first layer's first three are fused with the embedding and angles, which take whole rows.
    assert cut.count(64) - whole.count(64) == 2 * 6 + 2 - 2
    assert cut.count(32) - whole.count(32) == 2 - 1


def test_a_few_rows_are_cut_wherever_that_adds_no_barrier(task_counts):
    # Those that are left are the norms, whose rounding would need one.
    assert task_counts(SELDOM, 16).count(16) == 2 * 2
