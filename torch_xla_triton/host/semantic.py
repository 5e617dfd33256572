"""The operations that take a function: reductions, scans and `map_elementwise`.

Such a function is written for scalars. It is run on many lanes at once, as scalars whose data is
an array, and the lanes are only split where its control flow depends on them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime.interpreter import TensorHandle

from torch_xla_triton.host.arithmetic import Divergence, apply

Arrays = list[np.ndarray]
Combine = Callable[[Arrays, Arrays], Arrays]


def _call_on_lanes(
    evaluator: Any, function: Any, like: Sequence, lanes: Arrays
) -> list[tuple[np.ndarray, Any]]:
    """The data and type of each result of `function`, for flat arguments typed as in `like`."""
    arguments = [
        tl.tensor(TensorHandle(data, model.handle.dtype), model.dtype)
        for data, model in zip(lanes, like, strict=True)
    ]
    try:
        results = evaluator.call_JitFunction(function, arguments, {})
    except Divergence as divergence:
        chosen = divergence.lanes
        order = np.argsort(np.concatenate([np.flatnonzero(chosen), np.flatnonzero(~chosen)]))
        halves = [
            _call_on_lanes(evaluator, function, like, [data[side] for data in lanes])
            for side in (chosen, ~chosen)
        ]
        return [
            (np.concatenate([first, second])[order], dtype)
            for (first, dtype), (second, _) in zip(*halves, strict=True)
        ]
    tensors = map(
        evaluator.semantic.to_tensor, results if isinstance(results, tl.tuple) else [results]
    )
    return [(np.broadcast_to(t.handle.data, lanes[0].shape), t.dtype) for t in tensors]


def _combiner(inputs: Sequence, region_builder: Callable) -> Combine:
    # Triton passes a closure that would emit the function as IR. It holds what is needed to run it.
    cells = dict(
        zip(region_builder.__code__.co_freevars, region_builder.__closure__ or (), strict=True)
    )
    function, evaluator = cells["combine_fn"].cell_contents, cells["_generator"].cell_contents
    if isinstance(function, tl.constexpr):
        function = function.value

    if shortcut := _shortcut(function, inputs[0].dtype):
        return lambda left, right: [shortcut(left[0], right[0])]

    def combine(left: Arrays, right: Arrays) -> Arrays:
        lanes = [data.ravel() for data in left + right]
        results = _call_on_lanes(evaluator, function, [*inputs, *inputs], lanes)
        return [data.reshape(left[0].shape) for data, _ in results]

    return combine


def _shortcut(function: Any, dtype: Any) -> Callable[..., np.ndarray] | None:
    """NumPy's equivalent of the commonest combine functions."""
    if dtype.is_floating() or dtype.is_int_signed():
        if function is tl.standard._sum_combine:
            return partial(apply, np.add)
        if function is tl.standard._elementwise_max:
            return partial(apply, np.fmax)
        if function is tl.standard._elementwise_min:
            return partial(apply, np.fmin)
    return None


def _take(arrays: Arrays, part: slice) -> Arrays:
    return [data[part] for data in arrays]


class HostSemantic(TritonSemantic):
    """Triton's own typing rules, over a builder that computes."""

    def _tensor(self, data: np.ndarray, dtype: Any) -> Any:
        handle = TensorHandle(np.atleast_1d(data), dtype.to_ir(self.builder))
        return tl.tensor(handle, tl.block_type(dtype, list(data.shape)) if data.shape else dtype)

    def reduction(self, inputs: Sequence, axis: int | None, region_builder: Callable) -> tuple:
        combine = _combiner(inputs, region_builder)
        arrays = [
            block.handle.data.ravel() if axis is None else np.moveaxis(block.handle.data, axis, 0)
            for block in inputs
        ]
        while len(arrays[0]) > 1:  # Block sizes are powers of two.
            arrays = combine(_take(arrays, np.s_[0::2]), _take(arrays, np.s_[1::2]))
        return tuple(
            self._tensor(data[0, ...], block.dtype)
            for data, block in zip(arrays, inputs, strict=True)
        )

    def associative_scan(
        self, inputs: Sequence, axis: int, region_builder: Callable, reverse: Any
    ) -> tuple:
        combine = _combiner(inputs, region_builder)
        direction = np.s_[::-1] if reverse else np.s_[:]
        arrays = [np.moveaxis(block.handle.data, axis, 0)[direction] for block in inputs]
        reach = 1
        while reach < len(arrays[0]):
            tails = combine(_take(arrays, np.s_[:-reach]), _take(arrays, np.s_[reach:]))
            heads = _take(arrays, np.s_[:reach])
            arrays = [np.concatenate(parts) for parts in zip(heads, tails, strict=True)]
            reach *= 2
        return tuple(
            self._tensor(np.moveaxis(data[direction], 0, axis), block.dtype)
            for data, block in zip(arrays, inputs, strict=True)
        )

    def map_lanes(self, evaluator: Any, function: Any, *inputs: Any, pack: Any = 1) -> Any:
        """`tl.map_elementwise`."""
        pack = int(pack)
        shape = np.broadcast_shapes(*(tuple(map(int, block.shape)) for block in inputs))
        packed = [np.broadcast_to(x.handle.data, shape or 1).reshape(-1, pack) for x in inputs]
        results = _call_on_lanes(
            evaluator,
            function.value if isinstance(function, tl.constexpr) else function,
            [block for block in inputs for _ in range(pack)],
            [column for data in packed for column in data.T],
        )
        outputs = []
        for start in range(0, len(results), pack):
            columns, dtypes = zip(*results[start : start + pack], strict=True)
            outputs.append(self._tensor(np.stack(columns, axis=1).reshape(shape), dtypes[0]))
        return outputs[0] if len(outputs) == 1 else tl.tuple(outputs)

    def _ignore_hint(self, value: Any, hint: Sequence[int]) -> Any:
        return value

    multiple_of = max_contiguous = max_constancy = _ignore_hint
