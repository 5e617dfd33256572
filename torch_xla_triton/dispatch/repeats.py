"""Spares an operator its layers and torch_xla's kernel, when it has had the same call before.

Note [Repeated operators]

A model repeats its layers, and a loop its steps. So most calls differ from an earlier one only in
the values of their tensors, and add the same nodes to the lazy graph.

1. A call's *key* has the operator, its numbers, its tensors' sizes, strides and types, which of
   them are one value, and the modes. See csrc/torch/repeats.h.
2. The second call with a key is watched. Its nodes, from its results back to its operands, become
   its *trace*, with each result's layout. See csrc/torch/traces.h.
3. Later calls copy those nodes, and point the copies at their own operands. A copy has the class,
   attributes and hash that torch_xla would have given it, so the graph is the same whether or not
   a call was repeated. See csrc/torch/patterns.h.

That is right only for a call whose nodes follow from its key. So the operator has to be pointwise,
listed here, or one of ops/. A call still gets no trace if it uses a tensor that is not among its
arguments, such as the random state. Nor does it if it reads or uploads a value, launches a kernel
outside a node, makes a check, or asks whether a position moves. A layer that depends on any other
state has to call `_tensors.note_unrepeatable`.
"""

import functools
from typing import Any

import torch

from torch_xla_triton import _tensors
from torch_xla_triton.dispatch import kernels, registry
from torch_xla_triton.dispatch.stages import Stage
from torch_xla_triton.patching import Function, at_init, patch
from torch_xla_triton.xla import xlac

_BESIDES_POINTWISE = """
    _to_copy cat stack constant_pad_nd flip repeat roll tril triu where.self
    mm bmm addmm baddbmm convolution convolution_backward
    sum sum.dim_IntList mean mean.dim amax amin var.correction var_mean.correction
    linalg_vector_norm cumsum max.dim min.dim argmax topk sort.stable
    _softmax _log_softmax _safe_softmax _softmax_backward_data _log_softmax_backward_data
    elu_backward glu glu_backward hardswish hardswish_backward hardsigmoid_backward
    hardtanh_backward leaky_relu leaky_relu_backward softplus_backward
    native_layer_norm native_layer_norm_backward native_group_norm native_group_norm_backward
    native_batch_norm native_batch_norm_backward
    avg_pool2d avg_pool2d_backward _adaptive_avg_pool2d _adaptive_avg_pool2d_backward
    max_pool2d_with_indices max_pool2d_with_indices_backward
    view_copy permute_copy expand_copy slice_copy.Tensor select_copy.int slice_scatter
    select_scatter
"""
# A layer above autograd takes these apart, but a backward pass rarely needs their gradients.
_REWRITTEN = "silu_backward mish_backward"
# Layers at these stages choose by more than a call's key.
_CHOOSING = (Stage.ROUTE, Stage.ASSERT, Stage.ACCELERATE)

_own_operators: list[str] = []
# What torch_xla is doing that has to see each new node or value.
_watchers: set[str] = set()


def add_own_operator(operator: Any) -> None:
    """For an operator of ours, whose results have to follow from its arguments and the modes."""
    schema = operator._schema
    gives_list = [str(result.type) for result in schema.returns] == ["List[Tensor]"]
    if _gives_new_tensors(schema) or (gives_list and not schema.is_mutable):
        _own_operators.append(operator.name())


@registry.sweep(Stage.REPEAT)
def _repeat_calls() -> None:
    """Tracing a call again would give the same nodes. See Note [Repeated operators]."""
    listed = _BESIDES_POINTWISE.split()
    for name, schema in kernels.basic_operators():
        is_wanted = name in listed or (_is_pointwise(schema) and _gives_new_tensors(schema))
        if is_wanted and not any(name in registry.declared(stage) for stage in _CHOOSING):
            _tensors.repeat_calls(name, "Functionalize")
            # An operator that writes in place gets here, and so do those that layers call.
            _tensors.repeat_calls(name, "XLA")
    for name in [*_REWRITTEN.split(), *_own_operators]:
        _tensors.repeat_calls(name, "AutogradXLA")
    for name in _own_operators:
        _tensors.repeat_calls(name, "Functionalize")


@registry.sweep(Stage.REPEAT)
def _skip_meta_runs() -> None:
    """Functionalization would check each equal call again, often in Python."""
    for name, schema in kernels.basic_operators():
        first = schema.arguments[0].alias_info if schema.arguments else None
        is_in_place = first and first.is_write and len(schema.returns) == 1
        if is_in_place and _is_pointwise(schema) and kernels.has_kernel(name, "Meta"):
            _tensors.skip_repeated_meta_runs(name)


def _is_pointwise(schema: Any) -> bool:
    tags = torch._C._get_operation_overload(schema.name, schema.overload_name)[2]
    return torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags


def _gives_new_tensors(schema: Any) -> bool:
    are_new = (str(result.type) == "Tensor" and not result.alias_info for result in schema.returns)
    return bool(schema.returns) and not schema.is_mutable and all(are_new)


def _note_watcher(name: str, is_watching: bool) -> None:
    (_watchers.add if is_watching else _watchers.discard)(name)
    _tensors.allow_repeats(not _watchers)


@at_init()
def _prepare() -> None:
    """A repeated call has to know which numbers torch_xla uploads for it."""
    _tensors.prepare_repeats(xlac.BINDINGS.__file__)
    _note_watcher("eager mode", xlac.BINDINGS._get_use_eager_mode())


@patch(xlac.BINDINGS, "_set_use_eager_mode")
def _follow_eager_mode(change: Function) -> Function:
    """Eager mode runs each value as torch_xla makes it, and would miss those of a repeated call."""

    def wrapper(is_eager: bool) -> None:
        change(is_eager)
        _note_watcher("eager mode", is_eager)

    return wrapper


def _follow_session(binding: Function, starts: bool) -> Function:
    """`max_different_graphs` compares the nodes that torch_xla makes, and would miss copies."""

    def wrapper(*args: Any) -> None:
        _note_watcher("max_different_graphs", starts)
        binding(*args)

    return wrapper


for _event in ("start", "end"):
    patch(xlac.BINDINGS, f"_dynamic_shape_detector_{_event}_session")(
        functools.partial(_follow_session, starts=_event == "start")
    )
