"""Sends each of Triton's three ways to launch a kernel to `Launcher.launch`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton
from triton.compiler import CompiledKernel

from torch_xla_triton.kernel import jit
from torch_xla_triton.launch import driver, hooks, shortcut
from torch_xla_triton.launch.torch_func import TransformingLauncher
from torch_xla_triton.patching import Function, patch

launcher = TransformingLauncher()
_our_run: Function | None = None


@patch(triton.JITFunction, "run")
def jit_run(run: Function) -> Function:
    """Triton's launch would read addresses that XLA tensors do not have."""
    global _our_run

    @functools.wraps(run)
    def wrapper(self: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if not warmup and hooks.are_set() and driver.is_ours(args, kwargs):
            return hooks.launch(launcher.launch, self, grid, args, kwargs)
        if not warmup:
            return shortcut.repeat(launcher.launch, self, grid, *args, **kwargs)
        if driver.is_ours(args, kwargs):
            return launcher.compile(self, grid, args, kwargs, load=False)[0]
        return run(self, *args, grid=grid, warmup=True, **kwargs)

    launcher.tritons_run, _our_run = run, wrapper
    return wrapper


@patch(triton.JITFunction, "__getitem__")
def jit_getitem(getitem: Function) -> Function:
    """The Python frames between `kernel[grid]` and `run` slow a repeated launch."""
    launch = launcher.launch

    @functools.wraps(getitem)
    def wrapper(self: Any, grid: Any) -> Any:
        # Whoever has replaced `run` since then must see every launch.
        is_plain = getattr(self.run, "__func__", None) is _our_run and not hooks.are_set()
        if is_plain and shortcut.TABLE in self.__dict__:
            return functools.partial(shortcut.repeat, launch, self, grid)
        return getitem(self, grid)

    return wrapper


@patch(CompiledKernel, "run")
def compiled_run(run: property) -> property:
    """`compiled[grid](...)` and libraries that cache kernels launch without `JITFunction.run`."""

    @torch.compiler.disable
    def launch(
        compiled: Any, x: int, y: int, z: int, stream: int, function: int, *rest: Any
    ) -> None:
        _, metadata, enter_hook, exit_hook, *values = rest
        if driver.is_ours(values, {}):
            launcher.launch(compiled, (x, y, z), None, *values)
            if hooks.is_listening(enter_hook, exit_hook):
                hooks.announce(values, metadata, enter_hook, exit_hook)
            return
        if compiled.module is driver.NOT_LOADED:
            jit.reload(compiled)
        run.__get__(compiled)(x, y, z, stream, function or compiled.function, *rest)

    def getter(compiled: Any) -> Callable[..., None]:
        run.__get__(compiled)  # Loads it, which callers rely on.
        return functools.partial(launch, compiled)

    return property(getter)
