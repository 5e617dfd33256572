"""What a launch asks for, checked so that bad input raises here and not when the graph runs."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch_xla
from torch_xla.distributed.spmd import XLAShardedTensor

from torch_xla_triton.kernel import arguments, parameters
from torch_xla_triton.kernel.compiled import Kernel
from torch_xla_triton.kernel.signature import Leaf
from torch_xla_triton.launch import device, symbolic
from torch_xla_triton.tensors import addresses, storage
from torch_xla_triton.xla.arrays import dtype_problem


class Launch(NamedTuple):
    kernel: Kernel
    grid: device.Grid
    # Every argument of the kernel, in order. The fields below are picked from them.
    values: Sequence[Any]
    # One for each of `kernel.memory`. None is a null pointer.
    tensors: list[torch.Tensor | None]
    # The bits of each of `kernel.scalars`.
    scalars: tuple[int, ...]
    place: torch.device

    @staticmethod
    def of(kernel: Kernel, grid: Any, values: Sequence[Any], keeps_sizes: bool = False) -> "Launch":
        """With `keeps_sizes`, the grid may be symbolic. See Note [Sized launches]."""
        if len(values) != kernel.argument_count:
            raise TypeError(
                kernel.describe(
                    f"takes {kernel.argument_count} arguments with its constexprs,"
                    f" not {len(values)}."
                )
            )
        device.check_resources(kernel)
        sizes = _three_sizes(kernel, grid, keeps_sizes)
        tensors = [_tensor(kernel, leaf, leaf.pick(values)) for leaf in kernel.memory]
        place = _common_device(kernel, tensors)
        scalars = tuple(_scalar(kernel, leaf, leaf.pick(values)) for leaf in kernel.scalars)
        return Launch(kernel, sizes, values, tensors, scalars, place)

    @property
    def is_traced(self) -> bool:
        return any(tensor is not None and storage.is_traced(tensor) for tensor in self.tensors)

    @property
    def descriptors(self) -> tuple[parameters.DescriptorFields, ...]:
        leaves = (leaf for leaf in self.kernel.memory if leaf.is_descriptor)
        return tuple(parameters.DescriptorFields.of(leaf.pick(self.values)) for leaf in leaves)


def plain_values(kernel_name: str, names: Sequence[str], values: Sequence[Any]) -> tuple[Any, ...]:
    """`values` as plain tensors and numbers, once it is safe to show them to Triton."""

    def check(name: str, tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, XLAShardedTensor):
            tensor = tensor.global_tensor
        if problem := _tensor_problem(tensor):
            raise TypeError(f"Triton kernel '{kernel_name}': argument '{name}' {problem}.")
        return tensor

    def check_argument(name: str, value: Any) -> Any:
        if type(value) in arguments.PLAIN_TYPES:
            return value
        if isinstance(value, torch.Tensor):
            return check(name, value)
        return arguments.map_tensors(
            functools.partial(check, name), arguments.map_leaves(symbolic.fixed, value)
        )

    return tuple(map(check_argument, itertools.chain(names, itertools.repeat("extra")), values))


def _tensor_problem(tensor: torch.Tensor) -> str | None:
    if tensor.is_complex():
        return f"is {tensor.dtype}, which Triton has no type for: pass torch.view_as_real of it"
    if not storage.is_on_xla(tensor):
        return None
    if not (storage.is_wrapper(tensor) or storage.is_traced(tensor)):
        return "is a tensor subclass, or is inside a kernel that runs without functionalization"
    return dtype_problem(tensor.dtype)


def _three_sizes(kernel: Kernel, grid: Any, keeps_sizes: bool) -> device.Grid:
    def checked(size: Any) -> Any:
        is_kept = keeps_sizes and isinstance(size, torch.SymInt) and symbolic.is_symbolic(size)
        return size if is_kept else operator.index(size)

    try:
        x, y, z = [*map(checked, grid)] + [1] * (3 - len(grid))
    except (TypeError, ValueError):
        raise TypeError(
            kernel.describe(f"needs a grid of one to three integers, not {grid!r}.")
        ) from None
    device.check_grid(kernel, (x, y, z))
    return x, y, z


def _tensor(kernel: Kernel, leaf: Leaf, value: Any) -> torch.Tensor | None:
    tensor = arguments.tensor_in(value)
    if type(value) is int:  # A compiled kernel takes a bare `data_ptr()`.
        tensor = addresses.tensor_at(value, torch.uint8)
    if tensor is None and not (value is None or (type(value) is int and value == 0)):
        raise TypeError(
            kernel.describe(
                f"must be an XLA tensor or point into one, unlike this {type(value).__name__}.",
                leaf,
            )
        )
    return tensor


def _common_device(kernel: Kernel, tensors: Sequence[torch.Tensor | None]) -> torch.device:
    place, owner = None, ""
    for leaf, tensor in zip(kernel.memory, tensors, strict=True):
        if tensor is None:
            continue
        if not storage.is_on_xla(tensor):
            raise ValueError(kernel.describe(f"is on {tensor.device}, not on an XLA device.", leaf))
        if place is None:
            place, owner = tensor.device, leaf.name
        elif tensor.device != place:
            raise ValueError(
                kernel.describe(f"is on {tensor.device}, but '{owner}' is on {place}.", leaf)
            )
    return place or torch_xla.device()


def _scalar(kernel: Kernel, leaf: Leaf, value: Any) -> int:
    try:
        return parameters.scalar_bits(leaf.type, value)
    except (TypeError, OverflowError) as error:
        raise type(error)(kernel.describe(f"is no {leaf.type}: {error}.", leaf)) from None
