"""Which result each updated tensor's buffer is given to."""

import re

import pytest

from torch_xla_triton.passes import donation
from torch_xla_triton.xla import proto

_F32 = 11


def array(size=4):
    return {"element_type": _F32, "dimensions": [size]}


def module(donors, steps, results, sizes=(4, 4, 4)):
    """Parameters have the ids from 0, and each step, an opcode with operands, takes the next."""
    instructions = [
        {"id": i, "opcode": "parameter", "parameter_number": i, "shape": array(size)}
        for i, size in enumerate(sizes)
    ]
    for opcode, *operands in [*steps, ("tuple", *results)]:
        instructions.append({"id": len(instructions), "opcode": opcode, "operand_ids": operands})
    return proto.Module(
        entry_computation_id=1,
        computations=[{"id": 1, "instructions": instructions, "root_id": len(instructions) - 1}],
        host_program_shape={
            "parameters": [array(size) for size in sizes],
            "result": {"tuple_shapes": [array() for _ in results]},
        },
        buffer_donor={"entries": [{"parameter_number": donor} for donor in donors]},
    )


def pairs(program):
    donation.pair_donors(program)
    entries = program.input_output_alias.entries
    paired = {entry.parameter_number: entry.output_shape_index[0] for entry in entries}
    return paired, [donor.parameter_number for donor in program.buffer_donor.entries]


def test_each_tensor_gets_its_own_new_value_whatever_the_order():
    # As in SGD: the momentum takes the gradient, and the weight takes the new momentum.
    steps = [("add", 1, 2), ("subtract", 0, 3)]
    assert pairs(module([0, 1], steps, [3, 4])) == ({1: 0, 0: 1}, [])
    assert pairs(module([0, 1], steps, [4, 3])) == ({0: 0, 1: 1}, [])


@pytest.mark.parametrize(("opcode", "sizes"), [("reverse", (4, 4, 4)), ("multiply", (1, 4, 4))])
def test_what_cannot_be_updated_in_place_is_left_to_xla(opcode, sizes):
    assert pairs(module([0, 1], [(opcode, 0), ("negate", 1)], [3, 4], sizes)) == ({1: 1}, [0])


def test_a_called_computation_may_end_in_any_tuple():
    program = module([0, 1], [("call", 0), ("get-tuple-element", 3), ("negate", 1)], [4, 5])
    *_, call, element, _, _ = program.computations[0].instructions
    call.called_computation_ids.append(2)
    call.shape.CopyFrom(program.host_program_shape.result)
    element.tuple_index = 1
    callee = {"id": 2, "instructions": [{"id": 9, "opcode": "sort"}], "root_id": 9}
    program.computations.insert(0, proto.Module(computations=[callee]).computations[0])
    assert pairs(program) == ({1: 1}, [0])


def test_an_optimizers_step_copies_no_parameter(run_program, tmp_path):
    source = """
        import torch_xla_triton, torch, torch_xla
        torch_xla_triton.init()
        layers = torch.nn.Sequential(*(torch.nn.Linear(24, 24, False) for _ in range(4))).to("xla")
        optimizer = torch.optim.AdamW(layers.parameters())
        for weight in layers.parameters():
            weight.grad = torch.randn(24, 24).to("xla")
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync(wait=True)
    """
    run_program(source, XLA_FLAGS=f"--xla_dump_to={tmp_path} --xla_dump_hlo_as_text")
    text = max((file.read_text() for file in tmp_path.glob("*after_optimizations.txt")), key=len)
    assert text.count("may-alias") == 12
    assert not re.search(r"f32\[24,24\]\S* copy\(", text)
