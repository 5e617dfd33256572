"""Calls that differ from a given one in their values, shapes, dtypes or other arguments."""

import dataclasses
import math

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

FLOATS = {
    "special": [math.nan, math.inf, -math.inf, 0.0, -0.0],
    "extreme": [sign * size for sign in (1, -1) for size in (1e-20, 1e-6, 1e-3, 20, 100, 1e4, 1e9)],
    # These meet in ties and at corners.
    "round": [0, 0, 0, 1, -1, 0.5, 2.5, 3],
}
WORDS = [
    ("none", "tanh"),
    ("none", "mean", "sum"),
    ("sum", "prod", "mean", "amax", "amin"),
    ("add", "multiply"),
    ("floor", "trunc"),
    ("L", "U"),
    ("left", "right"),
]
# What an optional argument of ATen's may be in place of None, by its type.
INSTEAD_OF_NONE = {
    "int": [0, 1],
    "float": [0.25, 2.0],
    "number": [0.25, 2],
    "bool": [False, True],
    "str": ["floor", "trunc"],
    "ScalarType": [torch.float64, torch.int32],
    "List[int]": [[0], [-1]],
}


def _sprinkled(tensor, values, share):
    exact = torch.tensor(values, dtype=torch.float64 if tensor.is_floating_point() else None)
    choices = exact[torch.randint(len(values), tensor.shape)].to(tensor.dtype)
    mixed = torch.where(torch.rand(tensor.shape) < share, choices, tensor.detach())
    return mixed.requires_grad_(tensor.requires_grad)


def with_values(call, kind):
    """The same shapes, and so the same graph, on one of the kinds of `FLOATS`."""
    if kind == "extreme" and "polynomial" in call.operator.name:  # They loop up to their degree.
        return call
    share = 0.6 if call.is_elementwise or kind == "round" else 0.15
    # The integers of other operators may be indices, or say how large the result is.
    takes_any_integer = call.is_elementwise or call.is_reduction
    counts = call.operator.name.endswith(("bincount", "one_hot", "unravel_index"))

    def change(tensor):
        if tensor.is_floating_point():
            return _sprinkled(tensor, FLOATS[kind], share)
        if tensor.dtype in (torch.bool, torch.uint64) or tensor.is_complex():
            return tensor
        if kind == "extreme" and (takes_any_integer or (tensor is call.args[0] and not counts)):
            limits = torch.iinfo(tensor.dtype)
            return _sprinkled(tensor, [limits.max, limits.min + 1, limits.max // 3], share)
        return _sprinkled(tensor, [0, 1], share) if takes_any_integer else tensor

    return call.map(change)


def emptied(call):
    """With one of the sizes set to zero, in every tensor that has it."""
    for size in sorted({size for tensor in call.tensors() for size in tensor.shape} - {0}):

        def cut(tensor, size=size):
            kept = tuple(slice(0 if each == size else None) for each in tensor.shape)
            return tensor.detach()[kept].requires_grad_(tensor.requires_grad)

        yield call.map(cut)


def _with_one_changed(call, others_of):
    leaves, structure = tree_flatten((call.args, call.kwargs))
    for position, leaf in enumerate(leaves):
        for value in others_of(leaf):
            changed = [*leaves[:position], value, *leaves[position + 1 :]]
            args, kwargs = tree_unflatten(changed, structure)
            yield dataclasses.replace(call, args=args, kwargs=kwargs)


def _other_settings(value):
    others = []
    if isinstance(value, bool):
        others = [not value]
    elif isinstance(value, int):
        others = [value + 1, 0, -1, 2]
    elif isinstance(value, float):
        others = [value * 1.5 + 0.25, 0.0, -value - 0.5]
    elif isinstance(value, str):
        others = [word for words in WORDS if value in words for word in words]
    elif isinstance(value, torch.dtype):
        others = [torch.float32, torch.float64, torch.int32]
    return [other for other in dict.fromkeys(others) if other != value]


def with_other_arguments(call):
    """With one argument that is not a tensor changed."""
    yield from _with_one_changed(call, _other_settings)
    for argument in call.operator._schema.arguments if hasattr(call.operator, "_schema") else ():
        if call.kwargs.get(argument.name, ...) is None:
            for value in INSTEAD_OF_NONE.get(str(argument.real_type)[len("Optional[") : -1], ()):
                yield dataclasses.replace(call, kwargs=call.kwargs | {argument.name: value})


def _other_tensors(tensor):
    if not torch.is_tensor(tensor) or tensor.is_complex():
        return []
    values = tensor.detach()
    others = [values[None]]
    if tensor.dim():
        others += [torch.cat([values, values], -1), values[..., :1], values[:1]]
    if tensor.dim() and tensor.numel():
        others += [values[0], values.flatten()[0]]
    if tensor.is_floating_point():
        others += [values.half(), values.double()]
    others += [values.double().abs().to(dtype) for dtype in (torch.int32, torch.uint8, torch.bool)]
    others = [
        other.clone().requires_grad_(tensor.requires_grad and other.is_floating_point())
        for other in others
    ]
    return [*others, *values.flatten()[:1].tolist()]


def with_other_tensors(call):
    """With one tensor in another shape or dtype, or as a number."""
    return _with_one_changed(call, _other_tensors)
