"""A Triton launch in a padded graph. See Note [Sized launches].

Nothing is known of what a kernel does with its memory, so it is given just what it would get with
no padding: each buffer with no gaps, and its true grid and scalars.
"""

import ctypes
from typing import Any

import torch

from torch_xla_triton.compile.buckets import true_memory
from torch_xla_triton.compile.buckets.padded import Padded
from torch_xla_triton.compile.buckets.sizes import NoRule, Size, capacity, computed, number
from torch_xla_triton.compile.buckets.steps import result_shape, rule
from torch_xla_triton.compile.kernels import sized
from torch_xla_triton.kernel import parameters
from torch_xla_triton.launch import device
from torch_xla_triton.launch.buffers import Role
from torch_xla_triton.xla.arrays import Array


def _half(value: Any, type: str, shift: int) -> int:
    """32 of a scalar's bits."""
    return ctypes.c_int32(parameters.scalar_bits(type, value) >> shift).value


def _word(value: Any, type: str) -> list[torch.Tensor]:
    high = computed(_half, value, type, 32) if type.endswith("64") else number(0)
    return [computed(_half, value, type, 0), high]


def _is_multiple_of_16(value: Any) -> bool:
    return bool((value.expr / 16).is_integer) if isinstance(value, Size) else value % 16 == 0


@rule("torch_xla_triton::launch")
def _launch(
    op: Any,
    inputs: list[Padded],
    packed: Padded | None,
    grid: list[Any],
    shapes: list[Any],
    offsets: list[Any],
    scalars: list[Any],
    text: str,
) -> list[Padded]:
    form = sized.Form.from_json(text)
    leaves = form.kernel.scalars
    if any(isinstance(offset, Size) for offset in offsets):
        raise NoRule("a kernel's argument that starts at a changing offset")
    largest_grid: Any = tuple(map(capacity, grid))
    device.check_grid(form.kernel, largest_grid)
    loads_grid = any(isinstance(size, Size) for size in grid)

    values = dict(zip(form.sized, scalars, strict=True))
    bits, words = list(form.bits), {}
    for position, value in values.items():
        if isinstance(value, Size):
            words[position] = _word(value, leaves[position].type)
        else:
            bits[position] = parameters.scalar_bits(leaves[position].type, value)
    if packed is not None:
        pairs = zip(form.packed, packed.tensor.view(-1, 2), strict=True)
        words |= {position: list(pair) for position, pair in pairs}
    halves = [half for position in sorted(words) for half in words[position]]
    halves += [half for size in grid for half in _word(size, "i32")] if loads_grid else []

    memories = list(map(true_memory.compact, inputs))
    existing = iter(memories)
    arrays = tuple(
        Array(
            true_memory.compact_shape(shape) if role is Role.NEW else tuple(next(existing).shape),
            dtype,
        )
        for (shape, dtype, _), (role, *_) in zip(
            form.arrays(inputs, shapes), form.buffers, strict=True
        )
    )
    built = sized.build(
        *(form, arrays, largest_grid, tuple(offsets), tuple(bits)),
        uneven=frozenset(i for i, value in values.items() if not _is_multiple_of_16(value)),
        in_memory=frozenset(words),
        loads_grid=loads_grid,
    )
    results = sized.call(built, memories, torch.stack(halves) if halves else None)
    return [true_memory.spread(result, result_shape(i)) for i, result in enumerate(results)]
