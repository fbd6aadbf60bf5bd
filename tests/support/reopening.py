"""Open, use and close a model many times, and print what the process holds after each.

python -m tests.support.reopening MODEL ROUNDS close|drop OPTIONS_AS_JSON
"""

import gc
import json
import sys
import time

import psutil

from plancha import LLM, SamplingParams, StructuredOutputsParams


def holdings():
    process = psutil.Process()
    return {
        "threads": process.num_threads(),
        "children": len(process.children(recursive=True)),
        "files": process.num_fds(),
        "resident": process.memory_info().rss,
    }


def settled(usual):
    """A thread that was told to end may take a moment to do so."""
    deadline = time.monotonic() + 5
    while (now := holdings())["threads"] > usual and time.monotonic() < deadline:
        time.sleep(0.01)
    return now


def main(model, rounds, ending, options):
    choice = StructuredOutputsParams(choice=["yes", "no"])
    gc.disable()  # a model that is dropped must not have to wait for the collector
    before = holdings()
    for number in range(int(rounds)):
        llm = LLM(model, **json.loads(options))
        # Only some rounds have a grammar, as its process is slow to start.
        params = SamplingParams(max_tokens=4, structured_outputs=None if number % 8 else choice)
        llm.generate([[5 + number] * 100, [6, 7]], params, use_tqdm=False)
        while_open = holdings()
        if ending == "close":
            llm.close()
        else:
            del llm
        after = settled(before["threads"])
        print(json.dumps({"before": before, "open": while_open, "after": after}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
