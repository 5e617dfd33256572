"""Checks that XLA raises for the calls that PyTorch rejects, and for no others."""

import re

import known_differences
import operator_calls
import torch
from operator_outcomes import on_cpu, summary

from torch_xla_triton.dispatch import argument_checks

# The CPU's kernel lacks something, or dislikes the values.
_NOT_THE_ARGUMENTS = re.compile(
    r"not implemented for '(Half|BFloat16)|ZeroDivision|out of (bounds|range) |INTERNAL ASSERT"
)


def _moved(call, device):
    """Unlike `Call.to`, keeps the strides, and which tensors share memory."""
    memories, copies = {}, {}

    def move(tensor):
        if tensor.layout != torch.strided or not tensor.numel():
            return tensor.detach().to(device, copy=True)
        storage = tensor.untyped_storage()
        if (key := (storage.data_ptr(), tensor.dtype)) not in memories:
            memories[key] = tensor.new_empty(0).set_(storage).to(device, copy=True)
        view = memories[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return copies.setdefault(id(tensor), view)

    call = call.map(move)
    if "device" in call.kwargs:
        call.kwargs["device"] = device
    return call


def _error(call, device, is_read=False):
    try:
        call = _moved(call, device)
        if call.form == "in place":
            results = call.operator.inplace_variant(*call.args, **call.kwargs)
        else:
            results = call()
        if is_read:
            on_cpu(results)
    except Exception as error:
        return error
    return None


def _with_one_tensor(call, change):
    for chosen in call.tensors():
        if (other := change(chosen)) is not None:
            yield call.map(lambda each, old=chosen, new=other: new if each is old else each)


def _invalid(call):
    """With another dtype or shape, which PyTorch may or may not take."""
    for dtype in torch.int64, torch.float64, torch.bool:
        yield from _with_one_tensor(call, lambda x, to=dtype: None if x.dtype == to else x.to(to))
    yield call.map(lambda x: x.long() if x.is_floating_point() else x)
    yield from _with_one_tensor(call, lambda x: torch.cat([x, x], -1) if x.dim() else None)
    yield from _with_one_tensor(call, lambda x: torch.stack([x, x]))
    if call.form != "plain":
        yield from _with_one_tensor(call, lambda x: x[:1].expand_as(x) if x.dim() else None)


def _judge(call, announce, is_read=False):
    announce(None)
    if known_differences.is_undefined(call):
        return
    theirs = _error(call, "cpu")
    announce(call)
    ours = _error(call, "xla", is_read)
    if theirs and not ours and (is_read or not _NOT_THE_ARGUMENTS.search(str(theirs))):
        yield "accepted", f"{call}: {summary(theirs)}"
    # The CPU sometimes writes to an `out` whose elements repeat, with an undefined result.
    if ours and not theirs and "more than one element" not in str(ours):
        with argument_checks.checking(False):
            if not _error(call, "xla"):
                yield "rejected", f"{call}: {summary(ours)}"
    if ours and theirs and is_read and repr(ours) != repr(theirs):
        yield "error", f"{call}: {summary(repr(ours))}, not {summary(repr(theirs))}"


def of_error_inputs(operator, announce):
    """The calls for which PyTorch's tests expect an error. Some are only found on the device."""
    for call in operator_calls.refused(operator):
        yield from _judge(call, announce, is_read=True)


def of_variations(sample, announce):
    """Nothing is compiled."""
    sample = sample.map(torch.detach)
    for call in sample, *operator_calls.other_forms(sample):
        for each in call, *_invalid(call):
            yield from _judge(each, announce)
