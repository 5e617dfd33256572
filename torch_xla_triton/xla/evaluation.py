"""Computes an HLO module with NumPy, if the results are sure to be the device's, bit for bit.

That holds for moving data, and for arithmetic on integers. Floats are held as their bits.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from torch_xla_triton.xla import checks
from torch_xla_triton.xla.arrays import Array

_INTEGERS = {
    getattr(torch, name): np.dtype(name)
    for name in ["bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32"]
}
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_HELD_AS = _INTEGERS | {dtype: np.dtype(f"int{8 * dtype.itemsize}") for dtype in _FLOATS}
# The field of a literal that holds each type.
_LITERALS = {
    torch.bool: "flags",
    torch.int32: "s32s",
    torch.int64: "numbers",
    torch.uint8: "u8s",
    torch.float16: "f16s",
    torch.bfloat16: "bf16s",
    torch.float32: "f32s",
    torch.float64: "f64s",
}
_BITWISE: dict[str, Any] = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "maximum": np.maximum,
    "minimum": np.minimum,
}
# NumPy would treat booleans differently from XLA in these.
_ARITHMETIC: dict[str, Any] = {"add": np.add, "subtract": np.subtract, "multiply": np.multiply}
_REDUCERS: dict[str, Any] = {"add": np.add, "maximum": np.maximum, "minimum": np.minimum}
_CHOOSING = {"parameter", "compare", "select", "and", "or", "minimum", "maximum", "tuple"}
_BOTH = (False, True)
_BY_TRUTH_TABLE: dict[tuple[bool, ...], Any] = {
    (False, True, True, True): np.logical_or,
    (False, False, False, True): np.logical_and,
}
_COMPARISONS = {
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
}

Step = Callable[..., Any]


class Inexact(Exception):
    """The module has an instruction that is not computed here."""


class Program:
    """Mostly raises `Inexact` at once, so that no input is read in vain."""

    def __init__(self, module: Any) -> None:
        self._computations = {each.id: each for each in module.computations}
        # Of its largest array.
        self.byte_count = 0
        self._run = self._translate(module.entry_computation_id)
        signature = module.host_program_shape
        self.inputs = [self._array(shape) for shape in signature.parameters]
        self.results = [self._array(shape) for shape in signature.result.tuple_shapes]

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Takes and gives CPU tensors."""
        return [
            torch.from_numpy(np.array(value, order="C")).view(array.dtype)
            for value, array in zip(self._run(*map(_held, inputs)), self.results, strict=True)
        ]

    def _array(self, shape: Any) -> Array:
        try:
            array = Array.from_proto(shape)
        except KeyError:
            raise Inexact from None
        if array.dtype not in _HELD_AS or 0 in array.shape or any(shape.is_dynamic_dimension):
            raise Inexact
        self.byte_count = max(self.byte_count, array.byte_count)
        return array

    def _translate(self, computation_id: int) -> Step:
        computation = self._computations[computation_id]
        shapes = {each.id: each.shape for each in computation.instructions}
        steps = [
            (each, self._step(each, [shapes[operand] for operand in each.operand_ids]))
            for each in computation.instructions
            if each.opcode != "parameter"
        ]
        parameters = [each for each in computation.instructions if each.opcode == "parameter"]

        def run(*arguments: Any) -> Any:
            values = {each.id: arguments[each.parameter_number] for each in parameters}
            for each, step in steps:
                values[each.id] = step(*(values[operand] for operand in each.operand_ids))
            return values[computation.root_id]

        return run

    def _step(self, instruction: Any, operands: list[Any]) -> Step:
        if instruction.opcode == "tuple":
            return _if_passed if checks.is_mark(instruction) else lambda *values: values
        if instruction.opcode == "get-tuple-element":
            return lambda values: values[instruction.tuple_index]
        if instruction.opcode == "call":
            return self._translate(instruction.called_computation_ids[0])
        if instruction.opcode == "reduce" and instruction.shape.tuple_shapes:
            return self._reduction_of_several(instruction, operands)
        result = self._array(instruction.shape)
        dtypes = {result.dtype, *(self._array(operand).dtype for operand in operands)}
        if instruction.opcode == "convert" and len(dtypes) == 1:
            return lambda value: value
        if instruction.opcode == "convert" and not result.shape and result.dtype in _FLOATS:
            return functools.partial(_converted, self._array(operands[0]).dtype, result.dtype)
        step = _movement(instruction, result)
        if instruction.opcode == "scatter" and self._overwrites(instruction):
            step = functools.partial(_scattered, instruction.scatter)
        if step is None and dtypes <= _INTEGERS.keys():
            step = self._arithmetic(instruction, result)
        if step is None:
            raise Inexact(instruction.opcode)
        return lambda *values: np.asarray(step(*values), _HELD_AS[result.dtype])

    def _overwrites(self, scatter: Any) -> bool:
        body = self._computations[scatter.called_computation_ids[0]]
        [root] = (each for each in body.instructions if each.id == body.root_id)
        takes_update = (root.opcode, root.parameter_number) == ("parameter", 1)
        return takes_update and not scatter.scatter.input_batching_dims

    def _reduction_of_several(self, instruction: Any, operands: list[Any]) -> Step:
        """Such as `argmax`. Its function only compares and chooses, so it takes whole arrays."""
        body = self._computations[instruction.called_computation_ids[0]]
        are_integers = all(self._array(each).dtype in _INTEGERS for each in operands)
        if not (are_integers and {each.opcode for each in body.instructions} <= _CHOOSING):
            raise Inexact("reduce")
        return functools.partial(_folded, self._translate(body.id), tuple(instruction.dimensions))

    def _arithmetic(self, instruction: Any, result: Array) -> Step | None:
        held, opcode = _HELD_AS[result.dtype], instruction.opcode
        functions = _BITWISE if result.dtype is torch.bool else _BITWISE | _ARITHMETIC
        if opcode == "compare":
            return _COMPARISONS[instruction.comparison_direction]
        if opcode == "convert":
            return lambda value: value.astype(held)
        if opcode == "clamp":
            return lambda low, value, high: np.minimum(np.maximum(low, value), high)
        if opcode == "iota":
            numbers = np.arange(result.shape[instruction.dimensions[0]]).astype(held)
            return lambda: _broadcast(numbers, instruction.dimensions, result.shape)
        if opcode != "reduce":
            return functions.get(opcode)
        body = self._computations[instruction.called_computation_ids[0]]
        opcodes = [each.opcode for each in body.instructions]
        if result.dtype is torch.bool:
            # torch_xla spells `any` and `all` out at length, so its truth table tells them.
            combine = self._translate(body.id)
            table = [bool(combine(np.array(a), np.array(b))) for a in _BOTH for b in _BOTH]
            function = _BY_TRUTH_TABLE.get(tuple(table))
        else:
            function = _REDUCERS.get(opcodes[2]) if len(opcodes) == 3 else None
        axes = tuple(instruction.dimensions)
        return function and (lambda value, start: function.reduce(value, axes, held, initial=start))


def _if_passed(record: np.ndarray, *values: Any) -> tuple[Any, ...]:
    """Only the device can report a failure. See Note [Checks]."""
    if record[0] != checks.PASSED:
        raise Inexact("a failed check")
    return record, *values


def _movement(instruction: Any, result: Array) -> Step | None:
    dimensions, sizes = tuple(instruction.dimensions), result.shape
    match instruction.opcode:
        case "constant":
            value = constant(instruction.literal, result)
            return lambda: value
        case "reshape":
            return lambda value: value.reshape(sizes)
        case "broadcast":
            return lambda value: _broadcast(value, dimensions, sizes)
        case "transpose":
            return lambda value: value.transpose(dimensions)
        case "reverse":
            return lambda value: np.flip(value, dimensions)
        case "concatenate":
            return lambda *values: np.concatenate(values, dimensions[0])
        case "select":
            return np.where
        case "slice":
            window = tuple(slice(s.start, s.limit, s.stride) for s in instruction.slices)
            return lambda value: value[window]
        case "dynamic-slice":
            return lambda value, *starts: value[_window(value, starts, sizes)]
        case "dynamic-update-slice":
            return _updated
        case "pad":
            return lambda value, fill: _padded(value, fill, instruction.padding.sides, sizes)
        case "gather" if not instruction.gather.operand_batching_dims:
            return lambda value, indices: _gathered(value, indices, instruction)
    return None


def constant(literal: Any, array: Array) -> np.ndarray:
    order = tuple(literal.shape.layout.minor_to_major)[::-1]
    if array.dtype not in _LITERALS or order != tuple(range(len(array.shape))):
        raise Inexact
    data, held = getattr(literal, _LITERALS[array.dtype]), _HELD_AS[array.dtype]
    flat = np.frombuffer(data, held) if isinstance(data, bytes) else np.array(data, held)
    return flat.reshape(array.shape)


def _converted(source: torch.dtype, target: torch.dtype, value: np.ndarray) -> np.ndarray:
    """For a number that fills a tensor, such as NaN. One that would be rounded is `Inexact`."""
    number = torch.from_numpy(np.array(value)).view(source)
    result = number.to(target)
    is_subnormal = 0 < abs(number.item()) < torch.finfo(torch.float32).tiny
    if is_subnormal or (result.item() != number.item() and not number.isnan()):
        raise Inexact("convert")
    return _held(result)


def _held(tensor: torch.Tensor) -> np.ndarray:
    return tensor.contiguous().view(getattr(torch, _HELD_AS[tensor.dtype].name)).numpy()


def _broadcast(value: np.ndarray, dimensions: Sequence[int], sizes: Sequence[int]) -> np.ndarray:
    """`dimensions` are where those of `value` go."""
    own = dict(zip(dimensions, value.shape, strict=True))
    in_order = value.transpose(np.argsort(dimensions))
    return np.broadcast_to(in_order.reshape([own.get(i, 1) for i in range(len(sizes))]), sizes)


def _window(value: np.ndarray, starts: Sequence[Any], sizes: Sequence[int]) -> tuple[slice, ...]:
    """XLA moves a window that would stick out back inside."""
    firsts = (
        min(max(int(start), 0), whole - size)
        for start, whole, size in zip(starts, value.shape, sizes, strict=True)
    )
    return tuple(slice(first, first + size) for first, size in zip(firsts, sizes, strict=True))


def _updated(value: np.ndarray, update: np.ndarray, *starts: np.ndarray) -> np.ndarray:
    result = value.copy()
    result[_window(value, starts, update.shape)] = update
    return result


def _padded(value: np.ndarray, fill: np.ndarray, sides: Any, sizes: Sequence[int]) -> np.ndarray:
    """Negative padding cuts elements off."""
    result = np.full(sizes, fill, value.dtype)
    places = [
        side.low + np.arange(size) * (side.interior + 1)
        for side, size in zip(sides, value.shape, strict=True)
    ]
    kept = [(each >= 0) & (each < size) for each, size in zip(places, sizes, strict=True)]
    targets = [each[is_kept] for each, is_kept in zip(places, kept, strict=True)]
    result[np.ix_(*targets)] = value[np.ix_(*kept)]
    return result


def _folded(combine: Step, axes: tuple[int, ...], *operands: np.ndarray) -> tuple[np.ndarray, ...]:
    """Combines halves until one element is left. An odd count gets the initial value once more."""
    arrays, starts = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    moved = [np.moveaxis(each, axes, range(len(axes))) for each in arrays]
    rows = [each.reshape(-1, *each.shape[len(axes) :]) for each in moved]
    while len(rows[0]) > 1:
        half = (len(rows[0]) + 1) // 2
        pairs = zip(rows, starts, strict=True)
        rows = [np.concatenate([each, np.full_like(each[:1], start)]) for each, start in pairs]
        rows = combine(*(each[:half] for each in rows), *(each[half : 2 * half] for each in rows))
    return combine(*starts, *(each[0] for each in rows))


def _scattered(numbers: Any, value: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> Any:
    """XLA skips a window that would stick out."""
    if numbers.index_vector_dim == indices.ndim:
        indices = indices[..., None]
    vectors = np.moveaxis(indices.astype(np.int64), numbers.index_vector_dim, -1)
    vectors = vectors.reshape(-1, vectors.shape[-1])
    windows = list(numbers.update_window_dims)
    widths = (updates.shape[axis] for axis in windows)
    sizes = [1 if a in numbers.inserted_window_dims else next(widths) for a in range(value.ndim)]
    updates = np.moveaxis(updates, windows, range(-len(windows), 0)).reshape(len(vectors), -1)
    starts = np.zeros((len(vectors), value.ndim), np.int64)
    starts[:, list(numbers.indexed_dims)] = vectors
    is_inside = ((starts >= 0) & (starts <= np.subtract(value.shape, sizes))).all(1)
    places = starts[is_inside].T[..., None] + np.indices(sizes).reshape(value.ndim, 1, -1)
    flat = np.ravel_multi_index(tuple(places), value.shape)
    if len(np.unique(flat)) < flat.size:
        raise Inexact("two writes to one element")
    result = value.copy()
    result.flat[flat] = updates[is_inside]
    return result


def _gathered(value: np.ndarray, indices: np.ndarray, instruction: Any) -> np.ndarray:
    numbers, sizes = instruction.gather, instruction.gather_slice_sizes
    if numbers.index_vector_dim == indices.ndim:
        indices = indices[..., None]
    vectors = np.moveaxis(indices.astype(np.int64), numbers.index_vector_dim, 0)
    starts = dict(zip(numbers.start_index_map, vectors, strict=True))
    # The positions have the batch's dimensions, and then one for each of `value`.
    batch = vectors.shape[1:]
    positions = []
    for axis, offsets in enumerate(np.ix_(*map(range, sizes))):
        start = np.clip(starts.get(axis, np.zeros(batch, int)), 0, value.shape[axis] - sizes[axis])
        positions.append(np.reshape(start, batch + (1,) * value.ndim) + offsets)
    collapsed = tuple(len(batch) + axis for axis in numbers.collapsed_slice_dims)
    slices = np.asarray(value[tuple(positions)]).squeeze(collapsed)
    return np.moveaxis(slices, range(len(batch), slices.ndim), tuple(numbers.offset_dims))
