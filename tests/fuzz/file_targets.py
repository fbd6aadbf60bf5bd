"""Loading a model and generating from it, with one of its files damaged."""

import os
import shutil
import struct
import zlib
from contextlib import contextmanager
from pathlib import Path

from plancha import LLM, LoRARequest, PlanchaError, SamplingParams
from tests.fuzz.containers import Gguf, Safetensors
from tests.fuzz.mutations import damage_bytes, damage_json, edge, flip, overwrite

PROMPT = "The same answer, every time. " * 4
PARAMS = SamplingParams(seed=1, max_tokens=3, logprobs=2, ignore_eos=True)
CONTAINERS = {".gguf": Gguf, ".safetensors": Safetensors}
# A case works in a copy of its sample, under this name.
COPY = Path("copy")


def load(model, **options):
    return LLM(model, threads=1, kv_cache_memory_bytes=2 << 20, **options)


def ask(llm, **options):
    """How many tokens were cached, and the answer."""
    [output] = llm.generate(PROMPT, PARAMS, use_tqdm=False, **options)
    return output.num_cached_tokens, output.outputs[0].logprobs


@contextmanager
def refusal_is_wrong(unless=False):
    try:
        yield
    except PlanchaError as error:
        assert unless, f"it should have been a miss: {error}"
        raise


class Files:
    """Each sample is a folder. Here it holds a model."""

    def __init__(self, model, samples):
        self.model = model
        self.answers = {each: self.answer(each) for each in sorted(samples.iterdir())}
        self.containers = {
            path: CONTAINERS[path.suffix](path)
            for path in samples.glob("*/*")
            if path.suffix in CONTAINERS
        }

    def answer(self, folder):
        return ask(load(folder))[1]

    def run(self, rng):
        sample = rng.choice(list(self.answers))
        shutil.copytree(sample, COPY, copy_function=os.symlink)
        paths = sorted(sample.iterdir())
        [path] = rng.choices(paths, [self._weight(each) for each in paths])
        content, is_evident = self._damage(rng, path)
        (damaged := COPY / path.name).unlink()
        damaged.write_bytes(content)
        print("in", path.relative_to(sample.parent))
        if path in self.containers and not is_evident and rng.random() < 0.2:
            os.truncate(damaged, 1 << 30)  # so that a wrong length fits, as in a real model
        answer = self.answer(COPY)
        assert not is_evident or answer == self.answers[sample], "the answer changed silently"

    def _weight(self, path):
        return 5 if path in self.containers or path.name == "config.json" else 1

    def _damage(self, rng, path):
        if rng.random() < 0.8:
            if container := self.containers.get(path):
                how = rng.choice(container.EVIDENT + container.OTHERS)
                return getattr(container, how)(rng), how in container.EVIDENT
            if path.suffix == ".json":
                return damage_json(rng, path.read_bytes()), False
        return damage_bytes(rng, path.read_bytes()), False


class Adapters(Files):
    def answer(self, folder):
        return ask(load(self.model), lora_request=LoRARequest("a", 1, str(folder)))[1]


class Calibrations(Files):
    def answer(self, folder):
        [path] = folder.iterdir()
        formats = ("int4-mean", "int4-kmeans", "int4-hessian")
        uses = [{"kv_cache_dtype": each} for each in formats]
        uses.append({"kv_policy": "infinigen", "kv_disk_dir": "slow", "kv_disk_bytes": 1 << 20})
        return [ask(load(self.model, kv_calibration=path, **each))[1] for each in uses]


class Schedules(Files):
    def answer(self, folder):
        [path] = folder.iterdir()
        return ask(load(self.model, schedule=str(path)))[1]

    def _damage(self, rng, path):
        """No schedule may change an answer."""
        return super()._damage(rng, path)[0], True


class Pages:
    """Each sample is a folder for the pages of the KV format that it is named after."""

    _HEADER = struct.Struct("<8sIIQ32s")

    def __init__(self, model, samples):
        self.model = model
        self.answers = {each: self.ask(each, each.name)[1] for each in sorted(samples.iterdir())}

    def ask(self, folder, format):
        calibration = self.model / "calibration" if format == "int4-kmeans" else None
        llm = load(
            self.model, kv_disk_dir=folder, kv_cache_dtype=format, kv_calibration=calibration
        )
        try:
            return ask(llm)
        finally:
            llm._generator.engine.cache.tiers.disk.flush()

    def run(self, rng):
        sample = rng.choice(list(self.answers))
        shutil.copytree(sample, COPY)
        paths = sorted(COPY.glob("*/*"), key=lambda path: path.stat().st_mtime, reverse=True)
        path = paths[at := rng.randrange(len(paths))]
        content = path.read_bytes()
        damaged, is_valid = self._damage(rng, content, paths[at - 1].read_bytes())
        path.write_bytes(damaged)
        with refusal_is_wrong(unless=is_valid):
            cached, answer = self.ask(COPY, sample.name)
        if is_valid or damaged == content:
            assert cached == 32 * len(paths)
        else:
            assert (cached, answer) == (32 * at, self.answers[sample])
            assert path.read_bytes() == content, "the page was not written again"

    def _damage(self, rng, content, neighbour):
        """The file, and whether nothing in it shows the damage."""
        magic, version, _, size, key = self._HEADER.unpack_from(content)
        page = content[self._HEADER.size :]
        match how := rng.choice(["bytes", "bytes", "misplaced", "version", "size", "values"]):
            case "bytes":
                return damage_bytes(rng, content), False
            case "misplaced":
                return neighbour, False
            case "version":
                version = edge(rng, version) % (1 << 32)
            case "size":
                page = (page * 2)[: edge(rng, size)]
            case "values":
                page = rng.choice([flip(rng, page), overwrite(rng, page), rng.randbytes(size)])
        header = self._HEADER.pack(magic, version, zlib.crc32(page), len(page), key)
        return header + page, how == "values"
