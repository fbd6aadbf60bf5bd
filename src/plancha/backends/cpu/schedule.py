"""How the kernels' work is cut up and fetched. No schedule changes a bit of the result."""

import hashlib
import json
import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from plancha import machine
from plancha.errors import ModelError, brief, first_line
from plancha.files import user_path, write_atomically
from plancha.weights.settings import parse_settings
from plancha.weights.tensor import Tensor

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
_ZEN_5 = 26

# Each setting's meaning, and the values that it may take.
KNOBS: dict[str, tuple[str, tuple[int, ...]]] = {
    "thread_percent": ("the share of the allowed threads that compute", (25, 50, 75, 100)),
    "tile_tokens": ("the most tokens that a matmul holds in registers", (1, 2, 3, 4, 5, 6, 8, 12)),
    "block_kib": ("activations that weights pass over at a time", (8, 24, 96, 192, 384, 768, 1536)),
    "tasks_per_thread": ("the pieces that a matmul is cut into", (1, 2, 4, 8, 16, 48, 128)),
    "prefetch_bytes": (
        "how far ahead weights are fetched",
        (0, 512, 1024, 2048, 4096, 8192, 16384),
    ),
    "streams": ("distant runs of weights that a thread reads by turns", (1, 2, 3, 4, 6, 8)),
    "unpack_tokens": ("the fewest tokens for which weights are unpacked", (5, 9, 17, 33, 65)),
    "barrier_columns": (
        "the work that sharing a row among threads must save for each barrier",
        (0, 1024, 2048, 4096, 8192, 32768),
    ),
}


@cache
def _prefers_one_stream() -> bool:
    """Zen 5 reads one stream, fetched far ahead, a quarter faster than several. Zen 3 does not."""
    return machine.amd_family() >= _ZEN_5


@dataclass(frozen=True)
class Schedule:
    thread_percent: int = 100
    tile_tokens: int = 12
    block_kib: int = 384
    tasks_per_thread: int = 48
    prefetch_bytes: int = field(default_factory=lambda: 8192 if _prefers_one_stream() else 2048)
    streams: int = field(default_factory=lambda: 1 if _prefers_one_stream() else 3)
    unpack_tokens: int = 5
    barrier_columns: int = 4096

    def changed(self, values: Mapping[str, Any]) -> "Schedule":
        for name, value in values.items():
            if name not in KNOBS:
                raise ModelError(f"a schedule has {', '.join(KNOBS)}, and no {brief(name)}")
            if type(value) is not int or value not in KNOBS[name][1]:
                raise ModelError(f"{name} must be one of {KNOBS[name][1]}, not {brief(value)}")
        return replace(self, **values)

    def threads(self, allowed: int) -> int:
        return max(1, allowed * self.thread_percent // 100)


def schedule_path(matrices: Iterable[Tensor], instruction_set: str, threads: int) -> Path:
    """Models with the same shapes and formats share a schedule, on the same kind of machine."""
    shapes = [(each.format.name, each.rows, each.columns) for each in matrices]
    key = json.dumps([machine.processor_name(), instruction_set, threads, shapes])
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "plancha")
    folder = user_path(os.environ.get("PLANCHA_CACHE") or usual)
    return folder / "schedules" / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.json"


def save_schedule(path: Path, schedule: Schedule, note: str) -> None:
    content = {"version": FORMAT_VERSION, "note": note, "schedule": asdict(schedule)}
    write_atomically(path, json.dumps(content, indent=2).encode())


def read_schedule(path: Path) -> Schedule:
    try:
        settings = parse_settings(str(path), path.read_bytes())
    except OSError as error:
        raise ModelError(f"cannot read the schedule: {first_line(error)}") from error
    if settings.size("version") > FORMAT_VERSION:
        raise ModelError(f"{path} is from a later release of Plancha")
    values = dict(settings.get("schedule", dict))
    if settings.size("version") == 1:
        values.pop("team_tokens", None)  # attention's tile, which never gained from tuning
    return Schedule().changed(values)


def choose_schedule(wanted: str, tuned: Path) -> Schedule:
    """`wanted` is auto, default, or a file."""
    if wanted not in ("auto", "default"):
        return read_schedule(user_path(wanted))
    if wanted == "auto" and os.path.exists(tuned):  # noqa: PTH110  (Path.exists can raise)
        try:
            schedule = read_schedule(tuned)
        except ModelError as error:
            logger.warning("Passing over the tuned schedule in %s: %s", tuned, error)
        else:
            logger.info("Schedule: %s", tuned)
            return schedule
    return Schedule()
