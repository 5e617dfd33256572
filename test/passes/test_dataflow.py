"""Barriers in random graphs, against a plain search of the graph."""

import itertools
import random

import pytest

from torch_xla_triton.passes.dataflow import Barriers, Graph
from torch_xla_triton.xla import proto


def ancestors(operands, value):
    found, pending = {value}, [value]
    while pending:
        new = set(operands[pending.pop()]) - found
        found |= new
        pending += new
    return found


@pytest.mark.parametrize("seed", range(5))
def test_a_value_can_wait_unless_that_closes_a_circle(seed):
    rng = random.Random(seed)
    operands = {
        value: rng.sample(range(value), min(value, rng.randint(0, 2))) for value in range(80)
    }
    body = [{"id": key, "opcode": "add", "operand_ids": each} for key, each in operands.items()]
    [computation] = proto.Module(computations=[{"instructions": body}]).computations
    chosen = rng.sample(range(80), 30)
    barriers = Barriers(Graph(computation), chosen)
    for waiting in chosen:
        allowed = [value for value in operands if waiting not in ancestors(operands, value)]
        assert [value for value in operands if barriers.can_wait(waiting, value)] == allowed
        values = rng.sample(allowed, min(2, len(allowed)))
        barriers.wait(waiting, values)
        operands[waiting] = operands[waiting] + values

    rewritten = {}
    for instruction in barriers.instructions(itertools.count(80)):
        assert set(instruction.operand_ids) <= set(rewritten)
        rewritten[instruction.id] = instruction.operand_ids
    for user, each in enumerate(body):
        for operand in each["operand_ids"]:
            assert set(barriers.waits.get(operand, ())) <= ancestors(rewritten, user)
