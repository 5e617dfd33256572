"""What the host plugin's `triton_kernel_call` calls, on one of XLA's threads."""

import ctypes
import itertools

from torch_xla_triton.host import interpreter
from torch_xla_triton.kernel.compiled import GRID, PART, Binary
from torch_xla_triton.kernel.signature import Leaf

_binaries: dict[str, Binary] = {}


def load(binary: Binary) -> None:
    interpreter.check_interpretable(binary.kernel.compiled)
    _binaries[binary.digest] = binary


def run(
    digest: str,
    grid: tuple[int, int, int],
    parameters: list[bytes],
    buffers: list[tuple[int, int, bool]],
) -> None:
    binary = _binaries.get(digest)
    if binary is None:
        raise LookupError(
            "it is not loaded: a graph runs only in a process that has traced its launches"
        )
    if list(map(len, parameters)) != binary.kernel.parameter_sizes(binary.indirect):
        raise ValueError("its custom call does not match its parameters")

    # The last parameters point at the offsets of the pointers that move.
    offsets = {
        binary.kernel.memory[index]: ctypes.c_int64.from_address(_integer(parameters.pop())).value
        for index in reversed(binary.kernel.moving(binary.indirect))
    }
    remaining = iter(parameters)
    values = [
        _decode(
            leaf,
            list(itertools.islice(remaining, len(leaf.sizes))),
            leaf.path in binary.indirect,
            offsets.get(leaf, 0),
        )
        for leaf in binary.kernel.leaves
    ]
    if GRID in binary.indirect:
        own = tuple((ctypes.c_int64 * 3).from_address(_integer(parameters[-1])))
        if any(size > launched for size, launched in zip(own, grid, strict=True)):
            raise ValueError(f"its grid {own} is larger than the {grid} that it was launched with")
        grid = own[0], own[1], own[2]
    part = None
    if PART in binary.indirect:
        words = (ctypes.c_int64 * 6).from_address(_integer(parameters[-1]))
        part = [range(first, first + size) for first, size in zip(words[:3], grid, strict=True)]
        grid = words[3], words[4], words[5]
    regions = [interpreter.Region(*buffer) for buffer in buffers]
    interpreter.interpret(binary.kernel.compiled, grid, values, regions, part)


def _integer(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)


def _decode(
    leaf: Leaf, parameters: list[bytes], is_indirect: bool, offset: int
) -> int | bytes | interpreter.Descriptor:
    first = parameters[0]
    if leaf.is_descriptor:
        numbers = tuple(map(_integer, parameters[-2 * leaf.rank :]))
        padding = first[8:16] if leaf.tma else parameters[1 + 2 * leaf.rank]
        return interpreter.Descriptor(
            _integer(first[:8]), numbers[: leaf.rank], numbers[leaf.rank :], any(padding)
        )
    if leaf.is_memory:
        return _integer(first) + offset
    return ctypes.string_at(_integer(first), leaf.sizes[0]) if is_indirect else first
