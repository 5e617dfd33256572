"""Sends launches on XLA tensors to our launcher, and all others where they went before."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import triton
from torch_xla.distributed.spmd import XLAShardedTensor

from torch_xla_triton.hlo.arrays import dtype_problem
from torch_xla_triton.kernel import arguments, jit
from torch_xla_triton.kernel.compiled import Kernel
from torch_xla_triton.launch import driver, dynamo, launcher, shortcut
from torch_xla_triton.tensors import storage

_SYMBOLIC = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


def is_ours(args: Iterable[Any], kwargs: dict[str, Any]) -> bool:
    values = itertools.chain(args, kwargs.values())
    return any(map(storage.is_on_xla, arguments.tensors_in(values))) or not driver.cuda_in_use()


def route_jit_launches(run: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `JITFunction.run`, which would read addresses that XLA tensors do not have."""

    def route(function: Any, grid: Any, /, *args: Any, warmup: bool = False, **kwargs: Any) -> Any:
        if not is_ours(args, kwargs):
            return run(function, *args, grid=grid, warmup=warmup, **kwargs)
        return _compile_and_launch(run, function, grid, warmup, args, kwargs)

    @functools.wraps(run)
    def wrapper(self: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if warmup:
            return route(self, grid, *args, warmup=True, **kwargs)
        return shortcut.repeat(route, self, grid, *args, **kwargs)

    return wrapper


def go_straight_to_shortcut(getitem: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `kernel[grid]`, whose Python frames on the way to `run` slow a repeated launch."""
    routed_run = triton.JITFunction.run

    @functools.wraps(getitem)
    def wrapper(self: Any, grid: Any) -> Any:
        if shortcut.TABLE in self.__dict__ and getattr(self.run, "__func__", None) is routed_run:
            return functools.partial(shortcut.repeat, _run, self, grid)
        return getitem(self, grid)

    return wrapper


@dynamo.leave_uncompiled
def _run(function: Any, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function.run(*args, grid=grid, warmup=False, **kwargs)


def _compile_and_launch(
    run: Callable[..., Any],
    function: Any,
    grid: Any,
    warmup: bool,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    name = function.__name__
    args = _checked(name, function.arg_names, args)
    kwargs = dict(zip(kwargs, _checked(name, list(kwargs), list(kwargs.values())), strict=True))
    binder_args, binder_kwargs = args, kwargs
    if any(map(storage.is_traced, arguments.tensors_in((*args, *kwargs.values())))):
        binder_args = arguments.without_address(args)
        binder_kwargs = {key: arguments.without_address(value) for key, value in kwargs.items()}
    with jit.naming_errors(function, binder_args, binder_kwargs):
        compiled = run(function, *binder_args, grid=grid, warmup=True, **binder_kwargs)
        if warmup or compiled is None:
            return compiled
        compiled = jit.finish_loading(compiled)

    kernel = Kernel.of(compiled)
    bound = arguments.bind(function, args, kwargs)
    fingerprint = shortcut.fingerprint(function, *args, **kwargs)
    launched = launcher.launch(
        kernel, grid(bound) if callable(grid) else grid, list(bound.values())
    )
    if fingerprint and launched:
        shortcut.remember(function, *fingerprint, launched)
    return compiled


def route_compiled_launches(run: property) -> property:
    """Wraps `CompiledKernel.run`, which `compiled[grid](...)` and caching wrappers call."""

    @torch.compiler.disable
    def launch(
        compiled: Any, x: int, y: int, z: int, stream: int, function: int, *rest: Any
    ) -> None:
        values = rest[4:]  # After Triton's metadata and hooks.
        if is_ours(values, {}):
            kernel = Kernel.of(compiled)
            names = list(map(str, compiled.src.signature))
            launcher.launch(kernel, (x, y, z), _checked(kernel.name, names, values))
            return
        if compiled.module is driver.NOT_LOADED:
            jit.reload(compiled)
        run.__get__(compiled)(x, y, z, stream, function or compiled.function, *rest)

    def getter(compiled: Any) -> Callable[..., None]:
        run.__get__(compiled)  # Loads it, which callers rely on.
        return functools.partial(launch, compiled)

    return property(getter)


def _checked(kernel_name: str, names: Sequence[str], values: Sequence[Any]) -> tuple[Any, ...]:
    """`values` as plain tensors and numbers, once it is safe to show them to Triton."""

    def check(name: str, tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, XLAShardedTensor):
            tensor = tensor.global_tensor
        problem = None
        if tensor.is_complex():
            problem = (
                f"is {tensor.dtype}, which Triton has no type for: pass torch.view_as_real of it"
            )
        elif storage.is_on_xla(tensor) and not (
            storage.is_wrapper(tensor) or storage.is_traced(tensor)
        ):
            problem = (
                "is a tensor subclass, or is inside an operator that PyTorch calls without"
                " functionalization: define the operator with torch.library.custom_op or triton_op"
            )
        elif storage.is_on_xla(tensor):
            problem = dtype_problem(tensor.dtype)
        if problem:
            raise TypeError(f"Triton kernel '{kernel_name}': argument '{name}' {problem}.")
        return tensor

    def concrete(value: Any) -> Any:
        return _SYMBOLIC[type(value)](value) if type(value) in _SYMBOLIC else value

    def check_argument(name: str, value: Any) -> Any:
        if type(value) in arguments.PLAIN_TYPES:
            return value
        if isinstance(value, torch.Tensor):
            return check(name, value)
        return arguments.map_tensors(
            functools.partial(check, name), arguments.map_leaves(concrete, value)
        )

    return tuple(map(check_argument, itertools.chain(names, itertools.repeat("extra")), values))
