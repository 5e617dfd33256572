"""Which arguments give a kernel the numbers that it makes pointers of, read from its IR.

See Note [Tables of pointers] in launch/tables/__init__.py.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch_xla_triton.kernel import access
from torch_xla_triton.kernel.signature import Leaf

_MAX_DEPTH = 4
_WORD = re.compile(r"i64$|tensor<(\d+x)*i64\b")
# What goes into these is an index, unless the pointer has no other origin.
_SCALING = re.compile(r"arith\.(mul|shl|shr|div|rem)([su])?i$")
_SUMS = frozenset(("arith.addi", "arith.subi", "arith.andi", "arith.ori"))
_COMPARISON = re.compile(r"arith\.(cmp|sub|xor|(min|max)[su])i$")


class Source(NamedTuple):
    """A tensor or an integer that may hold addresses."""

    leaf: Leaf
    # Whether the kernel may write through those addresses. If it finds more addresses where they
    # point, the next item is for those, and so on.
    writes: tuple[bool, ...]
    # Whether all that the kernel loads from it becomes a pointer, with no other loaded number.
    has_only_addresses: bool


class Sources(NamedTuple):
    all: tuple[Source, ...]
    # Each pointer that the kernel makes needs an address from one of a group of arguments.
    groups: tuple[tuple[Leaf, ...], ...]


class Untraceable(Exception):
    """The kernel makes a pointer from a number whose origin is not known."""


def find(compiled: Any, leaves: Sequence[Leaf]) -> Sources | None:
    """None if the kernel only turns its own pointers into numbers and back."""
    flow = _NumberFlow()
    with access.walked(compiled, flow) as arguments:
        # A descriptor is several arguments, of which the first stands for its memory.
        owners = [None if i else leaf for leaf in leaves for i in range(len(leaf.sizes))]
        if len(owners) != len(arguments):
            raise Untraceable
        ids = {leaf: each.id() for leaf, each in zip(owners, arguments, strict=True) if leaf}
    return _Search(flow, ids).sources()


class _NumberFlow(access.Flow):
    def __init__(self) -> None:
        super().__init__()
        self.words: set[int] = set()  # 64-bit integers
        self.loaded_from: dict[int, int] = {}  # value -> the pointer that it was loaded through
        self.scaled: set[int] = set()
        self.sums: set[int] = set()
        self.subtracted: dict[int, int] = {}  # difference -> its second operand
        self.compared: list[list[int]] = []
        self.fillers: dict[int, list[int]] = {}  # value -> what its load gives in masked lanes

    def visit(self, op: Any) -> None:
        super().visit(op)
        name = op.get_name()
        operands = [op.get_operand(index) for index in range(op.get_num_operands())]
        results = [op.get_result(index) for index in range(op.get_num_results())]
        values = *operands, *results
        self.words.update(value.id() for value in values if _WORD.match(str(value.get_type())))
        if name in ("tt.load", "tt.descriptor_load"):
            self.loaded_from[results[0].id()] = operands[0].id()
            self.fillers[results[0].id()] = [other.id() for other in operands[2:3]]
        elif _SCALING.match(name):
            self.scaled.add(results[0].id())
        elif name in _SUMS:
            self.sums.add(results[0].id())
        if name == "arith.subi":
            self.subtracted[results[0].id()] = operands[1].id()
        if name == "scf.for" or _COMPARISON.match(name):
            self.compared.append([operand.id() for operand in operands[:2]])

    def _connect_regions(self, op: Any, operands: list[Any], results: list[Any]) -> None:
        if op.get_name() == "scf.for":
            [counter, *_], _ = self._region_ends[op.get_region(0).id()]
            self.computed[operands[0].id()].append(counter.id())
        super()._connect_regions(op, operands, results)


class _Search:
    """Follows each pointer that was made from a number back to its *origins*.

    Those are loads, integer arguments, and pointers that were made into numbers.
    """

    def __init__(self, flow: _NumberFlow, ids: dict[Leaf, int]) -> None:
        self._flow, self._ids = flow, ids
        self._inputs: dict[int, list[int]] = defaultdict(list)
        for value, results in flow.computed.items():
            for result in results:
                self._inputs[result].append(value)
        for value, fillers in flow.fillers.items():
            self._inputs[value] += fillers
        self._from_pointers = access.reach(flow.addresses, flow.computed)
        self._ends = {*flow.loaded_from, *flow.addresses, *ids.values()}
        # Those of them that are still addresses. One less another may be a mere offset.
        self._anchored = self._from_pointers
        offsets = {value for value, less in flow.subtracted.items() if self._trace(less, False)}
        edges = {value: [*set(results) - offsets] for value, results in flow.computed.items()}
        self._anchored = access.reach(flow.addresses, edges)
        self._origins = {
            made: self._trace(made, through_scalings=False) or self._trace(made, True)
            for made in flow.conjured
        }

    def _trace(self, made: int, through_scalings: bool) -> set[int]:
        flow, seen, frontier = self._flow, {made}, [made]
        while frontier:
            value = frontier.pop()
            if value in flow.scaled and not (through_scalings or value in self._anchored):
                continue
            inputs = flow.words.intersection(self._inputs[value])
            if value in self._anchored and (value in flow.sums or value in flow.scaled):
                # What is added to a true address is an offset.
                inputs &= self._anchored
            frontier += inputs - seen
            seen |= inputs
        return seen & self._ends

    def _loads_through(self, pointers: Iterable[int]) -> set[int]:
        derived = access.reach(pointers, self._flow.derived)
        return {value for value, pointer in self._flow.loaded_from.items() if pointer in derived}

    def _made_of(self, numbers: set[int]) -> set[int]:
        return {made for made, origins in self._origins.items() if origins & numbers}

    def _compared_with_addresses(self) -> set[int]:
        """Such as the address at which a loop ends, which has to be a true one too."""
        flow = self._flow
        origins = flow.addresses.union(*self._origins.values())
        addresses = access.reach(origins, flow.computed) & flow.words
        pairs = (pair for pair in flow.compared if not addresses.isdisjoint(pair))
        return set().union(*(self._trace(each, False) for pair in pairs for each in pair))

    def sources(self) -> Sources | None:
        flow, found = self._flow, []
        explained = set(flow.addresses)
        groups: dict[int, list[Leaf]] = defaultdict(list)
        compared, bounds = self._compared_with_addresses(), []
        for leaf, value in self._ids.items():
            numbers = self._loads_through([value]) if leaf.is_memory else {value}
            made = self._made_of(numbers)
            if not made:
                if numbers & compared & flow.words:
                    bounds.append(Source(leaf, (False,), has_only_addresses=False))
                continue
            origins = [self._origins[pointer] for pointer in made]
            is_pure = numbers == set().union(*origins) and all(len(each) == 1 for each in origins)
            for pointer in made:
                if flow.addresses.isdisjoint(self._origins[pointer]):
                    groups[pointer].append(leaf)
            writes: list[bool] = []
            while made:
                if len(writes) == _MAX_DEPTH:
                    raise Untraceable
                explained |= numbers
                writes.append(not flow.escaped.isdisjoint(access.reach(made, flow.derived)))
                numbers = self._loads_through(made)
                made = self._made_of(numbers)
            found.append(Source(leaf, tuple(writes), is_pure))

        forged = (self._origins[made] for made in flow.conjured - self._from_pointers)
        if not all(each and each <= explained for each in forged):
            raise Untraceable
        if not found:
            return None
        return Sources((*found, *bounds), tuple(dict.fromkeys(map(tuple, groups.values()))))
