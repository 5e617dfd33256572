"""Which of its pointer arguments a kernel may write through, read from the kernel's own IR.

A pointer counts as written unless its every use is known to be a read, or to make another pointer
of which the same holds. An operation that is not listed here can therefore cost a copy, but never
hide a write.
"""

import contextlib
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from triton import knobs
from triton._C.libtriton import ir
from triton.compiler import make_backend

_READS = frozenset(
    (
        *("tt.load", "tt.descriptor_load", "tt.descriptor_gather", "tt.print"),
        *("ttg.async_copy_global_to_local", "ttng.async_tma_copy_global_to_local"),
    )
)
_DERIVES = frozenset(
    (
        *("tt.addptr", "tt.advance", "tt.bitcast", "tt.broadcast", "tt.cat", "tt.expand_dims"),
        *("tt.join", "tt.make_tensor_descriptor", "tt.make_tensor_ptr", "tt.reshape", "tt.splat"),
        *("tt.split", "tt.trans", "tt.unsplat", "arith.select", "ttg.convert_layout"),
    )
)
_STRUCTURED = frozenset(("scf.for", "scf.if", "scf.while"))
_TERMINATORS = frozenset(("scf.yield", "scf.condition"))
_EFFECTS = frozenset(("tt.print", "tt.assert"))


class Access(NamedTuple):
    # For each pointer or descriptor argument, in order.
    written: tuple[bool, ...]
    # Whether it prints or asserts.
    has_effects: bool
    # Whether it makes a pointer from a number, or loads one.
    makes_pointers: bool


def _override(compiled: Any) -> str:
    return getattr(compiled.metadata, "ir_override", None) or ""


def is_overridden_late(compiled: Any) -> bool:
    """Whether its code may have been replaced at a stage that `analyze` does not read."""
    return knobs.compilation.override or _override(compiled).endswith((".llir", ".ptx", ".cubin"))


def runs_its_ttir(compiled: Any) -> bool:
    return "ttir" in compiled.asm and not (knobs.compilation.override or _override(compiled))


@contextlib.contextmanager
def walked(compiled: Any, flow: "Flow") -> Iterator[list[Any]]:
    """Shows `flow` the kernel's IR, and gives its arguments, which live as long as that IR."""
    is_source = "ttir" in compiled.asm and not _override(compiled).endswith(".ttgir")
    text = compiled.asm["ttir" if is_source else "ttgir"]
    context = ir.context()
    ir.load_dialects(context)
    make_backend(compiled.metadata.target).load_dialects(context)
    with tempfile.NamedTemporaryFile("w", suffix=".mlir") as file:
        file.write(text)
        file.flush()
        module = ir.parse_mlir_module(file.name, context)

    module.walk(flow.visit)
    entry = module.get_function(module.get_entry_func_name())
    yield [entry.args(index) for index in range(entry.get_num_args())]


def analyze(compiled: Any) -> Access:
    flow = Flow()
    with walked(compiled, flow) as arguments:
        roots = [argument.id() for argument in arguments if _is_pointer(argument)]
    return Access(
        tuple(not flow.escaped.isdisjoint(reach([root], flow.derived)) for root in roots),
        flow.has_effects,
        bool(flow.conjured),
    )


def _is_pointer(value: Any) -> bool:
    name = str(value.get_type())
    return "!tt.ptr" in name or "tensordesc" in name


def reach(starts: Iterable[int], edges: dict[int, list[int]]) -> set[int]:
    seen = set(starts)
    frontier = list(seen)
    while frontier:
        new = set(edges.get(frontier.pop(), ())) - seen
        seen |= new
        frontier += new
    return seen


class Flow:
    """How values pass through a module. `visit` sees an operation after those nested in it."""

    def __init__(self) -> None:
        self.derived: dict[int, list[int]] = defaultdict(list)  # pointer -> pointers made from it
        self.computed: dict[int, list[int]] = defaultdict(list)  # value -> values made from it
        self.escaped: set[int] = set()  # values used in a way that may write
        self.addresses: set[int] = set()  # integers made from pointers
        self.conjured: set[int] = set()  # pointers made from integers, or loaded
        self.has_effects = False
        self._region_ends: dict[int, tuple[list[Any], list[Any]]] = {}

    def visit(self, op: Any) -> None:
        name = op.get_name()
        operands = [op.get_operand(index) for index in range(op.get_num_operands())]
        results = [op.get_result(index) for index in range(op.get_num_results())]
        self.has_effects |= name in _EFFECTS

        if name in _TERMINATORS:
            self._end_region(op.get_block(), operands[name == "scf.condition" :])
        elif name in _STRUCTURED:
            self._connect_regions(op, operands, results)
        elif name in _READS:
            self.conjured.update(result.id() for result in results if _is_pointer(result))
        else:
            for operand in operands:
                self.computed[operand.id()] += [result.id() for result in results]
                if name in _DERIVES:
                    self.derived[operand.id()] += [result.id() for result in results]
                else:
                    self.escaped.add(operand.id())
            if name == "tt.ptr_to_int":
                self.addresses.add(results[0].id())
            elif name == "tt.int_to_ptr":
                self.conjured.add(results[0].id())
            for _, yielded in self._take_regions(op):
                self.escaped.update(value.id() for value in yielded)

    def _end_region(self, block: Any, yielded: list[Any]) -> None:
        arguments = [block.get_argument(index) for index in range(block.get_num_arguments())]
        self._region_ends[block.get_parent().id()] = (arguments, yielded)

    def _take_regions(self, op: Any) -> list[tuple[list[Any], list[Any]]]:
        regions = (op.get_region(index).id() for index in range(op.get_num_regions()))
        return [self._region_ends.pop(region) for region in regions if region in self._region_ends]

    def _connect_regions(self, op: Any, operands: list[Any], results: list[Any]) -> None:
        regions = self._take_regions(op)
        if op.get_name() == "scf.if":
            pairs = [(yielded, results) for _, yielded in regions]
        elif op.get_name() == "scf.for":
            [((_counter, *carried), yielded)] = regions
            initial = operands[3:]
            pairs = [
                (source, target) for source in (initial, yielded) for target in (carried, results)
            ]
        else:
            [(before, tested), (after, yielded)] = regions
            pairs = [(operands, before), (yielded, before), (tested, after), (tested, results)]
        for sources, targets in pairs:
            for source, target in zip(sources, targets, strict=True):
                self.derived[source.id()].append(target.id())
                self.computed[source.id()].append(target.id())
