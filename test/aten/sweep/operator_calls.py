"""Calls of the operators in PyTorch's `op_db`, from its own samples."""

import dataclasses
import itertools
import random
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_xla_triton.xla import xlac

# Its import would start CUDA, which a forked worker then could not use.
with mock.patch("torch.cuda.is_available", lambda: False):
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.opinfo.core import BinaryUfuncInfo, ReductionOpInfo, UnaryUfuncInfo

OPERATORS = {operator.full_name: operator for operator in op_db}
PLACEMENT = ("layout", "device", "pin_memory", "memory_format", "generator")


@dataclasses.dataclass
class Call:
    operator: Any
    args: tuple
    kwargs: dict
    # "plain", "in place", "out" or "after a tuple".
    form: str = "plain"
    # Picks the results that have a gradient.
    differentiable: Any = None

    def tensors(self):
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if torch.is_tensor(leaf)]

    @property
    def is_elementwise(self):
        is_ufunc = isinstance(self.operator, UnaryUfuncInfo | BinaryUfuncInfo)
        return is_ufunc or torch.Tag.pointwise in getattr(self.operator, "tags", ())

    @property
    def is_reduction(self):
        return isinstance(self.operator, ReductionOpInfo)

    def map(self, function):
        args, kwargs = tree_map_only(torch.Tensor, function, (self.args, self.kwargs))
        return dataclasses.replace(self, args=args, kwargs=kwargs)

    def to(self, device, dtypes=None):
        def move(tensor):
            dtype = (dtypes or {}).get(tensor.dtype, tensor.dtype)
            moved = tensor.detach().to(device, dtype, copy=True)
            return moved.requires_grad_(tensor.requires_grad)

        call = self.map(move)
        if "device" in call.kwargs:
            call.kwargs["device"] = device
        return call

    def __call__(self):
        if self.form == "after a tuple":
            return dataclasses.replace(self.map(_from_a_tuple), form="plain")()
        if self.form == "in place":
            written = self.args[0].clone()
            self.operator.inplace_variant(written, *self.args[1:], **self.kwargs)
            return written
        result = self.operator(*self.args, **self.kwargs)
        return self.kwargs["out"] if self.form == "out" else result

    def __str__(self):
        shown = self.map(lambda tensor: f"{str(tensor.dtype)[6:]}{list(tensor.shape)}")
        named = (f"{name}={value}" for name, value in shown.kwargs.items())
        name = "" if hasattr(self.operator, "full_name") else self.operator
        arguments = ", ".join([*map(str, shown.args), *named]).replace("'", "")
        return f"{name}({arguments[:240]}) {self.form}"


def _from_a_tuple(tensor):
    """As one of several results of a node, which torch_xla gives the shape of a tuple."""
    return xlac.behind_barrier([tensor, tensor])[1] if tensor.is_xla else tensor.detach()


def _call_of(operator, sample):
    return Call(
        operator, (sample.input, *sample.args), dict(sample.kwargs), "plain",
        sample.output_process_fn_grad,
    )  # fmt: skip


def samples(operator, dtype, count, seed):
    """PyTorch's own, chosen so that they differ in as many ways as they can."""
    if dtype not in operator.dtypes or dtype not in operator.dtypesIfCUDA:
        return []
    has_gradient = operator.supports_autograd and dtype in operator.backward_dtypes
    torch.manual_seed(seed)
    has_gradient = has_gradient and (dtype.is_floating_point or dtype.is_complex)
    found = operator.sample_inputs("cpu", dtype, requires_grad=has_gradient, set_seed=False)
    calls = [_call_of(operator, sample) for sample in itertools.islice(found, 400)]
    calls = [call for call in calls if all(map(_is_small_and_dense, call.tensors()))]
    random.Random(f"{seed} {dtype}").shuffle(calls)
    unseen = [(call, _traits(call)) for call in calls]
    chosen = []
    while unseen and len(chosen) < count:
        call, traits = unseen.pop(max(range(len(unseen)), key=lambda i: len(unseen[i][1])))
        chosen.append(call)
        unseen = [(other, theirs - traits) for other, theirs in unseen]
    return chosen


def _is_small_and_dense(tensor):
    return tensor.layout == torch.strided and tensor.numel() <= 1 << 16


def _traits(call):
    shown = call.map(lambda tensor: (min(tensor.dim(), 3), min(tensor.numel(), 2)))
    return {(name, str(value)) for name, value in (*enumerate(shown.args), *shown.kwargs.items())}


def refused(operator):
    """The calls for which PyTorch's tests expect an error."""
    if operator.error_inputs_func is None:
        return []
    return [_call_of(operator, each.sample_input) for each in operator.error_inputs("cpu")]


def other_forms(call):
    """With no gradient, in place, and with `out=`."""
    if any(tensor.requires_grad for tensor in call.tensors()):
        yield (call := call.map(torch.detach))
    if call.operator.inplace_variant and torch.is_tensor(call.args[0]):
        yield dataclasses.replace(call, form="in place")
    if call.operator.supports_out:
        try:
            out = tree_map_only(torch.Tensor, torch.ones_like, call.to("cpu")())
        except Exception:
            return
        out = tuple(out) if isinstance(out, tuple) else out
        yield dataclasses.replace(call, kwargs=call.kwargs | {"out": out}, form="out")


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        for argument in operator._schema.arguments[len(args) :]:
            if argument.has_default_value() and argument.name not in PLACEMENT:
                kwargs.setdefault(argument.name, argument.default_value)
        call = Call(operator, args, kwargs)
        if all(map(_is_small_and_dense, call.tensors())):
            self.calls.append(call.map(lambda tensor: tensor.detach().clone()))
        return operator(*args, **kwargs)


def inner_calls(function):
    """The calls of ATen's operators that `function` makes, with their default arguments too."""
    with _Recorder() as recorder:
        function()
    return recorder.calls
