"""Keeps a loop over chunks in order, so that only one chunk's large product is alive.

Code multiplies a matrix in slices so that only one large product is alive at a time, as a fused
loss does with its logits. XLA sees no loop. It often finishes one of the loop's results for all
chunks before it starts the next result, and so keeps every product.

A barrier makes each slice wait for the last uses of the product before it.
"""

import itertools
import math
from collections import defaultdict
from typing import Any

from torch_xla_triton.passes.dataflow import Barriers, Graph
from torch_xla_triton.xla import proto

_MIN_CHUNKS = 3
_MIN_PRODUCT_ELEMENTS = 1 << 20
# A value with at most this share of a product's elements may be kept for every chunk.
_SMALL_SHARE = 1 / 8
# A product with more dependent instructions than this is taken to outlive its iteration.
_MAX_INSTRUCTIONS = 2000
_MOVES = frozenset(("broadcast", "concatenate", "convert", "copy", "reshape", "transpose"))

# Maps the id of each slice to the ids of the large products that read it.
Loop = dict[int, list[int]]
# Maps the id of a product, a call or a computation to the element count of its largest product.
Sizes = dict[int, int]


def keep_in_order(module: Any) -> None:
    largest: Sizes = {}
    for computation in module.computations:  # Callees are listed before their callers.
        sizes = _product_sizes(computation, largest)
        largest[computation.id] = max(sizes.values(), default=0)
        if largest[computation.id] < _MIN_PRODUCT_ELEMENTS or len(sizes) < _MIN_CHUNKS:
            continue
        graph = Graph(computation)
        if not (loops := _loops(graph, sizes)):
            continue
        barriers = Barriers(graph, [part for loop in loops for part in loop])
        for loop in loops:
            _order(graph, sizes, barriers, loop)
        if barriers.waits:
            proto.replace_instructions(computation, barriers.instructions(proto.new_ids(module)))


def _product_sizes(computation: Any, largest: Sizes) -> Sizes:
    sizes = {}
    for each in computation.instructions:
        if each.opcode == "dot":
            sizes[each.id] = math.prod(each.shape.dimensions)
        elif each.opcode == "call" and (size := largest[each.called_computation_ids[0]]):
            sizes[each.id] = size
    return sizes


def _loops(graph: Graph, sizes: Sizes) -> list[Loop]:
    """Finds a loop for each tensor that is multiplied in slices."""
    loops: defaultdict[tuple[int, bool], Loop] = defaultdict(dict)
    for product, size in sizes.items():
        if size < _MIN_PRODUCT_ELEMENTS:
            continue
        for operand in graph.operands[product]:
            part = graph.origin(operand, _MOVES)
            # Checkpointing runs the loop again, on slices that are behind its own barriers.
            source = graph.origin(graph.before_barrier(part), _MOVES)
            if graph.opcode(source) == "slice" and graph.elements(part) < size:
                whole = graph.origin(source, _MOVES | {"slice"})
                loops[whole, source != part].setdefault(part, []).append(product)
    return [loop for loop in loops.values() if len(loop) >= _MIN_CHUNKS]


def _order(graph: Graph, sizes: Sizes, barriers: Barriers, loop: Loop) -> None:
    whole_loop = sum(barriers.bits[part] for part in loop)

    def chunks_needed(values: list[int]) -> int:
        return max((barriers.needs[value] & whole_loop).bit_count() for value in values)

    def is_first(product: int) -> bool:
        """False for one that depends on another of the loop's, as a weight's gradient does."""
        return not all(barriers.needs[operand] & whole_loop for operand in graph.operands[product])

    ends = {}
    for part, products in loop.items():
        first = list(filter(is_first, products))
        if first and (last := _last_of(graph, barriers, part, _ends(graph, sizes, first))):
            ends[part] = last

    def place(part: int) -> tuple[int, int]:
        """Sorts chunks in the loop's order: a running sum depends on all earlier chunks."""
        return chunks_needed([_sum_with(graph, x) for x in ends[part]]), chunks_needed(ends[part])

    for earlier, later in itertools.pairwise(sorted(ends, key=place)):
        if all(barriers.can_wait(later, end) for end in ends[earlier]):
            # cuBLAS adds a product to a sum in place, unless a barrier uses the product too.
            sums = {end: _sum_with(graph, end) for end in ends[earlier]}
            values = [x if barriers.can_wait(later, x) else end for end, x in sums.items()]
            barriers.wait(later, values)


def _ends(graph: Graph, sizes: Sizes, products: list[int]) -> list[int]:
    """The values after which `products` can be freed. Empty if the program returns a product."""
    small = _SMALL_SHARE * max(sizes[product] for product in products)

    def is_end(value: int) -> bool:
        if graph.opcode(value) == "get-tuple-element" and graph.operands[value][0] in sizes:
            return graph.elements(value) <= small or _sum_with(graph, value) != value
        # Another product ends the search. A tuple does not: its elements are checked above.
        return graph.elements(value) <= max(small, sizes.get(value, 0))

    pending, seen = list(products), set(products)
    ends: list[int] = []
    while pending:
        value = pending.pop()
        if value == graph.root or len(seen) > _MAX_INSTRUCTIONS:
            return []
        for user in sorted(graph.users[value] - seen):
            seen.add(user)
            (ends if is_end(user) else pending).append(user)
    return ends


def _last_of(graph: Graph, barriers: Barriers, part: int, ends: list[int]) -> list[int]:
    """Drops the ends that others depend on. A barrier on a softmax's maximum would stop fusion."""

    def maker(end: int) -> int:
        return graph.origin(end, frozenset(("get-tuple-element",)))

    pending, earlier = list(map(maker, ends)), set()
    while pending:
        for operand in graph.operands[pending.pop()]:
            if operand not in earlier and barriers.needs[operand] & barriers.bits[part]:
                earlier.add(operand)
                pending.append(operand)
    return [end for end in ends if maker(end) not in earlier and graph.is_used(end)]


def _sum_with(graph: Graph, term: int) -> int:
    """The sum that is the only use of `term`, scaled or not, or else `term`."""
    value = term
    while len(graph.users[value]) == 1:
        [value] = graph.users[value]
        if graph.opcode(value) == "add":
            return value
        if graph.opcode(value) not in _MOVES | {"multiply"}:
            break
    return term
