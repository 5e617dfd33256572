"""Prints a group as a Triton kernel.

Each value is asked for at an `Index` of its memory, and asks its operands at theirs. A program
walks tiles of rows. It writes one row of partial results for each reduction across rows.
"""

from collections.abc import Collection, Generator, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from torch_xla_triton.fusion import indices, operations
from torch_xla_triton.fusion.graph import VIEWS, Value
from torch_xla_triton.fusion.groups import Space
from torch_xla_triton.fusion.indices import Index, Unfusable
from torch_xla_triton.fusion.pieces import pieces_of
from torch_xla_triton.fusion.roles import Role, Roles
from torch_xla_triton.fusion.tiling import Tiling

_COUNTERS = ("block", "row", "column")
_MOST_READS = 24
_MOST_LINES = 1000


class _Variable(NamedTuple):
    name: str
    # Those that it changes with.
    counters: frozenset[str]
    # The arrays that it follows from.
    arrays: frozenset[Value]


_Key = tuple[Any, ...]
# It yields the operands that it needs, gets their variables, and returns its own.
_Work = Generator[tuple[Value, Index], _Variable, _Variable]


class Source:
    """The kernel takes `reads`, then `writes`, then the partial results of each of `sums`."""

    def __init__(
        self,
        roles: Roles,
        space: Space,
        tiling: Tiling,
        inputs: Collection[Value],
        results: Sequence[Value],
    ) -> None:
        self._roles, self._space, self._tiling, self._inputs = roles, space, tiling, inputs
        self._extents = dict(zip(_COUNTERS, space, strict=True))
        self._variables: dict[_Key, _Variable] = {}
        # Where the piece that is being printed counts. Nothing is loaded elsewhere.
        self._chosen: tuple[_Variable, ...] = ()
        self._loads: dict[Value, list[Index]] = {}
        self._before: list[str] = []
        self._inside: list[str] = []
        self._after: list[str] = []
        counters = [indices.counting(*each) for each in self._extents.items()]
        self._of_element = indices.combined(counters, indices.row_major(space))
        self._of_row = indices.combined(counters[:2], (space.rows, 1))

        # Each is an array, and the element that its pointer points at.
        self.reads: dict[tuple[Value, int], str] = {}
        self.sums = [each for each in results if roles[each].role is Role.ACROSS_ROWS]
        self.writes = [each for each in results if each not in self.sums]
        # All loads come first, so that they overlap. Triton moves none past a store.
        stores = [self._store(number, each) for number, each in enumerate(self.writes)]
        for number, each in enumerate(self.sums):
            self._sum(number, each)
        self._inside += stores
        if len(self.reads) > _MOST_READS:
            raise Unfusable

    def text(self) -> str:
        parameters = [*self.reads.values()]
        parameters += [f"out{number}" for number in range(len(self.writes))]
        parameters += [f"parts{number}" for number in range(len(self.sums))]
        # With these as arguments, batches of other lengths mostly share the kernel.
        parameters += ["rows", "parts", "steps", "STAGES: tl.constexpr"]
        tiling, across = self._tiling, self._tiling.counts(self._space).columns
        steps = "steps" if self.sums else "1"
        first_row = f"(part * {steps} + step) * {tiling.rows}"
        lines = [
            "program = tl.program_id(0)",
            f"line = program // {across}",
            "block = line // parts",
            "part = line % parts" if self._space.blocks > 1 else "part = line",
            f"column = program % {across} * {tiling.columns}",
            f"column += tl.arange(0, {tiling.columns})[None, :]",
            *self._before,
            f"for step in tl.range({steps}, num_stages=STAGES):",
            f"    tile_rows = {first_row} + tl.arange(0, {tiling.rows})",
            "    row = tile_rows[:, None]",
            *(f"    {line}" for line in self._inside),
            *self._after,
        ]
        return f"({', '.join(parameters)}):\n" + "".join(f"    {x}\n" for x in lines)

    def can_overwrite(self) -> list[tuple[Value, Value]]:
        """Each is a result and an input. No thread can store an element before another loads it."""
        return [
            (result, array)
            for result in self.writes
            if self._roles[result].role is Role.LARGE
            for array, loads in self._loads.items()
            if (array.dtype, array.elements) == (result.dtype, result.elements)
            and loads == [self._of_element]
            and array in self._variable(result, self._of_element).arrays
        ]

    def _mask(self, counters: Collection[str], *conditions: str) -> str | None:
        columns, limits = self._space.columns, ["(row < rows)"] if "row" in counters else []
        if "column" in counters and columns % self._tiling.columns:
            limits.append(f"(column < {columns})")
        return " & ".join([*limits, *conditions]) or None

    def _offsets(self, index: Index) -> str:
        return f"(tl.zeros([1, 1], tl.int32) + {index.text(self._extents)})"

    def _store(self, number: int, value: Value) -> str:
        role, strides = self._roles[value].role, self._roles[value].strides
        index = self._of_row if role is Role.OF_ROWS else self._of_element
        if role is Role.TURNED:
            given = self._roles[value.operands[0]].strides
            index = indices.moved(index, value.sizes, given, strides)
        name, mask = self._variable(value, index).name, self._mask(index.counters)
        return f"tl.store(out{number} + {self._offsets(index)}, {name}, {mask})"

    def _tile(self, reduction: Value, terms: _Variable) -> str:
        """Its operand's tile in float32, with nothing past the array's end."""
        text = operations.widened(terms.name, reduction.dtype)
        if mask := self._mask(_COUNTERS if reduction in self.sums else ["column"]):
            neutral, _ = operations.REDUCTIONS[reduction.step.kind]
            text = f"tl.where({mask}, {text}, {operations.constant(neutral, torch.float32)})"
        return f"tl.broadcast_to({text}, {self._tiling.rows}, {self._tiling.columns})"

    def _sum(self, number: int, reduction: Value) -> None:
        neutral, join = operations.REDUCTIONS[reduction.step.kind]
        name, start = f"sum{number}", operations.constant(neutral, torch.float32)
        tile = f"{self._tiling.rows}, {self._tiling.columns}"
        self._before.append(f"{name} = tl.broadcast_to({start}, {tile})")
        terms = self._variable(reduction.operands[0], self._of_element)
        self._inside.append(f"{name} = {join}({name}, {self._tile(reduction, terms)})")
        pointers = f"parts{number} + line * {self._space.columns} + column"
        total = f"tl.reduce({name}, 0, {join}, keep_dims=True)"
        self._after.append(f"tl.store({pointers}, {total}, {self._mask(['column'])})")

    def _variable(self, value: Value, index: Index) -> _Variable:
        """Prints it, and all that it needs. Recursion could exhaust Python's stack."""
        open_work: list[tuple[_Key, _Work]] = []
        wanted: tuple[Value, Index] | None = value, index
        while True:
            if wanted:
                key = (*wanted, self._chosen) if wanted[0].number is None else (wanted[0],)
                answer: Any = self._variables.get(key)
                if answer is None:
                    open_work.append((key, self._compute(*wanted)))
            if not open_work:
                return answer
            try:
                wanted = open_work[-1][1].send(answer)
            except StopIteration as end:
                wanted, answer = None, end.value
                self._variables[open_work.pop()[0]] = answer

    def _assign(self, text: str, *operands: _Variable, counters: Iterable[str] = ()) -> _Variable:
        counters = frozenset(counters).union(*(each.counters for each in operands))
        arrays = frozenset[Value]().union(*(each.arrays for each in operands))
        count = len(self._before) + len(self._inside)
        if count > _MOST_LINES:
            raise Unfusable
        (self._inside if "row" in counters else self._before).append(f"v{count} = {text}")
        return _Variable(f"v{count}", counters, arrays)

    def _compute(self, value: Value, index: Index) -> _Work:
        if value.dtype not in operations.TYPES:
            raise Unfusable
        if value.number is not None:
            return self._assign(operations.constant(value.number, value.dtype))
        if value in self._inputs:
            return self._load(value, index)
        if value.opcode == "reduce":
            return self._reduce_rows(value, index, (yield value.operands[0], self._of_element))
        if value.opcode == "iota":
            along = self._by_dimension(value, index)[value.step.dimensions[0]]
            text = f"{self._offsets(along)}.to({operations.TYPES[value.dtype][1]})"
            return self._assign(text, counters=along.counters)
        if value.opcode in ("concatenate", "pad"):
            return (yield from self._choose_piece(value, index))
        operands = []
        for each in value.operands:
            operands.append((yield each, self._index_in(each, value, index)))
        if value.opcode in VIEWS or value.opcode in ("broadcast", "slice"):
            return operands[0]
        template = operations.template(value)
        if template is None:
            raise Unfusable
        pairs = zip(operands, value.operands, strict=True)
        text = template.format(*(operations.widened(own.name, each.dtype) for own, each in pairs))
        return self._assign(operations.narrowed(text, value.dtype), *operands)

    def _load(self, value: Value, index: Index) -> _Variable:
        # With the offset in the pointer, slices at other places share the kernel.
        pointer = self.reads.setdefault((value, index.offset), f"in{len(self.reads)}")
        self._loads.setdefault(value, []).append(index)
        index = index._replace(offset=0)
        if "column" in index.counters:
            chosen = [each.name for each in self._chosen if each.counters <= index.counters]
            mask = self._mask(index.counters, *chosen)
            text = f"tl.load({pointer} + {self._offsets(index)}, {mask})"
        elif "row" in index.counters:
            # As a tile, it would be loaded once for each of a thread's columns.
            offsets = index.text(self._extents).replace("row", "tile_rows")
            text = f"tl.load({pointer} + {offsets}, tile_rows < rows)[:, None]"
        else:
            text = f"tl.broadcast_to(tl.load({pointer} + {index.text(self._extents)}), 1, 1)"
        loaded = self._assign(text, counters=index.counters)
        return loaded._replace(arrays=frozenset([value]))

    def _choose_piece(self, value: Value, index: Index) -> _Work:
        pieces, places = pieces_of(value), self._by_dimension(value, index)
        assert pieces is not None
        sizes = len(pieces.values), value.operands[0].sizes[pieces.dimension]
        which, places[pieces.dimension] = indices.by_dimension(
            places[pieces.dimension], sizes, indices.row_major(sizes)
        )
        outer, result = self._chosen, None
        for number, piece in enumerate(pieces.values):
            is_chosen = self._assign(f"{self._offsets(which)} == {number}", counters=which.counters)
            self._chosen, strides = (*outer, is_chosen), self._roles[piece].strides
            own = yield piece, indices.combined(places, strides) if strides else Index()
            if result is not None:
                text = f"tl.where({is_chosen.name}, {own.name}, {result.name})"
                own = self._assign(text, is_chosen, own, result)
            result = own
        self._chosen = outer
        assert result is not None
        return result

    def _reduce_rows(self, value: Value, index: Index, terms: _Variable) -> _Variable:
        facts, space = self._roles[value], self._space
        is_own = facts.run == (1, space.columns) and value.elements == space.blocks * space.rows
        is_whole = self._tiling.columns >= space.columns and not self._chosen
        if not (is_own and is_whole and index == self._of_row):
            raise Unfusable
        neutral, join = operations.REDUCTIONS[value.step.kind]
        text = f"tl.reduce({self._tile(value, terms)}, 1, {join}, keep_dims=True)"
        first = value.operands[1].number
        if first is not None and first != neutral:
            text = f"{join}({text}, {operations.constant(first, torch.float32)})"
        return self._assign(operations.narrowed(text, value.dtype), counters=_COUNTERS[:2])

    def _by_dimension(self, value: Value, index: Index) -> list[Index]:
        return indices.by_dimension(index, value.sizes, self._roles[value].strides)

    def _index_in(self, operand: Value, value: Value, index: Index) -> Index:
        """Where the operand has the element that `value` has at `index`."""
        own, strides = self._roles[value].strides, self._roles[operand].strides
        dimensions = value.step.dimensions
        if operand.number is not None or operand.elements == 1:
            return Index()
        if value.opcode == "reshape":
            index = indices.moved(index, value.sizes, own, indices.row_major(value.sizes))
            return indices.moved(index, operand.sizes, indices.row_major(operand.sizes), strides)
        if value.opcode == "transpose":
            strides = tuple(strides[each] for each in dimensions)
        elif value.opcode == "broadcast":
            kept = dict(zip(dimensions, strides, strict=True))
            strides = tuple(kept.get(each, 0) for each in range(len(own)))
        elif value.opcode == "slice":
            slices = list(zip(value.step.instruction.slices, strides, strict=True))
            start = Index(offset=sum(each.start * stride for each, stride in slices))
            steps = [each.stride * stride for each, stride in slices]
            return indices.combined([*self._by_dimension(value, index), start], [*steps, 1])
        return indices.moved(index, value.sizes, own, strides)
