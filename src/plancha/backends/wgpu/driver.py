"""The process that talks to the GPU. Each message from its parent names a method of `Driver`.

It is apart from the server for two reasons. wgpu aborts its process when a device is lost. And
recording a step takes a thousand foreign calls, each of which would wait for the server's GIL.
"""

import pickle
import signal
import socket
import sys
import time
from collections.abc import Sequence
from typing import Any

import wgpu
from wgpu.backends.wgpu_native import _api as native
from wgpu.backends.wgpu_native.extras import set_instance_extras

from plancha.backends.wgpu.messages import Adapter, Call, Range, Reply, Write

_KINDS = {"DiscreteGPU": "discrete", "IntegratedGPU": "integrated", "CPU": "software"}
_PREFERENCE = ("discrete", "integrated", "other", "software")
_PROBE_BYTES = 128 << 20
# wgpu keeps a copy of what is written until the next submission.
_UNSUBMITTED_BYTES = 64 << 20
_RECORDED_STEPS = 8
_USAGE = wgpu.BufferUsage
_STORAGE = _USAGE.STORAGE | _USAGE.COPY_SRC | _USAGE.COPY_DST


class Driver:
    """Its parent numbers the buffers and the bound kernels."""

    def __init__(self, budget_percent: int | None) -> None:
        set_instance_extras(["Vulkan", "Metal"], budget_for_device_creation=budget_percent)
        self._adapters = sorted(
            wgpu.gpu.enumerate_adapters_sync(), key=lambda each: _PREFERENCE.index(_kind(each))
        )
        self._objects: dict[int, Any] = {}
        self._pipelines: dict[str, tuple[Any, Any]] = {}
        self._recorded: dict[tuple[Call, ...], Any] = {}  # the least recently used first
        self._unsubmitted = 0

    def adapters(self) -> list[Adapter]:
        return [
            Adapter(
                f"{each.info['backend_type'].lower()}{index}",
                each.info["device"],
                _kind(each),
                f"{each.info['vendor']} {each.info['description']}".strip(),
                min(each.limits[f"max-{x}-size"] for x in ("storage-buffer-binding", "buffer")),
                each.limits["max-storage-buffers-per-shader-stage"],
                each.limits["max-compute-workgroup-storage-size"],
                "shader-f16" in each.features,
                not each.features.isdisjoint({"subgroup", "subgroups"}),
            )
            for index, each in enumerate(self._adapters)
        ]

    def open(self, index: int, adapter: Adapter) -> None:
        self._device = self._adapters[index].request_device_sync(
            required_features=["shader-f16"] * adapter.has_f16
            + ["subgroup"] * adapter.has_subgroups,
            required_limits={"max-storage-buffer-binding-size": adapter.binding_bytes},
        )
        self._batch_layout = self._layout(["read-only-storage"])
        self._resize_batch(1 << 12)
        self._resize_results(1 << 12)

    def free_bytes(self, most: int) -> int:
        """wgpu tells nothing of a device's memory, so this takes it until no more is given."""
        taken: list[Any] = []
        try:
            while len(taken) * _PROBE_BYTES < most:
                taken.append(self._device.create_buffer(size=_PROBE_BYTES, usage=_STORAGE))
        except wgpu.GPUError as error:
            if not _is_out_of_memory(error):
                raise
        return len(taken) * _PROBE_BYTES

    def bandwidth(self) -> float:
        """In bytes a second, read and written, as large copies move them."""
        source, target = (
            self._device.create_buffer(size=2 * _PROBE_BYTES, usage=_STORAGE) for _ in range(2)
        )

        def seconds(copies: int = 8) -> float:
            started, encoder = time.perf_counter(), self._device.create_command_encoder()
            for _ in range(copies):
                encoder.copy_buffer_to_buffer(source, 0, target, 0, source.size)
            self._device.queue.submit([encoder.finish()])
            self._flush()
            return (time.perf_counter() - started) / copies

        return 4 * _PROBE_BYTES / min(seconds() for _ in range(3))

    def allocate(self, sizes: dict[int, int]) -> None:
        for number, size in sizes.items():
            self._objects[number] = self._device.create_buffer(size=size, usage=_STORAGE)

    def release(self, numbers: Sequence[int]) -> None:
        self._recorded.clear()
        for number in numbers:
            if isinstance(dropped := self._objects.pop(number, None), wgpu.GPUBuffer):
                dropped.destroy()
        self._flush()

    def write(self, writes: Sequence[Write]) -> None:
        for number, offset, content in writes:
            self._device.queue.write_buffer(self._objects[number], offset, content)
            self._unsubmitted += len(content)
        if self._unsubmitted > _UNSUBMITTED_BYTES:
            self._flush()

    def bind(
        self, number: int, source: str, settings: bytes, buffers: Sequence[tuple[int, bool]]
    ) -> None:
        """Each buffer comes with whether the shader writes it."""
        if source not in self._pipelines:
            kinds = ["storage" if writes else "read-only-storage" for _, writes in buffers]
            self._pipelines[source] = self._compile(source, self._layout(["uniform", *kinds]))
        pipeline, layout = self._pipelines[source]
        uniform = self._device.create_buffer(
            size=len(settings), usage=_USAGE.UNIFORM | _USAGE.COPY_DST
        )
        self._device.queue.write_buffer(uniform, 0, settings)
        group = self._group(layout, [uniform, *(self._objects[each] for each, _ in buffers)])
        self._objects[number] = pipeline._internal, group._internal, group

    def run(
        self, calls: Sequence[Call], batch: bytes, writes: Sequence[Write], reads: Sequence[Range]
    ) -> Reply:
        """Steps mostly repeat their calls, so these are recorded again while the GPU works."""
        size = sum(each.size for each in reads)
        if len(batch) > self._batch.size:
            self._resize_batch(2 * len(batch))
        if size > self._results.size:
            self._resize_results(size)
        self._device.queue.write_buffer(self._batch, 0, batch)
        self.write(writes)
        commands = self._recorded.pop(tuple(calls), None) or self._record(calls)
        self._device.queue.submit([commands, self._copies(reads)])
        # Even with nothing to read, a step must not end before its work does.
        mapping = self._results.map_async("READ_NOSYNC", 0, max(size, 4))
        submitted = time.perf_counter()
        self._recorded[tuple(calls)], self._unsubmitted = self._record(calls), 0
        if len(self._recorded) > _RECORDED_STEPS:
            del self._recorded[next(iter(self._recorded))]
        recorded = time.perf_counter()
        mapping.sync_wait()
        done = time.perf_counter()
        content = bytes(self._results.read_mapped(copy=False)[:size])
        self._results.unmap()
        return Reply(content, recorded - submitted, done - recorded)

    def _record(self, calls: Sequence[Call]) -> Any:
        """wgpu's own wrappers would take longer than all the rest. `finish` reports any error."""
        encoder = self._device.create_command_encoder()
        work = encoder.begin_compute_pass()
        work.set_bind_group(0, self._batch_group)
        lib, handle, null, last = native.lib, work._internal, native.ffi.NULL, None
        for number, x, y, z in calls:
            pipeline, group, _ = self._objects[number]
            if pipeline is not last:
                lib.wgpuComputePassEncoderSetPipeline(handle, last := pipeline)
            lib.wgpuComputePassEncoderSetBindGroup(handle, 1, group, 0, null)
            lib.wgpuComputePassEncoderDispatchWorkgroups(handle, x, y, z)
        work.end()
        return encoder.finish()

    def _copies(self, reads: Sequence[Range]) -> Any:
        encoder, at = self._device.create_command_encoder(), 0
        for number, offset, size in reads:
            encoder.copy_buffer_to_buffer(self._objects[number], offset, self._results, at, size)
            at += size
        if not reads:
            encoder.clear_buffer(self._results, 0, 4)
        return encoder.finish()

    def _compile(self, source: str, layout: Any) -> tuple[Any, Any]:
        """By default wgpu adds a counter to each loop, which keeps drivers from unrolling it."""
        code = native.new_struct_p("WGPUShaderSourceWGSL *", code=native.to_c_string_view(source))
        code.chain.sType = native.lib.WGPUSType_ShaderSourceWGSL
        descriptor = native.new_struct_p(
            "WGPUShaderModuleDescriptor *",
            nextInChain=native.ffi.cast("WGPUChainedStruct *", code),
            label=native.to_c_string_view(""),
        )
        handle = native.libf.wgpuDeviceCreateShaderModuleTrusted(
            self._device._internal, descriptor, native.lib.WGPUShaderRuntimeChecks_BoundsChecks
        )
        layouts = [self._batch_layout, layout]
        return self._device.create_compute_pipeline(
            layout=self._device.create_pipeline_layout(bind_group_layouts=layouts),
            compute={"module": native.GPUShaderModule("", handle, self._device)},
        ), layout

    def _layout(self, kinds: Sequence[str]) -> Any:
        entries = [
            {"binding": at, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
            for at, kind in enumerate(kinds)
        ]
        return self._device.create_bind_group_layout(entries=entries)

    def _group(self, layout: Any, buffers: Sequence[Any]) -> Any:
        entries = [{"binding": at, "resource": {"buffer": x}} for at, x in enumerate(buffers)]
        return self._device.create_bind_group(layout=layout, entries=entries)

    def _resize_batch(self, size: int) -> None:
        self._batch = self._device.create_buffer(size=size, usage=_STORAGE)
        self._batch_group = self._group(self._batch_layout, [self._batch])
        self._recorded.clear()

    def _resize_results(self, size: int) -> None:
        usage = _USAGE.MAP_READ | _USAGE.COPY_DST
        self._results = self._device.create_buffer(size=size, usage=usage)

    def _flush(self) -> None:
        self._device.queue.submit([])
        self._device._poll_wait()
        self._unsubmitted = 0


def _kind(adapter: Any) -> str:
    return _KINDS.get(adapter.info["adapter_type"], "other")


def _is_out_of_memory(error: Exception) -> bool:
    """wgpu reports a buffer that does not fit as invalid."""
    return isinstance(error, wgpu.GPUOutOfMemoryError | MemoryError) or "enough memory" in str(
        error
    )


def main() -> None:
    # It ends when its parent does, which may first want to finish its requests.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    link = socket.socket(fileno=sys.stdin.fileno()).makefile("rwb")
    driver = Driver(int(sys.argv[1]) or None)
    while True:
        method, arguments = pickle.load(link)
        try:
            result = getattr(driver, method)(*arguments)
        except Exception as error:
            if "device is lost" in str(error):
                sys.exit(" ".join(str(error).split()))
            result = MemoryError() if _is_out_of_memory(error) else RuntimeError(str(error))
        pickle.dump(result, link)
        link.flush()


if __name__ == "__main__":
    main()
