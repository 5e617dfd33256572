"""Follows a kernel's IR, and lists its loads and stores with their addresses.

An operation that has no rule here gives unknown values. If it has to do with a pointer, or could
reach memory in another way, nothing is proved of the kernel.
"""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from torch_xla_triton.kernel.footprint import sums, ttir, values
from torch_xla_triton.kernel.footprint.sums import Lane, ProgramId, Programs, Sum
from torch_xla_triton.kernel.footprint.ttir import Block, Operation, Unproved
from torch_xla_triton.kernel.footprint.values import Condition, Facts, Pointer, Value

# Where the mask is among the operands, if there is one.
_MEMORY = {"tt.load": 1, "tt.store": 2, "tt.atomic_rmw": 2, "tt.atomic_cas": 3}
# A term names the axes that it varies along, so these leave it as it is.
_SPREADS = ("tt.splat", "tt.broadcast")
_POINTEE = re.compile(r"!tt\.ptr<[a-z]+(\d+)\w*(?:, \d+)?>")
_LABEL = re.compile(r"\^\w+")


class Access(NamedTuple):
    pointer: Pointer
    writes: bool
    # What holds in every lane that makes the access.
    facts: Facts

    def stays_within(self, programs: Programs, start: int, stop: int) -> bool:
        """`start` and `stop` are in bytes from the address that the kernel was given."""
        first, facts = self.pointer.byte_offset, self.facts
        return programs.rule_out(facts) or (
            programs.prove(first * -1 + start, facts)
            and programs.prove(first + self.pointer.item_bytes - stop, facts)
        )


def find(text: str, grid: Sequence[int], scalars: Sequence[int | None]) -> list[Access]:
    """`scalars` has the bits of each parameter that is no pointer, or None if they may change."""
    function = ttir.entry_function(text)
    declared = re.findall(r"%[^:]+: (\S+?(?:, \d+>)?)[ ,)]", function.text)
    pointers = [type for type in declared if type.startswith("!tt.ptr")]
    if len(declared) != len(function.operands) or len(declared) != len(pointers) + len(scalars):
        raise Unproved("takes parameters of an unknown kind")

    walk, bits, count = _Walk(grid), iter(scalars), 0
    for name, type in zip(function.operands, declared, strict=True):
        if type in pointers:
            walk.values[name] = Pointer(count, Sum(0), _item_bytes(type))
            count += 1
        else:
            walk.values[name] = _scalar(next(bits), type)
    walk.region(function.regions[0], ())
    return walk.accesses


def promises_alignment(text: str) -> bool:
    """Whether it has `tl.multiple_of` on a pointer."""
    lines = (line for line in text.splitlines() if "tt.func" not in line)
    return any("tt.divisibility" in line and "!tt.ptr" in line for line in lines)


def _scalar(bits: int | None, type: str) -> Value:
    if bits is None or not re.fullmatch(r"i\d+", type):
        return None
    if type == "i1":
        return values.TRUE if bits & 1 else values.TRUE.negated()
    return Sum(values.signed(bits, int(type[1:])))


def _item_bytes(text: str) -> int:
    """Of the last pointer type in `text`."""
    widths = _POINTEE.findall(text)
    if len(widths) != text.count("!tt.ptr") or not widths:
        raise Unproved("has a pointer to something other than numbers")
    return max(1, int(widths[-1]) // 8)


def _given(condition: Value, facts: Facts, holds: bool = True) -> Facts:
    """The innermost facts come first, since a proof uses them in that order."""
    if not isinstance(condition, Condition):
        return facts
    found = condition.if_true if holds else condition.if_false
    return (*(each for fact in found for each in sums.consequences(fact)), *facts)


class _Walk:
    def __init__(self, grid: Sequence[int]) -> None:
        self._grid = grid
        self._math = values.Arithmetic(Programs([(0, size - 1) for size in grid]))
        self.values: dict[str, Value] = {}
        self.accesses: list[Access] = []

    def region(self, blocks: list[Block], facts: Facts, given: Sequence[Value] = ()) -> list[Value]:
        """Returns what it yields. `given` are the first block's arguments, if they are known."""
        branches = [op for block in blocks for op in block.operations if op.name.startswith("cf.")]
        ways_in = Counter(label for op in branches for label in _LABEL.findall(op.text))
        facts_at: dict[str, Facts] = {}
        yielded: list[Value] = []
        for block in blocks:
            self.values |= dict.fromkeys(block.arguments)
            if block is blocks[0]:
                self.values |= zip(block.arguments, given, strict=False)
            here = facts_at.get(block.label, facts)
            for op in block.operations:
                if op.name in ("scf.yield", "scf.condition"):
                    yielded = self._read(op.operands)
                    continue
                self.values |= zip(op.results, self._results(op, here), strict=True)
                if op.name in ("cf.br", "cf.cond_br"):
                    [condition] = self._read(op.operands[:1]) if "cond" in op.name else [None]
                    for label, holds in zip(_LABEL.findall(op.text), (True, False), strict=False):
                        if ways_in[label] == 1:
                            facts_at[label] = _given(condition, here, holds)
        return yielded

    def _read(self, names: Sequence[str]) -> list[Value]:
        if any(name not in self.values for name in names):
            raise Unproved("has IR in an unknown form")
        return [self.values[name] for name in names]

    def _results(self, op: Operation, facts: Facts) -> Sequence[Value]:
        if op.name == "scf.for":
            return self._for(op, facts)
        if op.name == "scf.while":
            return self._while(op, facts)
        operands = self._read(op.operands)
        if op.name == "scf.if":
            return self._if(op, operands[0], facts)
        if op.name in _MEMORY:
            self._access(op, operands, facts)
            # A loaded index gets a name, so that a mask can bound it.
            if op.results and (pointee := re.search(r"!tt\.ptr<i(8|16|32|64)>", op.text)):
                return [self._math.unknown(int(pointee[1]))]
        elif len(op.results) == 1 and (value := self._value(op, operands)) is not None:
            return [value]
        else:
            _check_harmless(op, operands)
            for region in op.regions:
                self.region(region, facts)
        return [None] * len(op.results)

    def _access(self, op: Operation, operands: list[Value], facts: Facts) -> None:
        pointer, *others = operands
        if not isinstance(pointer, Pointer) or any(isinstance(each, Pointer) for each in others):
            raise Unproved("keeps pointers in memory")
        mask = next(iter(operands[_MEMORY[op.name] :]), None)
        self.accesses.append(Access(pointer, op.name != "tt.load", _given(mask, facts)))

    def _value(self, op: Operation, operands: list[Value]) -> Value:
        first = next(iter(operands), None)
        if op.name in _SPREADS:
            return first
        if op.name == "tt.expand_dims":
            new, rank = op.attribute("axis"), len(re.findall(r"\dx", op.text.partition("->")[0]))
            return values.moved(first, tuple(axis + (axis >= new) for axis in range(rank)))
        if op.name == "tt.trans" and (listed := re.search(r"array<i32: ([\d, ]+)>", op.text)):
            order = [*map(int, listed[1].split(","))]
            return values.moved(first, tuple(map(order.index, range(len(order)))))
        if op.name == "tt.reshape":
            return self._math.forgotten(first)
        if op.name == "tt.make_range":
            start, end = op.attribute("start"), op.attribute("end")
            return Sum.of(Lane(0, end - start)) + start if end - start > 1 else Sum(start)
        if op.name in ("tt.get_program_id", "tt.get_num_programs"):
            axis = "xyz".index(op.text.split()[0])
            return Sum(self._grid[axis]) if "num" in op.name else Sum.of(ProgramId(axis))
        if op.name == "tt.addptr" and isinstance(first, Pointer) and op.width:
            step = self._math.exact(operands[1], op.width) * first.item_bytes
            return first._replace(byte_offset=first.byte_offset + step)
        if op.name == "tt.bitcast" and isinstance(first, Pointer):
            return first._replace(item_bytes=_item_bytes(op.text))
        if op.name == "arith.select":
            return self._chosen(*operands)
        if op.name.startswith("arith.") and op.width:
            return self._integer(op.name.removeprefix("arith."), op.text, operands, op.width)
        if op.name == "arith.constant" and op.text.strip() in ("true", "false"):
            return _scalar(op.text.strip() == "true", "i1")
        return None

    def _integer(self, name: str, text: str, operands: list[Value], width: int) -> Value:
        if name == "constant":
            found = re.match(r" (?:dense<)?(-?\d+|true|false)>? :", text)
            if found is None:
                return None
            words = {"true": 1, "false": 0}
            return _scalar(words[found[1]] if found[1] in words else int(found[1]), f"i{width}")
        if width == 1:
            return values.logic(name, *operands) if len(operands) == 2 else None
        if name == "trunci":
            return operands[0]
        if name in ("extsi", "extui") and (source := re.search(r"[ x]i(\d+)>? to ", text)):
            value = self._math.exact(operands[0], int(source[1]))
            return value if name == "extsi" or self._math.are_natural(value) else None
        if len(operands) != 2:
            return None
        if name == "cmpi":
            return self._math.compare(text.split(",")[0].strip(), operands[0], operands[1], width)
        return self._math.binary(name, operands[0], operands[1], width)

    def _chosen(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        if self._math.grid.rule_out(_given(condition, ())):
            return if_false
        if self._math.grid.rule_out(_given(condition, (), holds=False)):
            return if_true
        return self._math.either(if_true, if_false)

    def _if(self, op: Operation, condition: Value, facts: Facts) -> list[Value]:
        sides = [
            self.region(region, _given(condition, facts, holds))
            for region, holds in zip(op.regions, (True, False), strict=False)
        ]
        return [self._chosen(condition, *pair) for pair in zip(*sides, strict=True)]

    def _for(self, op: Operation, facts: Facts) -> list[Value]:
        counter, *limits = op.operands[:4]
        carried, initial = op.operands[4::2], self._read(op.operands[5::2])
        rounds, count, within = self._rounds(op, *self._read(limits))

        def body(inputs: Sequence[Value]) -> list[Value]:
            self.values |= zip([counter, *carried], [count, *inputs], strict=True)
            return self.region(op.regions[0], _given(Condition(within), facts))

        # A first pass, on unknown values, finds those that grow by a constant in each round.
        inputs, known = [*map(self._math.forgotten, initial)], len(self.accesses)
        outputs = body(inputs)
        steps = [_growth(*pair) for pair in zip(inputs, outputs, strict=True)]
        if any(step is not None for step in steps):
            del self.accesses[known:]
            for index, (start, step) in enumerate(zip(initial, steps, strict=True)):
                if step is not None:
                    inputs[index] = _advanced(start, rounds * step)
            body(inputs)
        return [*map(self._math.forgotten, initial)]

    def _rounds(self, op: Operation, *limits: Value) -> tuple[Sum, Value, Facts]:
        """How many rounds have gone before this one, the loop's counter, and what holds of it."""
        width = op.width if re.search(r" : i\d+ \{$", op.text) else None
        if width is None or op.text.startswith(" unsigned"):
            return self._math.counter(1 << 64), None, ()
        start, stop, step = (self._math.exact(limit, width) for limit in limits)
        may_wrap = self._math.grid.bounds(stop + step)[1] > 1 << width - 1
        if step.terms or step.constant <= 0 or may_wrap:
            return self._math.counter(1 << 64), None, ()
        room = min(-self._math.grid.bounds(f)[0] for f in sums.consequences(start - stop + 1))
        rounds = self._math.counter(max(0, room // step.constant))
        count = start + rounds * step.constant
        return rounds, count, (count - stop + 1,)

    def _while(self, op: Operation, facts: Facts) -> list[Value]:
        inputs = [*map(self._math.forgotten, self._read(op.operands[1::2]))]
        self.values |= zip(op.operands[::2], inputs, strict=True)
        condition, *passed = self.region(op.regions[0], facts)
        outputs = self.region(op.regions[1], _given(condition, facts), passed)
        for before, after in zip(inputs, outputs, strict=True):
            _growth(before, after)  # For its check of pointers.
        return [*map(self._math.forgotten, passed)]


def _growth(before: Value, after: Value) -> int | None:
    """By how much one round of a loop changes a value, if that is a constant."""
    if isinstance(before, Pointer) or isinstance(after, Pointer):
        before, after = (each.byte_offset for each in values.same_argument(before, after))
    if isinstance(before, Sum) and isinstance(after, Sum) and before.terms == after.terms:
        return after.constant - before.constant
    return None


def _advanced(value: Value, by: Sum) -> Value:
    if isinstance(value, Pointer):
        return value._replace(byte_offset=value.byte_offset + by)
    return value + by if isinstance(value, Sum) else None


def _check_harmless(op: Operation, operands: Sequence[Value]) -> None:
    if op.name == "tt.call":
        raise Unproved("calls a function that is not inlined")
    if "pure = false" in op.text or ("asm" in op.name and "[" in op.strings[0]):
        raise Unproved("has assembly or an external function that may reach memory")
    has_pointer = any(isinstance(each, Pointer) for each in operands)
    if has_pointer or "!tt.ptr" in op.text or "tensordesc" in op.text:
        raise Unproved(f"uses a pointer in {op.name}")
