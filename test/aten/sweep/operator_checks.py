"""Runs an operator's calls on XLA, and says what is wrong with them."""

import collections
import dataclasses
import functools
import gc
import random

import known_differences
import operator_calls
import operator_rejections
import operator_variations
import torch
import torch_xla
from operator_outcomes import difference, on_cpu, outcome, summary
from torch.utils._pytree import tree_leaves

from torch_xla_triton.xla import graphs, xlac
from torch_xla_triton.xla.arrays import ELEMENT_TYPES

VARIATIONS = {
    "empty": operator_variations.emptied,
    "arguments": operator_variations.with_other_arguments,
    "tensors": operator_variations.with_other_tensors,
}
# "refused" are the calls for which PyTorch expects an error, and "invalid" are samples with
# other dtypes and shapes. "aten" are the calls of ATen's operators that the samples and their
# gradients come to, with other arguments.
INPUTS = ["samples", *operator_variations.FLOATS, *VARIATIONS, "refused", "invalid", "aten"]
# Most of ATen's operators are reached from many samples.
_CALLS_OF_AN_ATEN_OPERATOR = 2
_aten_calls = collections.Counter()


@dataclasses.dataclass
class Finding:
    operator: str
    dtype: str
    inputs: str
    # "crash", "failed sync", "hash", "XLA type", or one from `operator_outcomes.difference`.
    fault: str
    detail: str

    def __str__(self):
        return " | ".join(dataclasses.astuple(self))


def _on_xla(found):
    return [leaf for leaf in tree_leaves(found) if torch.is_tensor(leaf) and leaf.is_xla]


def _expected(call, announce):
    """The CPU goes first, so that a call on which PyTorch itself crashes is not held against us."""
    announce(None)
    is_undefined = known_differences.is_undefined(call)
    found = {"error": "undefined"} if is_undefined else on_cpu(outcome(call, "cpu"))
    announce(call)
    return found


def _trace(calls, announce):
    """Checks what can be seen without compiling."""
    programs = {}
    for call in calls:
        is_valid = "error" not in _expected(call, announce)
        tensors = _on_xla(outcome(call, "xla"))
        if not (tensors and is_valid):
            continue
        try:
            program = xlac.BINDINGS._get_xla_tensors_hlo(tensors)
        except Exception as error:
            yield "failed sync", f"{call}: {summary(error)}"
            continue
        first, its_program = programs.setdefault(graphs.hash_of(tensors), (call, program))
        if program != its_program:
            yield "hash", f"{call}: has the hash of {first}"
        for tensor in tensors:
            # A later operator would compute in that type.
            if (held := xlac.element_type(tensor)) != ELEMENT_TYPES[tensor.dtype].name:
                yield "XLA type", f"{call}: {tensor.dtype} is held as {held}"


def _read(found):
    """An error that the device has found is raised only here."""
    try:
        return on_cpu(found)
    except RuntimeError as error:
        return {"error": summary(error)}


def _compare(calls, announce):
    """All in one graph, unless that fails."""
    pairs = [(_expected(call, announce), outcome(call, "xla")) for call in calls]
    message = _sync()
    if message is None:
        for call, (theirs, ours) in zip(calls, pairs, strict=True):
            announce(None)
            if fault := difference(call, _read(ours), theirs):
                yield fault[0], f"{call}: {fault[1]}"
        return
    # A graph may fail where PyTorch raises, but only once.
    if len(calls) == 1 and ("error" not in pairs[0][0] or _sync()):
        yield "failed sync", f"{calls[0]}: {message}"
    del pairs
    gc.collect()
    for call in calls if len(calls) > 1 else ():
        yield from _compare([call], announce)


def _sync():
    """Gives the error's message, if there is one."""
    try:
        torch_xla.sync(wait=True)
    except Exception as error:
        return summary(error)
    return None


def _aten_variations(samples):
    """For each call of an ATen operator, that call and those with one other argument."""
    for sample in samples:
        for call in operator_calls.inner_calls(functools.partial(outcome, sample, "cpu")):
            key = call.operator, *(tensor.dtype for tensor in call.tensors()[:1])
            if "empty" in call.operator.name():  # Their results are not initialized.
                continue
            others = [*operator_variations.with_other_arguments(call)]
            if others and _aten_calls[key] < _CALLS_OF_AN_ATEN_OPERATOR:
                _aten_calls[key] += 1
                yield [call, *others]


def _largest(calls):
    return max(calls, key=lambda call: sum(min(each.numel(), 50) for each in call.tensors()))


def _faults(operator, samples, inputs, choose, announce):
    calls = [*samples, *operator_calls.other_forms(_largest(samples))]
    if inputs == "samples":
        after_tuples = [dataclasses.replace(call, form="after a tuple") for call in samples]
        yield from _trace([*calls, *after_tuples], announce)
    elif inputs == "refused":
        yield from operator_rejections.of_error_inputs(operator, announce)
        return
    elif inputs == "invalid":
        yield from operator_rejections.of_variations(_largest(samples[:3]), announce)
        return
    elif inputs == "aten":
        calls = []
        for alike in [*_aten_variations(samples)]:
            yield from _trace(alike, announce)
            calls += choose(alike, len(samples))
    elif inputs in VARIATIONS:
        varied = [each for call in calls for each in VARIATIONS[inputs](call)]
        varied = choose(varied, 6 * len(samples) + 6)
        yield from _trace([*samples, *varied], announce)
        calls = varied[: 2 * len(samples) + 2]
    else:
        calls = [operator_variations.with_values(call, inputs) for call in calls]
    yield from _compare(calls, announce)


def check(name, dtype, inputs, count, seed, announce):
    """Yields findings. In case the process ends, `announce` gets each call on XLA before it is
    made, and None before calls on the CPU.
    """

    def choose(calls, most):
        return random.Random(seed).sample(calls, min(most, len(calls)))

    announce(None)
    if inputs == "invalid" and dtype != "float32":
        return  # It changes the dtypes itself.
    operator = operator_calls.OPERATORS[name]
    if samples := operator_calls.samples(operator, getattr(torch, dtype), count, seed):
        for fault, detail in _faults(operator, samples, inputs, choose, announce):
            yield Finding(name, dtype, inputs, fault, detail)
