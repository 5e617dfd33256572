"""Checks of values on the device, where CUDA has a device-side assertion.

Note [Checks]

XLA's own assertion makes the host wait. So a graph never stops: it clamps or skips a bad index, and
tells the host afterwards.

1. A *check* is a node that gives back one of an operator's arguments. Inside it, a marked tuple
   also holds the check's *record*: a value that is out of range, and the limit. Nothing uses that
   record, so the node is plain HLO, which does nothing wherever else it is compiled.
2. A graph that may have checks gets one more result, its *report*. A pass fills it with all the
   records, also those inside calls and loops. See passes/reports.py.
3. The adapter starts to copy each report to the host, and does not wait for it. A read waits for
   the reports of the graphs that it waits for anyway. See csrc/pjrt/failures.cc.
4. If a check has failed, the results that follow from it are *spoiled*, and so is whatever later
   graphs compute from those. See passes/spoiling.py. Every read of a spoiled buffer raises. Other
   buffers are read as ever, so no thread gets another's error.

An *assertion* is a check with no result to spoil. Each thread chains its own into one small tensor,
which its next read reads first. In a node or a recording, all results follow from that tensor.
"""

import contextlib
import functools
import itertools
import json
import os
import site
import struct
import sys
import sysconfig
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from torch_xla_triton import _C, _tensors
from torch_xla_triton.xla import building, xlac
from torch_xla_triton.xla.arrays import ELEMENT_TYPES
from torch_xla_triton.xla.building import array

# The first number of a record, unless its check has failed. Then it is the value with its sign bit
# flipped, and so the least integer has to count as the next one.
PASSED, _LEAST = 0, -(1 << 63)
RECORD_LENGTH = 2

_MAX_CHECKS, _MAX_LINES = 4096, 3
_NOT_THE_USERS = (
    *site.getsitepackages(),
    site.getusersitepackages(),
    sysconfig.get_path("stdlib"),
    *(os.path.dirname(file) + os.sep for file in (torch.__file__, os.path.dirname(__file__))),
    *("<eval_with_key>", "<frozen"),
)
_CONSEQUENCE = (
    "\nThe device found this after the call had returned. Whatever was computed from the call's"
    " result cannot be read. Other tensors are intact."
)
# The last few lines that have made each check. A graph has none, or moving a line would compile it.
_lines: dict[str, tuple[tuple[str, int], ...]] = {}


class Range(NamedTuple):
    """Each of `values` has to lie between `low` and `high`, or on one of them. A NaN does not.

    A number may also be an XLA tensor with no dimensions.
    """

    values: Any
    low: Any
    high: Any
    # It may name the {value}. For integers, also {high}, and the {size} that is one more.
    message: str
    # A value that passes too.
    ignored: Any = None
    # Booleans of the values' shape, if only some of those count.
    where: Any = None
    # The tensor that a failure spoils, if that is not `values`.
    on: Any = None

    @property
    def carrier(self) -> Any:
        return self.values if self.on is None else self.on


class _Thread(threading.local):
    is_off = False
    assertions: torch.Tensor | None = None


this_thread = _Thread()


@contextlib.contextmanager
def off(is_off: bool = True) -> Iterator[None]:
    """For our own code, which may rely on XLA to clamp or skip an index."""
    before, this_thread.is_off = this_thread.is_off, is_off
    try:
        yield
    finally:
        this_thread.is_off = before


def require(wanted: Range) -> torch.Tensor:
    """Gives the range's carrier, to be used in its place. Autograd does not follow it."""
    _tensors.note_unrepeatable()
    if this_thread.is_off or not wanted.values.numel():
        return wanted.carrier
    if not wanted.values.is_xla:
        _require_now(wanted)
        return wanted.carrier
    return _add(wanted, [wanted.carrier])[0]


def _require_now(wanted: Range) -> None:
    values = wanted.values
    passes = (values >= wanted.low) & (values <= wanted.high)
    if wanted.ignored is not None:
        passes |= values == wanted.ignored
    if not passes.all():
        raise RuntimeError(_filled_in(wanted.message, values[~passes][0].item(), wanted.high))


def require_soon(wanted: Range) -> None:
    """Makes an assertion."""
    _tensors.note_unrepeatable()
    if this_thread.is_off or not wanted.values.numel():
        return
    device = wanted.values.device
    if (chain := assertions()) is not None and chain.device != device:
        read_assertions()
    if (chain := assertions()) is None:
        # A buffer, as it is after a sync, so that a step's graph does not depend on reads.
        chain = xlac.upload(torch.zeros(1, dtype=torch.int32, device="cpu"), device)
    swap_assertions(_add(wanted, [chain])[0])


def after(chain: torch.Tensor | None, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Copies of `tensors` that are spoiled if one of these assertions fails."""
    return tensors if chain is None or not tensors else _add(Range(chain, 0, 0, ""), tensors)


def assertions() -> torch.Tensor | None:
    return this_thread.assertions


def swap_assertions(chain: torch.Tensor | None) -> torch.Tensor | None:
    if chain is not None:
        _tensors.before_next_read(read_assertions)
    before, this_thread.assertions = this_thread.assertions, chain
    return before


@contextlib.contextmanager
def apart() -> Iterator[None]:
    """Hides this thread's earlier assertions, and then drops the new ones."""
    earlier = swap_assertions(None)
    try:
        yield
    finally:
        swap_assertions(earlier)


def read_assertions(also_computed: Sequence[torch.Tensor] = ()) -> None:
    if assertions() is not None and xlac.may_execute():
        chain: Any = swap_assertions(None)
        xlac.compute([*also_computed, chain])
        xlac.read_all([chain])


def raise_failure(waits: bool) -> None:
    """For a failure that no read has raised. `TakeFailure` in csrc/pjrt/failures.h says which."""
    if waits:
        read_assertions()
    if (message := _C.take_failure(waits)) is not None:
        raise RuntimeError(message)


def _add(wanted: Range, carriers: list[torch.Tensor]) -> list[torch.Tensor]:
    tensors = list(carriers)

    def described(given: Any) -> Any:
        """A number as it is, and a tensor as a tuple of its position among the operands."""
        if not isinstance(given, torch.Tensor):
            return given
        if given is not tensors[0]:
            tensors.append(given)
        return (0 if given is tensors[0] else len(tensors) - 1,)

    fields = Range(*map(described, wanted[:-1]))
    operands = tuple([(tensor.shape, tensor.dtype) for tensor in tensors])
    computation, type_names, label = _node(fields, operands, len(carriers))
    _note_line(label)
    return xlac.apply_check(computation, type_names, tensors)


@functools.lru_cache(maxsize=_MAX_CHECKS)
def _node(wanted: Range, operands: tuple[Any, ...], carried: int) -> tuple[Any, Any, str]:
    ids = itertools.count(1)
    larger, body = building.Body(ids), building.Body(ids)
    larger.add("maximum", array(torch.int64), *(larger.parameter(array(torch.int64)) for _ in "ab"))
    combine = larger.computation("larger")
    inputs = [body.parameter(array(dtype, *shape)) for shape, dtype in operands]
    shape, dtype = operands[wanted.values[0]]
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else torch.int64

    def widened(given: Any, *sizes: int) -> Any:
        if type(given) is not tuple:
            return body.full(given, wide, *sizes)
        source = inputs[given[0]]
        value = body.add("convert", array(wide, *source.shape.dimensions), source)
        is_scalar = sizes and not source.shape.dimensions
        return body.add("broadcast", array(wide, *sizes), value) if is_scalar else value

    values, flags = widened(wanted.values), array(torch.bool, *shape)
    bounds = (("GE", wanted.low), ("LE", wanted.high))
    tests = [body.compare(values, way, widened(bound, *shape)) for way, bound in bounds]
    passes = body.add("and", flags, *tests)
    if wanted.ignored is not None:
        is_ignored = body.compare(values, "EQ", widened(wanted.ignored, *shape))
        passes = body.add("or", flags, passes, is_ignored)
    if wanted.where is not None:
        passes = body.add("or", flags, passes, body.add("not", flags, inputs[wanted.where[0]]))

    numbers = array(torch.int64, *shape)
    if wide.is_floating_point:
        bits = array(torch.int32 if wide is torch.float32 else torch.int64, *shape)
        values = body.add("convert", numbers, body.add("bitcast-convert", bits, values))
    values = body.add("maximum", numbers, values, body.full(_LEAST + 1, torch.int64, *shape))
    failed = body.add("select", numbers, passes, body.full(_LEAST, torch.int64, *shape), values)
    worst = body.add(
        "reduce",
        array(torch.int64),
        failed,
        least := body.full(_LEAST, torch.int64),
        dimensions=range(len(shape)),
        called_computation_ids=[combine.id],
    )
    worst = body.add("xor", worst.shape, worst, least)
    high = body.full(0, torch.int64) if wide.is_floating_point else widened(wanted.high)
    parts = [body.add("reshape", array(torch.int64, 1), each) for each in (worst, high)]
    record = body.add("concatenate", array(torch.int64, RECORD_LENGTH), *parts, dimensions=[0])

    # The shapes tell the lines of like checks apart.
    label = json.dumps([wanted.message, str(wide), repr((wanted.high, operands[0], shape))])
    mark = body.tuple(
        [record, *inputs[:carried]], metadata={"op_type": xlac.CHECK, "op_name": label}
    )
    results = [body.item(mark, 1 + i) for i in range(carried)]
    if carried > 1:
        body.tuple(results)
    module = building.module_of([combine, body.computation("check")]).SerializeToString()
    type_names = tuple(ELEMENT_TYPES[dtype].name for _, dtype in operands)
    return xlac.computation_from_proto("check", module), type_names, label


def is_mark(instruction: Any) -> bool:
    """Its first operand is a record, and the others are what that check gives back."""
    return instruction.opcode == "tuple" and instruction.metadata.op_type == xlac.CHECK


def _note_line(label: str) -> None:
    frame: Any = sys._getframe(2)
    while frame is not None and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame = frame.f_back
    if frame is None:
        return
    if len(_lines) >= _MAX_CHECKS and label not in _lines:
        _lines.clear()
    line = frame.f_code.co_filename, frame.f_lineno
    if line not in (lines := _lines.get(label, ())):
        _lines[label] = (line, *lines[:_MAX_LINES])


def _filled_in(message: str, value: float, high: float) -> str:
    """Not by `format`, since the message may be a user's text."""
    for name, number in {"value": value, "high": high, "size": high + 1}.items():
        text = f"{number:.8g}" if isinstance(number, float) else str(number)
        message = message.replace(f"{{{name}}}", text)
    return message


def message_of(mark: Any, record: Sequence[int]) -> str:
    """For a check that has failed."""
    message, dtype, _ = json.loads(label := mark.metadata.op_name)
    value: Any = _LEAST if record[0] == 1 else record[0] ^ _LEAST
    if codes := {"torch.float32": "if", "torch.float64": "qd"}.get(dtype):
        [value] = struct.unpack(codes[1], struct.pack(codes[0], value))
    lines = [f"at {file}:{line}" for file, line in _lines.get(label, ())]
    lines[_MAX_LINES:] = ["elsewhere"] * len(lines[_MAX_LINES:])
    place = f"\nIt was called {', or '.join(lines)}" if lines else ""
    return _filled_in(message, value, record[1]) + place + _CONSEQUENCE
