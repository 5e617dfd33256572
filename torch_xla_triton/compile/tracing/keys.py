"""All that the trace of one of Dynamo's graphs depends on. See Note [Tracing]."""

import functools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch_xla
from torch import fx
from torch._functorch import config
from torch.fx.experimental import _config as shapes_config
from torch.utils import _device
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from torch_xla_triton import patching
from torch_xla_triton.compile.tracing import steps
from torch_xla_triton.launch import symbolic
from torch_xla_triton.runtime import backend, cache
from torch_xla_triton.xla import modes, sharding


def entry_for(
    module: fx.GraphModule, inputs: Sequence[Any], weights: Sequence[int], shapes: Any
) -> Path | None:
    """None if the cache is off, or cannot hold this trace. `shapes` is the ShapeEnv."""
    if cache.folder() is None or torch.compiler.config.force_disable_caches:
        return None
    try:
        key = [*_settings(), *_symbols(shapes), *_inputs(inputs), weights, *steps.of_module(module)]
    except steps.Opaque:
        return None
    return cache.entry_for("trace", _software(), repr(key).encode())


@functools.cache
def _software() -> bytes:
    package = Path(patching.__file__).parent
    files = sorted(file for end in ("py", "so") for file in package.rglob(f"*.{end}"))
    versions = sys.version, torch.__version__, torch.version.git_version, torch_xla.__version__
    return cache.digest(repr(versions).encode(), *(file.read_bytes() for file in files))


def _settings() -> Iterator[Any]:
    functions = torch.overrides._get_current_function_mode_stack()
    if _get_current_dispatch_mode_stack() or any(
        type(mode) is not _device.DeviceContext for mode in functions
    ):
        raise steps.Opaque("a mode")
    if torch._C._autograd._top_saved_tensors_default_hooks(True) is not None:
        raise steps.Opaque("hooks for saved tensors")
    if torch._C._are_functorch_transforms_active() or config._sync_decision_cross_ranks:
        raise steps.Opaque("a transform, or other ranks")
    gpus = [(gpu.capability, gpu.multiprocessors) for gpu in backend.current().gpus[:1]]
    yield backend.current().name, gpus, torch_xla.runtime.is_spmd(), torch_xla.device()
    yield modes.of_python(), symbolic.allowed.get(), sharding.are_shards()
    configs: Any = config, shapes_config
    yield [each.save_config_portable() for each in configs]


def _symbols(shapes: Any) -> Iterator[Any]:
    """What is known of the sizes, but not their values, so that other lengths find the entry."""
    if not all(symbol.is_integer and symbol in shapes.var_to_val for symbol in shapes.var_to_range):
        raise steps.Opaque("a float that changes, or a size that depends on values")
    yield shapes.settings, shapes.var_to_range, shapes.replacements
    yield [guard.expr for guard in shapes.guards]
    yield [each.expr for asserts in shapes.deferred_runtime_asserts.values() for each in asserts]


def _inputs(inputs: Sequence[Any]) -> Iterator[Any]:
    storages = []
    for value in inputs:
        if type(value) is torch._subclasses.FakeTensor and value.constant is None:
            yield steps.metadata(value), value.requires_grad, value.is_leaf, value.is_inference()
            storages.append(value.untyped_storage())
        elif type(value) in (torch.SymInt, int):
            yield steps.expression(value)
        else:
            raise steps.Opaque(f"an input of {type(value)}")
    if len(set(storages)) < len(storages):
        raise steps.Opaque("inputs that share memory")  # AOTAutograd may add guards of its own.
