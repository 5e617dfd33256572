"""torch_xla 2.9 gives different graphs one hash, and then runs the one that it compiled first.

The hash covers the operators and their inputs' shapes, but not which input each one reads. So after
`(a - b) * a`, the graph of `(a - b) * b` gives `(b - a) * b`. Nor does it cover the shapes of some
random draws, or the factors of a loss scale.

Some nodes leave arguments out of their own hash, such as the configuration of a custom call. They
are made inside `hashing`, unless their operator has another kernel here, as `celu` has. The sweep
in test/aten/sweep looks for more.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_map

from torch_xla_triton import _tensors
from torch_xla_triton.patching import Function, at_init, patch
from torch_xla_triton.xla import xlac

# The kind of node that each of these bindings makes.
INCOMPLETE_NODES = {
    "_xla_custom_call": "xla::custom_call",
    "_xla_tpu_custom_call": "xla::tpu_custom_call",
    "_xla_quantize_tensor": "xla::quantize_tensor",
    "_xla_dequantize_tensor": "xla::dequantize_tensor",
    "_xla_all_gather": "xla::all_gather",
    "_xla_reduce_scatter": "xla::reduce_scatter",
}


@at_init()
def _allow_salts() -> None:
    """Some nodes leave arguments out of their hash, so `hashing` needs a way to add to it."""
    _tensors.allow_salted_nodes(xlac.BINDINGS.__file__)


@contextlib.contextmanager
def hashing(kind: str, settings: Any) -> Iterator[None]:
    """The hash of each node of this kind that is made inside covers `repr(settings)`."""
    _tensors.salt_node_hashes(kind, repr(settings))
    try:
        yield
    finally:
        _tensors.salt_node_hashes(kind, None)


def hash_arguments(binding: Function, kind: str) -> Function:
    """The node's hash leaves out arguments, so a call with others would run the wrong graph."""

    def setting(argument: Any) -> Any:
        return argument if isinstance(argument, int | float | str | torch.dtype) else None

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with hashing(kind, tree_map(setting, (args, kwargs))):
            return binding(*args, **kwargs)

    return wrapper


for _name, _kind in INCOMPLETE_NODES.items():
    patch(xlac.BINDINGS, _name)(functools.partial(hash_arguments, kind=_kind))
