"""Runs a small graph whose sizes keep changing, without compiling it. See Note [Cuts].

Compiling even a tiny graph takes longer than copying megabytes. So one that only moves data or
counts is computed on the host: see xla/evaluation.py. Beside a padded graph, any other runs padded
too: see Note [Padded parts]. Its results then keep their padding until something needs them whole.
"""

import functools
import hashlib
import logging
from collections.abc import Sequence
from typing import Any

import torch

from torch_xla_triton.xla import counters, evaluation, graphs, proto, xlac
from torch_xla_triton.xla.arrays import ELEMENT_TYPES
from torch_xla_triton.xla.padding import rewriting
from torch_xla_triton.xla.padding.families import Unpaddable

Tensors = list[torch.Tensor]

# Moving this many bytes through the host takes about as long as compiling a small graph. A graph
# that has cost as much there is compiled after all.
_BYTES_PER_COMPILATION = 32 << 20
# Each run also waits for the device, which keeps the host from working ahead.
_BYTES_PER_RUN = 2 << 20
_MAX_REMEMBERED = 4096

_log = logging.getLogger("torch_xla_triton.compile.buckets")
_padded_shapes: set[tuple[int, ...]] = set()
# By the digest of the original: its padded form, and that form's computation.
_rewritten: dict[bytes, tuple[rewriting.Rewritten, Any]] = {}


def note_padded(shape: Sequence[int]) -> None:
    """A part's input or result of this shape is likely to have its capacities already."""
    if len(_padded_shapes) >= _MAX_REMEMBERED:
        _padded_shapes.clear()
    _padded_shapes.add(tuple(shape))


def run(values: Tensors, earlier_runs: int, may_pad: bool) -> Tensors:
    """The pending values as uploads, or as values that start with them. Empty if that fails."""
    if not xlac.may_execute():
        return []
    try:
        serialized, sources = graphs.lower("varying", values, [])
    except RuntimeError:  # Compiling will say why.
        return []
    inputs = [each for each in sources if isinstance(each, torch.Tensor)]
    if any(xlac.is_placeholder(each) or each.device != values[0].device for each in inputs):
        return []
    key = hashlib.sha256(serialized).digest()
    if not (may_pad and key in _rewritten):
        module = proto.Module.FromString(serialized)
        if uploads := _on_host(module, inputs, values, earlier_runs):
            return uploads
        if not (may_pad and _rewrite(key, module)):
            return []
    try:
        results = _padded(*_rewritten[key], inputs, values[0].device, earlier_runs)
    except evaluation.Inexact:
        return []
    for result, value in zip(results, values, strict=False):
        if result.shape != value.shape:
            if result.is_complex():  # Its slices may go through the CPU.
                return []
            note_padded(result.shape)
    return results


def _read(tensors: Tensors) -> Tensors:
    try:
        return xlac.read_all(tensors) if tensors else []
    except RuntimeError:  # Only the device can pass that on. See Note [Checks].
        raise evaluation.Inexact("a spoiled input") from None


def _on_host(module: Any, inputs: Tensors, values: Tensors, earlier_runs: int) -> Tensors:
    try:
        program = evaluation.Program(module)
        cost = (earlier_runs + 1) * (program.byte_count + _BYTES_PER_RUN)
        dtypes = [array.dtype for array in program.inputs]
        if not inputs or cost > _BYTES_PER_COMPILATION or [x.dtype for x in inputs] != dtypes:
            return []
        xlac.wait_for_device()
        results = program(_read(inputs))
    except evaluation.Inexact:
        return []
    uploads = [xlac.upload(result, values[0].device) for result in results]
    # The next graph takes each in the type and shape that torch_xla has declared for it.
    for upload, result, value in zip(uploads, results, values, strict=True):
        name = ELEMENT_TYPES[result.dtype].name
        if not xlac.element_type(upload) == xlac.element_type(value) == name:
            return []
        if upload.shape != value.shape:
            return []
    counters.add("TritonHostGraphs")
    return uploads


@functools.lru_cache(maxsize=256)
def _computation(module: bytes) -> Any:
    return xlac.computation_from_proto("padded_part", module) if module else None


def _rewrite(key: bytes, module: Any) -> bool:
    try:
        found = rewriting.rewrite(module, _padded_shapes)
    except Exception as reason:
        is_unforeseen = not isinstance(reason, Unpaddable)
        _log.debug("A graph beside a padded one is compiled: %s.", reason, exc_info=is_unforeseen)
        return False
    if len(_rewritten) >= _MAX_REMEMBERED:
        del _rewritten[next(iter(_rewritten))]
    _rewritten[key] = found._replace(module=b""), _computation(found.module)
    return True


def _padded(
    found: rewriting.Rewritten,
    computation: Any,
    inputs: Tensors,
    device: torch.device,
    earlier_runs: int,
) -> Tensors:
    """Inputs that have true sizes are padded on the host."""
    operands: list[Any] = [
        inputs[each] if isinstance(each, int) else each for each in found.sources
    ]
    short = [i for i, x in enumerate(operands) if x.is_xla and x.shape != found.shapes[i]]
    if (earlier_runs + 1) * sum(operands[i].nbytes for i in short) > _BYTES_PER_COMPILATION:
        return []
    types = tuple(
        xlac.element_type(x) if x.is_xla else ELEMENT_TYPES[x.dtype].name for x in operands
    )
    for i, copy in zip(short, _read([operands[i] for i in short]), strict=True):
        operands[i] = copy
    for i, (operand, shape) in enumerate(zip(operands, found.shapes, strict=True)):
        if not operand.is_xla:
            whole = operand.new_zeros(shape)
            whole[tuple(map(slice, operand.shape))] = operand
            operands[i] = xlac.upload(whole, device)
            if xlac.element_type(operands[i]) != types[i]:
                return []
    computed = iter(xlac.apply_computation(computation, types, operands) if computation else ())
    return [next(computed) if number is None else inputs[number] for number in found.results]
