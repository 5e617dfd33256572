"""Writes to slices, as XLA gets them and by their results."""

import pytest
import torch
import torch_xla
from support import assert_equal
from torch.nn import functional as F

from torch_xla_triton.passes import pipeline

S = slice


def updates_in(result):
    program = torch_xla._XLAC._get_xla_tensors_hlo_proto([result])
    module = pipeline.rewrite(program)
    opcodes = [each.opcode for part in module.computations for each in part.instructions]
    return opcodes.count("dynamic-update-slice")


@pytest.mark.parametrize(
    ("index", "updates"),
    [
        (S(3, 7), 1),
        (S(-2, None), 1),
        ((..., S(0, 2)), 1),
        ((S(30, 99), S(5, 6)), 2),
        (S(3, 8), 0),
        (S(3, 9, 2), 0),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_only_small_dense_slices_are_updated_in_place(index, updates, dtype):
    x = (torch.randn(32, 16) * 3).int().to(dtype)
    part = (torch.randn(x[index].shape) * 3).int().to(dtype)
    on_xla = x.to("xla")
    on_xla[index] = part.to("xla")
    x[index] = part
    assert updates_in(on_xla) == updates
    assert_equal(on_xla, x)


def in_chunks(x):
    before, out = x * 1, x * 2
    for start in range(0, 90, 7):
        out[start : start + 7] = out[start + 3 : start + 10].flip(0) + before[start]
    return out + before


@pytest.mark.parametrize("function", [in_chunks, torch.compile(in_chunks)])
def test_a_loop_that_reads_what_it_writes(function, fresh_compiler):
    x = torch.randint(-9, 9, (101, 300)).float().requires_grad_()
    on_xla = x.detach().to("xla").requires_grad_()
    actual, expected = function(on_xla), in_chunks(x)
    assert updates_in(actual) >= 13
    actual.backward(on_xla.detach())
    expected.backward(x.detach())
    torch_xla.sync()
    assert_equal(actual, expected)
    assert_equal(on_xla.grad, x.grad)


def test_a_copy_from_before_the_write_keeps_its_values():
    x = torch.randn(64, 8)
    on_xla = x.to("xla") * 1
    torch_xla.sync()
    kept = on_xla.clone()
    for step in range(3):
        on_xla[step : step + 2] += 1
        torch_xla.sync()
    assert_equal(kept, x)
    assert_equal(on_xla[4:], x[4:])
    assert_equal(on_xla[1], x[1] + 1 + 1)


@pytest.mark.parametrize(
    ("inside", "outside", "shift"),
    [([True, False], False, 0), ([True, True], True, 0), ([True, True], False, 1)],
)
def test_other_selections_are_left_alone(inside, outside, shift):
    def select(mask, part, whole):
        mask = F.pad(mask, (4 + shift, 26 - shift), value=outside)
        return torch.where(mask, F.pad(part, (4, 26)), whole)

    inputs = torch.tensor(inside), torch.randn(2), torch.randn(32)
    result = select(*(x.to("xla") for x in inputs))
    assert updates_in(result) == 0
    assert_equal(result, select(*inputs))
