"""The back end of this process: its plugin, loaded and adapted, and its GPUs."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from torch_xla_triton import _C
from torch_xla_triton.kernel.compiled import Binary
from torch_xla_triton.passes import convolution_graphs, early_results, pipeline, reports, spoiling
from torch_xla_triton.runtime import cache, discovery, libraries, options
from torch_xla_triton.xla import memory_needs, proto, xlac


class Interpreter(Protocol):
    """What runs kernels on the host back end: host/handler.py."""

    def load(self, binary: Binary) -> None: ...

    def run(
        self,
        digest: str,
        grid: tuple[int, int, int],
        parameters: list[bytes],
        buffers: list[tuple[int, int, bool]],
    ) -> None: ...


@dataclass(frozen=True)
class Backend:
    name: str
    file: discovery.PluginFile
    plugin: _C.Plugin
    interpreter: Interpreter | None = None

    @property
    def on_gpu(self) -> bool:
        return self.name == "gpu"

    @property
    def gpus(self) -> list[_C.DeviceInfo]:
        if not self.on_gpu:
            return []
        # `torch_xla.launch` gives a process its rank after its imports, which may ask this too.
        return _settled_gpus() if xlac.runtime_is_initialized() else options.local_gpus()


_current: Backend | None = None
# What edits a program for several devices, after the passes. launch/sharded/rewriting.py adds one.
spmd_rewrites: list[Callable[[Any, _C.Rehearsal], None]] = []
_settled_gpus = functools.cache(options.local_gpus)


def is_started() -> bool:
    return _current is not None


def current() -> Backend:
    assert _current is not None, "init() comes first"
    return _current


def start_gpu() -> None:
    discovery.check_gpus()
    file = discovery.cuda_plugin()
    discovery.load_nvrtc(file)
    gpus, versions = _C.list_devices(), libraries.versions(file)
    capabilities = sorted({gpu.capability for gpu in gpus})
    libraries.check(versions, capabilities)
    libraries.choose_assembler(capabilities[-1])
    plugin = _open(file)
    _C.supply_all_to_all(str(file.path))
    plugin.register_gpu_kernels(
        record=file.version == discovery.TESTED_CUDA_PLUGIN, blocking=_is_blocking()
    )
    hardware = [(gpu.name, gpu.capability, gpu.multiprocessors) for gpu in gpus]
    machine = f"{hardware} {_C.driver_version()} {libraries.describe(file)}"
    one_at_a_time = libraries.cublas_must_run_alone(versions, capabilities)
    _adopt(Backend("gpu", file, plugin), machine, one_at_a_time)


def start_host(interpreter: Interpreter) -> None:
    file = discovery.host_plugin()
    plugin = _open(file)
    plugin.register_host_kernels(interpreter.run)
    _adopt(Backend("host", file, plugin, interpreter), cache.processor_features())


def _is_blocking() -> bool:
    """Whether every launch runs and is waited for on its own, so that a fault names its kernel."""
    return options.flag("CUDA_LAUNCH_BLOCKING")


def _open(file: discovery.PluginFile) -> _C.Plugin:
    try:
        return _C.Plugin(str(file.path))
    except RuntimeError as error:
        raise RuntimeError(
            f"{file.package} {file.version} does not load: {error}. Reinstall it."
        ) from error


def _adopt(backend: Backend, machine: str, one_at_a_time: bool = False) -> None:
    global _current
    environment = f"{backend.file.package} {backend.file.version} {machine}"
    skipped = ["batching", "early-results"] if _is_blocking() else []
    may_capture = backend.on_gpu and not _is_blocking()

    def changes(program: bytes, room: int, rehearsal: _C.Rehearsal) -> "_C.Changes":
        module = pipeline.rewrite(program, skipped)
        is_sharded = proto.CompileOptions.FromString(rehearsal.options).build.partitions > 1
        if is_sharded:
            for rewrite in spmd_rewrites:
                rewrite(module, rehearsal)
        flags = options.for_program(backend.name, program)
        if backend.on_gpu and memory_needs.for_tuning(module) > room:
            flags += options.without_tuning()
        elif may_capture and not is_sharded and convolution_graphs.can_capture(program, module):
            flags += options.with_captured_convolutions(program)
        results, early = memory_needs.results(module), early_results.positions(module)
        return module.SerializeToString(), flags, results, reports.length_of(module), early

    _C.explain_failures_with(spoiling.spoiled_results)

    backend.plugin.adapt(
        backend.name,
        options.compile_options(backend.name, one_at_a_time),
        cache.ExecutableStore(environment),
        changes,
    )
    _current = backend
