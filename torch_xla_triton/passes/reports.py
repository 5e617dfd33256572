"""Makes the records of a program's checks its last result. See Note [Checks].

A computation that has checks is replaced by one that gives a pair: its result, and its records in
the order of its instructions. A loop carries its records along, and keeps each check's first
failure. The checks of a loop's condition are left out.
"""

from typing import Any

import torch

from torch_xla_triton.xla import checks, proto, tiling
from torch_xla_triton.xla.building import Body, array

# csrc/torch/attempts.cc makes this constant the last result of a graph that may have checks.
_BLANK_REPORT = 0x5EC7C4EC
_NAME = "report"


class Layout:
    """Where each check's record is in a program's report."""

    def __init__(self, module: Any) -> None:
        self.computations = {each.id: each for each in module.computations}
        self._lengths: dict[int, int] = {}

    def callees(self, instruction: Any) -> list[Any]:
        """Those whose checks count."""
        ids = instruction.called_computation_ids
        count = {"call": 1, "while": 1, "conditional": len(ids)}.get(instruction.opcode, 0)
        return [self.computations[each] for each in ids[:count]]

    def length_of(self, computation: Any) -> int:
        if computation.id not in self._lengths:
            self._lengths[computation.id] = sum(map(self.length_in, computation.instructions))
        return self._lengths[computation.id]

    def length_in(self, instruction: Any) -> int:
        if instruction.called_computation_ids:
            return sum(map(self.length_of, self.callees(instruction)))
        return checks.RECORD_LENGTH if checks.is_mark(instruction) else 0


def length_of(module: Any) -> int:
    """Of the report of a program that has been through the pass."""
    signature = module.host_program_shape
    has_report = module.entry_computation_name.startswith(f"{_NAME}.")
    return signature.result.tuple_shapes[-1].dimensions[0] if has_report else 0


def gather_checks(module: Any) -> None:
    layout = Layout(module)
    entry = layout.computations[module.entry_computation_id]
    if not (layout.length_of(entry) and _ends_in_blank_report(entry, layout)):
        return
    rewriter = _Rewriter(module, layout)
    body, results, records = rewriter.copy_of(entry)
    if results.opcode == "tuple":
        by_id = {each.id: each for each in body.instructions}
        items = [by_id[each] for each in results.operand_ids[:-1]]
    else:
        items = [body.item(results, i) for i in range(len(results.shape.tuple_shapes) - 1)]
    body.tuple([*items, records])
    new = body.computation(_NAME)

    # torch_xla has chosen the layouts of the other results.
    module.host_program_shape.result.tuple_shapes[-1].CopyFrom(records.shape)
    module.entry_computation_id, module.entry_computation_name = new.id, new.name
    kept = proto.reached(new, layout.computations | {each.id: each for each in rewriter.added})
    ordered = [each for each in (*module.computations, *rewriter.added) if each.id in kept]
    del module.computations[:]
    module.computations.extend([*ordered, new])


def _ends_in_blank_report(computation: Any, layout: Layout) -> bool:
    by_id = {each.id: each for each in computation.instructions}
    root = by_id[computation.root_id]
    if root.opcode == "call":  # torch_xla wraps a graph that has thousands of parameters.
        return _ends_in_blank_report(layout.callees(root)[0], layout)
    return root.opcode == "tuple" and by_id[root.operand_ids[-1]].literal.s32s == [_BLANK_REPORT]


class _Rewriter:
    def __init__(self, module: Any, layout: Layout) -> None:
        self._layout, self._ids = layout, proto.new_ids(module)
        # Each comes after those that it calls.
        self.added: list[Any] = []
        self._with_records: dict[int, Any] = {}

    def _add(self, body: Body, name: str) -> Any:
        self.added.append(body.computation(name))
        return self.added[-1]

    def copy_of(self, computation: Any) -> tuple[Body, Any, Any]:
        """Its new body, with the instructions that give its result and its records."""
        body, records = Body(self._ids), []
        by_id = {each.id: each for each in computation.instructions}
        # Under SPMD, the values that each device computes for itself.
        local: set[int] = set()
        for each in computation.instructions:
            target = each.custom_call_target
            if target == tiling.TO_SHARDS or (
                local and target != tiling.FROM_SHARDS and not local.isdisjoint(each.operand_ids)
            ):
                local.add(each.id)
            if not self._layout.length_in(each):
                body.instructions.append(each)
                continue
            operands = [by_id[operand] for operand in each.operand_ids]
            if checks.is_mark(each):
                body.instructions.append(each)
                record = operands[0]
            else:
                record = getattr(self, f"_{each.opcode}")(body, each, operands)
                if each.HasField("sharding"):
                    body.instructions[-1].sharding.CopyFrom(each.sharding)
            records.append(_as_if_replicated(body, record) if each.id in local else record)
        return body, by_id[computation.root_id], _joined(body, records)

    def _paired(self, computation: Any) -> Any:
        if computation.id not in self._with_records:
            body, result, records = self.copy_of(computation)
            body.tuple([result, records])
            self._with_records[computation.id] = self._add(body, "checked")
        return self._with_records[computation.id]

    # Each of the next three gives the records, and ends with what takes the old instruction's id.

    def _call(self, body: Body, call: Any, operands: list[Any]) -> Any:
        pair = body.call(self._paired(self._layout.callees(call)[0]), *operands)
        return _unpacked(body, pair, call.id)

    def _conditional(self, body: Body, choice: Any, operands: list[Any]) -> Any:
        branches, wide = self._layout.callees(choice), []
        lengths = list(map(self._layout.length_of, branches))
        for position, branch in enumerate(branches):
            inner = Body(self._ids)
            argument = inner.parameter(operands[1 + position].shape)
            records = [inner.full(checks.PASSED, torch.int64, length) for length in lengths]
            if lengths[position]:
                pair = inner.call(self._paired(branch), argument)
                result, records[position] = inner.item(pair, 0), inner.item(pair, 1)
            else:
                result = inner.call(branch, argument)
            inner.tuple([result, _joined(inner, records)])
            wide.append(self._add(inner, "checked_branch"))
        shape, ids = wide[0].program_shape.result, [each.id for each in wide]
        pair = body.add("conditional", shape, *operands, called_computation_ids=ids)
        return _unpacked(body, pair, choice.id)

    def _while(self, body: Body, loop: Any, operands: list[Any]) -> Any:
        step, condition = (self._layout.computations[each] for each in loop.called_computation_ids)
        count, length = len(loop.shape.tuple_shapes), self._layout.length_of(step)

        def items(within: Body, state: Any) -> list[Any]:
            return [within.item(state, i) for i in range(count)] if count else [state]

        def without_records(within: Body, state: Any, **fields: Any) -> Any:
            if count:
                return within.tuple(items(within, state), **fields)
            return within.item(state, 0, **fields)

        blank = body.full(checks.PASSED, torch.int64, length)
        start = body.tuple([*items(body, operands[0]), blank])

        inner = Body(self._ids)
        state = inner.parameter(start.shape)
        pair = inner.call(self._paired(step), without_records(inner, state))
        old, new = inner.item(state, count or 1), inner.item(pair, 1)
        is_blank = inner.compare(old, "EQ", inner.full(checks.PASSED, torch.int64, length))
        first = inner.add("select", old.shape, is_blank, new, old)
        inner.tuple([*items(inner, inner.item(pair, 0)), first])
        ids = [self._add(inner, "checked_step").id]

        inner = Body(self._ids)
        inner.call(condition, without_records(inner, inner.parameter(start.shape)))
        ids.append(self._add(inner, "checked_condition").id)

        end = body.add("while", start.shape, start, called_computation_ids=ids)
        records = body.item(end, count or 1)
        without_records(body, end, id=loop.id)
        return records


def _unpacked(body: Body, pair: Any, result_id: int) -> Any:
    records = body.item(pair, 1)
    body.item(pair, 0, id=result_id)
    return records


def _joined(body: Body, records: list[Any]) -> Any:
    length = sum(each.shape.dimensions[0] for each in records)
    return body.add("concatenate", array(torch.int64, length), *records, dimensions=[0])


def _as_if_replicated(body: Body, records: Any) -> Any:
    """Each device keeps its own records, and the adapter reads them all."""
    return tiling.from_shards(body, records, records.shape, tiling.REPLICATED)
