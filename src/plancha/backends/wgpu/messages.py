"""What passes between the server and the driver's process."""

from typing import NamedTuple

Call = tuple[int, int, int, int]  # a bound kernel's number, and its workgroups along each axis
Write = tuple[int, int, bytes]  # a buffer's number, an offset, and the content


class Adapter(NamedTuple):
    name: str  # by which `--device` knows it
    model: str
    kind: str  # discrete, integrated, software or other
    driver: str
    binding_bytes: int  # of the largest buffer that a shader can see
    bindings: int  # how many it can see
    workgroup_bytes: int
    has_f16: bool
    has_subgroups: bool

    def __str__(self) -> str:
        features = [self.kind, self.driver] + ["f16"] * self.has_f16
        return f"{self.model} ({', '.join(features + ['subgroups'] * self.has_subgroups)})"


class Range(NamedTuple):
    buffer: int
    offset: int
    size: int


class Reply(NamedTuple):
    content: bytes  # of the ranges that were read, one after another
    recording_seconds: float  # of the next step, while this one ran
    waiting_seconds: float  # for the GPU, after that
