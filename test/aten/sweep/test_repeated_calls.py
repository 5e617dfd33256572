"""On PyTorch's samples, repeating a call builds the same program as tracing it does."""

import contextlib
import re

import operator_calls
import pytest
import torch
from support import counter, pending_hlo
from torch.utils._pytree import tree_leaves

from torch_xla_triton import _tensors
from torch_xla_triton.xla import graphs

QUICK = [
    "add",
    "_softmax_backward_data",
    "cat",
    "clamp",
    "nn.functional.gelu",
    "pow",
    "where",
    "sum",
]
DTYPES = (torch.float32, torch.bfloat16, torch.int64, torch.bool)
pytestmark = pytest.mark.filterwarnings("ignore")


OPERATORS = [
    pytest.param(operator, id=name, marks=() if name in QUICK else pytest.mark.sweep)
    for name, operator in operator_calls.OPERATORS.items()
]


@contextlib.contextmanager
def tracing_in_full():
    _tensors.allow_repeats(False)
    try:
        yield
    finally:
        _tensors.allow_repeats(True)


def unknown(tensor):
    """The host knows an uploaded integer, and no call on known values is repeated."""
    if tensor.is_floating_point() or tensor.is_complex() or not tensor.is_xla:
        return tensor
    return tensor.double().to(tensor.dtype)


def program(call):
    """The layouts and HLO of the results and gradients, or else the type of the error."""
    try:
        torch.manual_seed(0)
        _tensors.forget_positions()
        with graphs.tracing_only():
            call = call.to("xla").map(unknown)
            results = [
                each for each in tree_leaves(call()) if torch.is_tensor(each) and each.is_xla
            ]
            if ends := [each for each in results if each.requires_grad]:
                sources = [each for each in call.tensors() if each.requires_grad]
                grads = torch.autograd.grad(ends, sources, ends, allow_unused=True)
                results += [grad for grad in grads if grad is not None]
            layouts = [(r.dtype, r.shape, r.stride(), r.is_contiguous()) for r in results]
            return layouts, results and re.sub(r", metadata={.*?}", "", pending_hlo(*results))
    except Exception as error:
        return type(error)


@pytest.mark.parametrize("operator", OPERATORS)
def test_repeats_build_the_same_program(operator):
    calls = [call for dtype in DTYPES for call in operator_calls.samples(operator, dtype, 4, 0)]
    calls += [form for call in calls for form in operator_calls.other_forms(call)]
    with tracing_in_full():
        expected = [program(call) for call in calls]
    before = counter("TritonRepeatedOperators")
    for _ in range(3):
        for call, wanted in zip(calls, expected, strict=True):
            assert program(call) == wanted, call
    assert counter("TritonRepeatedOperators") > before or operator.full_name not in QUICK
