"""Test the torch back end on this machine's GPU, and then time it against transformers.

It runs from a checkout with nothing built or installed, and uses no network. It needs PyTorch,
Triton, NumPy, tokenizers and transformers.
"""

# ruff: noqa: E402
import argparse
import json
import logging
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(CHECKOUT / "src"), str(CHECKOUT)]
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}

from dataclasses import replace
from types import SimpleNamespace

import torch
import transformers

from plancha import SamplingParams, machine
from plancha.backends.choice import release_memory
from plancha.backends.loading import Neighbours
from plancha.backends.torch import fitting
from plancha.backends.torch.device import choose_device, usable_devices
from plancha.config import Config
from plancha.files import write_atomically
from plancha.runtime import workload_of
from plancha.weights.settings import Settings
from tests.support import engine_checks
from tests.support.architectures import ARCHITECTURES, write_architecture
from tests.support.conformance import CASES, SERVING_CASES
from tests.support.loading import engine_on
from tests.support.logits import open_model
from tests.support.models import TINY, random_tokens, write_model
from tests.support.shapes import SHAPES, Borrowed, transformers_model
from tests.support.subjects import on_torch, torch_subject

PROMPT_TOKENS, NEW_TOKENS, STREAMS = 128, 128, 64
# Most of the tests' time goes into compiling, which processes share out. Each holds a CUDA context.
MOST_WORKERS = 12
TARGETS = {"share of bandwidth": 0.7, "MXFP4 over bf16": 1.8, f"{STREAMS} streams, ratio": 3}

logging.getLogger("plancha").setLevel(logging.ERROR)
transformers.logging.set_verbosity_error()


def open_device(device, dtype):
    return choose_device(device, dtype, Settings("", {}))


def conformance(device, dtype, case):
    chosen = open_device(device, dtype)
    (CASES | SERVING_CASES)[case](torch_subject(chosen.dtype, device, chosen.uses_triton))


def parity(device, folder):
    engine_checks.check_parity_in_float32(folder, device)
    backend = on_torch(open_model(folder), open_device(device, "auto"), pages=12)
    engine_checks.check_parity_in_16_bits(folder, backend)


def invariance(device, folder, quantization, cache):
    options = {"device": device, "quantization": quantization, "kv_cache_dtype": cache}
    engine_checks.check_invariance(folder, **options)


def architecture(device, name):
    with tempfile.TemporaryDirectory() as folder:
        # Earlier releases of transformers know no other limit.
        changes = {"swiglu_limit": 7.0} if name == "gpt_oss" else {}
        parity(device, write_architecture(folder, name, **changes))
        if "moe" in name or name == "gpt_oss":
            invariance(device, folder, "mxfp4", "auto")


def attempt(check, *arguments):
    torch.set_num_threads(2)
    try:
        release_memory()
        check(*arguments)
    except Exception:
        return traceback.format_exc()
    return None


def run_tests(device, shape, pattern):
    """Returns each failure's traceback, by the test's name."""
    best, failures = open_device(device, "auto").dtype_name, {}
    spawn, workers = (
        multiprocessing.get_context("spawn"),
        min(MOST_WORKERS, machine.usable_threads()),
    )
    if device == "cuda":
        workers = max(1, min(workers, torch.cuda.mem_get_info()[0] // (5 << 30)))
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(workers, spawn) as pool:
        tests = {}

        def submit(check, *arguments):
            name = " ".join([check.__name__, *(str(each) for each in arguments if each != folder)])
            if re.search(pattern, name):
                tests[pool.submit(attempt, check, device, *arguments)] = name

        for name in ARCHITECTURES:
            submit(architecture, name)
        write_model(folder, dtype=torch.bfloat16, **shape)
        submit(invariance, folder, None, "auto")
        submit(invariance, folder, "mxfp4", "int4")
        submit(parity, folder)
        for dtype in dict.fromkeys([best, "float16", "float32"]):
            for case in CASES | SERVING_CASES:
                submit(conformance, dtype, case)
        for done, test in enumerate(as_completed(tests), 1):
            if failure := test.result():
                failures[tests[test]] = failure
                print(f"FAILED {tests[test]}\n{failure}", flush=True)
            if done % 25 == 0 or done == len(tests):
                print(f"{done} of {len(tests)} tests have run; {len(failures)} failed", flush=True)
    return failures


def timed(device, work):
    wait = getattr(torch, device).synchronize
    wait()
    started = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - started


def bandwidth(device):
    """In bytes a second, read and written, as a large copy moves them."""
    source = torch.randn(1 << 28, device=device)
    target = torch.empty_like(source)
    seconds = min(timed(device, lambda: [target.copy_(source) for _ in range(5)]) for _ in range(4))
    return 5 * 2 * source.nbytes / seconds


def start(device, model, format_name=None):
    config, context = model.config, PROMPT_TOKENS + NEW_TOKENS
    token_bytes = 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    options = Config.of(
        backend="torch",
        device=device,
        dtype="bfloat16",
        max_model_len=context,
        max_num_seqs=STREAMS,
        kv_cache_memory_bytes=(STREAMS + 1) * context * token_bytes,
        enable_prefix_caching=False,
    )
    network = Borrowed(model, format_name).build()
    borrowed = SimpleNamespace(network=network, checkpoint=SimpleNamespace(config=Settings("", {})))
    loaded = fitting.load(borrowed, workload_of(options), Neighbours())
    scheduler = replace(options.scheduler, max_num_batched_tokens=loaded.step_tokens)
    options = replace(options, scheduler=scheduler)
    return engine_on(loaded.backend, options, network.vocab_size, loaded.context)


def prompts(streams):
    return [random_tokens(PROMPT_TOKENS, seed) for seed in range(streams)]


def run_ours(engine, streams):
    """Tokens a second from start to end, and after the first step that gives a token."""
    params = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
    started, times = time.perf_counter(), []
    for prompt in prompts(streams):
        engine.add(engine.prepare(prompt, params)[0])
    while engine.has_work:
        outputs = engine.step()
        times += [time.perf_counter()] * len(outputs)
    assert len(times) == streams * NEW_TOKENS
    later = [each for each in times if each > times[0]]
    return len(times) / (times[-1] - started), len(later) / (times[-1] - times[0])


def run_theirs(device, model, streams):
    ids = torch.tensor(prompts(streams), device=device)
    settings = {"do_sample": False, "min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    seconds = timed(device, lambda: model.generate(ids, attention_mask=ids > -1, **settings))
    return streams * NEW_TOKENS / seconds


def in_turns(count, *contenders):
    """Each one's median, after a round to warm up."""
    rounds = [[each() for each in contenders] for _ in range(1 + count)]
    return [statistics.median(column) for column in zip(*rounds[1:], strict=True)]


def against_transformers(device, shape, rounds):
    model, figures = transformers_model(device, **shape), {}
    engine = start(device, model)
    for name, streams in (("one stream", 1), (f"{STREAMS} streams", STREAMS)):
        ours, theirs = in_turns(
            rounds,
            lambda streams=streams: run_ours(engine, streams)[0],
            lambda streams=streams: run_theirs(device, model, streams),
        )
        figures |= {f"{name}, tokens/s": ours, f"{name}, ratio": ours / theirs}
    return engine, figures


def measure(device, shape, ceiling, rounds):
    dense, figures = against_transformers(device, shape, rounds)
    release_memory()
    coded = start(device, transformers_model("meta", **shape), "MXFP4")
    speed, coded_speed = in_turns(
        rounds, lambda: run_ours(dense, 1)[1], lambda: run_ours(coded, 1)[1]
    )
    weight_bytes = sum(layer.weight.nbytes for layer in dense.backend.layers)
    return figures | {
        "decoding, tokens/s": speed,
        "share of bandwidth": speed * weight_bytes / ceiling,
        "MXFP4 over bf16": coded_speed / speed,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=usable_devices(), help="by default, the GPU")
    parser.add_argument("--tiny", action="store_true", help="rehearse with one tiny shape")
    parser.add_argument("--tests", default="", metavar="PATTERN", help="run only those it matches")
    parser.add_argument("--rounds", type=int, default=3, help="of each measurement")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here too")
    arguments, started = parser.parse_args(), time.monotonic()
    device = arguments.device or usable_devices()[0]
    if device == "cpu" and not arguments.device:
        parser.error("PyTorch finds no GPU; to rehearse without one, add --device cpu --tiny")
    shapes = {"tiny": TINY | {"model_type": "qwen3", "head_dim": 32}} if arguments.tiny else SHAPES

    print(chosen := open_device(device, "auto"), f"with PyTorch {torch.__version__}", flush=True)
    failures = run_tests(device, next(iter(shapes.values())), arguments.tests)
    ceiling, figures = bandwidth(device), {}
    print(f"Memory bandwidth: {ceiling / 1e9:.0f} GB/s", flush=True)
    for name, shape in shapes.items():
        release_memory()
        print(f"{name}, with ratios to transformers' generate:", flush=True)
        try:
            figures[name] = measure(device, shape, ceiling, max(1, arguments.rounds))
        except Exception:
            failures[name] = traceback.format_exc()
            print(f"NOT MEASURED\n{failures[name]}")
        for figure, value in figures.get(name, {}).items():
            target = TARGETS.get(figure) if name == "Qwen3-8B" else None
            verdict = f"  ({'meets' if value >= target else 'MISSES'} {target})" if target else ""
            print(f"  {figure:<24}{value:10.2f}{verdict}", flush=True)
    seconds = time.monotonic() - started
    print(f"Failures: {len(failures)}, in {seconds:.0f} s")
    if arguments.json:
        results = {"place": str(chosen), "bandwidth": ceiling, "seconds": seconds}
        content = json.dumps(results | {"figures": figures, "failures": failures}, indent=1)
        write_atomically(arguments.json, content.encode())
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
