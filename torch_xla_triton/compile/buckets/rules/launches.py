"""A Triton launch in a padded graph. See Note [Sized launches].

Nothing is known of what a kernel does with its memory, so it is given just what it would get with
no padding: each buffer with no gaps, and its true grid, scalars and offsets.
"""

import ctypes
from typing import Any

import torch

from torch_xla_triton.compile.buckets import true_memory
from torch_xla_triton.compile.buckets.padded import Padded
from torch_xla_triton.compile.buckets.sizes import NoRule, Size, capacity, computed, number
from torch_xla_triton.compile.buckets.steps import result_shape, rule, varies
from torch_xla_triton.compile.kernels import sized
from torch_xla_triton.kernel import parameters
from torch_xla_triton.kernel.compiled import GRID
from torch_xla_triton.launch import device
from torch_xla_triton.launch.symbolic import Path
from torch_xla_triton.xla.arrays import Array


def _half(value: Any, type: str, shift: int) -> int:
    """32 of a scalar's bits."""
    return ctypes.c_int32(parameters.scalar_bits(type, value) >> shift).value


def _word(value: Any, type: str) -> list[torch.Tensor]:
    high = computed(_half, value, type, 32) if type.endswith("64") else number(0)
    return [computed(_half, value, type, 0), high]


def _is_multiple_of_16(value: Any) -> bool:
    return bool((value.expr / 16).is_integer) if isinstance(value, Size) else value % 16 == 0


def _arrays(form: sized.Form, memories: list[torch.Tensor], shapes: list[Any]) -> tuple[Array, ...]:
    arrays = form.arrays(memories, shapes)
    return tuple(array._replace(shape=true_memory.compact_shape(array.shape)) for array in arrays)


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
    kernel = form.kernel
    largest_grid: Any = tuple(map(capacity, grid))
    device.check_grid(kernel, largest_grid)

    # What the kernel loads, in the order of `plan.build`: scalars, the grid, and offsets.
    words: dict[Path, list[torch.Tensor]] = {}
    values, bits = dict(zip(form.sized, scalars, strict=True)), list(form.bits)
    for position, leaf in enumerate(kernel.scalars):
        if packed is not None and position in form.packed:
            words[leaf.path] = list(packed.tensor.view(-1, 2)[form.packed.index(position)])
        elif isinstance(values.get(position), Size):
            words[leaf.path] = _word(values[position], leaf.type)
        elif position in values:
            bits[position] = parameters.scalar_bits(leaf.type, values[position])
    if varies(grid):
        words[GRID] = [half for size in grid for half in _word(size, "i32")]
    numbers = {kernel.scalars[position]: value for position, value in values.items()}
    for leaf, offset in zip(kernel.memory, offsets, strict=True):
        if isinstance(offset, Size):
            if leaf.is_descriptor:
                raise NoRule("a descriptor, whose address is encoded on the host")
            words[leaf.path], numbers[leaf] = _word(offset, "i64"), offset

    memories = list(map(true_memory.compact, inputs))
    built = sized.build(
        form,
        _arrays(form, memories, shapes),
        largest_grid,
        tuple(0 if isinstance(offset, Size) else offset for offset in offsets),
        tuple(bits),
        uneven=frozenset(leaf for leaf, value in numbers.items() if not _is_multiple_of_16(value)),
        indirect=frozenset(words),
    )
    halves = [half for word in words.values() for half in word]
    results = sized.call(built, memories, torch.stack(halves) if halves else None)
    return [true_memory.spread(result, result_shape(i)) for i, result in enumerate(results)]
