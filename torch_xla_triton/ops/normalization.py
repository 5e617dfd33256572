"""torch_xla 2.9's batch and layer normalization lose their variance to rounding.

Both become XLA's BatchNormTraining, which takes E[x²] - E[x]² in the input's own type. PyTorch's
decompositions work in float32, around the mean.
"""

from collections.abc import Callable
from typing import Any

import torch

from torch_xla_triton import dispatch
from torch_xla_triton.dispatch import Stage, declare, decompose, override, take_standard_gradient
from torch_xla_triton.nodes import as_node
from torch_xla_triton.ops.batch_norm import train_in_one_pass
from torch_xla_triton.ops.row_major import in_rows
from torch_xla_triton.tensors import storage

declare(
    """_batch_norm_no_update _batch_norm_with_update native_batch_norm _native_batch_norm_legit
    _native_batch_norm_legit_functional _native_batch_norm_legit_no_training""",
    layout="like_input_format",
)
declare("layer_norm native_layer_norm", autocast="float32")
declare("batch_norm", autocast="nothing")
decompose("_weight_norm_interface", Stage.REWRITE, cause="Its gradient would run on the CPU.")
take_standard_gradient(
    "native_layer_norm",
    cause="torch_xla differentiates its batch norm, where other devices have an operator for this.",
)


def _in_rows(tensor: torch.Tensor) -> torch.Tensor:
    """XLA would lay out a whole residual stream to suit one sum over its batch."""
    return in_rows(tensor) if tensor.dim() > 2 else tensor


@override("native_layer_norm", Stage.IMPLEMENT, bare=True, layout="row_major")
@as_node
def _layer_norm(tensor: torch.Tensor, *args: Any) -> tuple[torch.Tensor, ...]:
    """torch_xla loses the variance to rounding."""
    return dispatch.decomposition("native_layer_norm")(_in_rows(tensor), *args)


@override("native_layer_norm_backward", Stage.IMPLEMENT, bare=True, layout="row_major")
@as_node
def _layer_norm_backward(grad: torch.Tensor, *args: Any) -> tuple[torch.Tensor | None, ...]:
    """torch_xla has no kernel for it."""
    return dispatch.decomposition("native_layer_norm_backward")(_in_rows(grad), *args)


_with_statistics = as_node(dispatch.decomposition("_native_batch_norm_legit_functional"))


@override("_native_batch_norm_legit.no_stats", Stage.IMPLEMENT, bare=True)
@as_node
def _without_statistics(*args: Any) -> tuple[torch.Tensor, ...]:
    """torch_xla loses the variance to rounding."""
    return dispatch.decomposition("_native_batch_norm_legit.no_stats")(*args)


@override(
    "native_batch_norm_backward",
    Stage.IMPLEMENT,
    bare=True,
    layout="input_format",
    layout_from=("input",),
)
@as_node
def _batch_norm_backward(*args: Any) -> tuple[torch.Tensor | None, ...]:
    """torch_xla computes in the input's own type."""
    return dispatch.decomposition("native_batch_norm_backward")(*args)


@override("native_batch_norm _native_batch_norm_legit", Stage.IMPLEMENT, bare=True)
def _batch_norm(
    tensor: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    mean: torch.Tensor | None,
    variance: torch.Tensor | None,
    training: bool,
    *numbers: float,
) -> tuple[torch.Tensor, ...]:
    """torch_xla loses the variance to rounding."""
    if mean is None or variance is None:
        return _without_statistics(tensor, weight, bias, training, *numbers)
    tensors = tensor, weight, bias, mean, variance
    if training and tensor.element_size() == 2 and tensor.numel() > tensor.shape[1]:
        *results, new_mean, new_variance = train_in_one_pass(*tensors, *numbers)
    else:
        *results, new_mean, new_variance = _with_statistics(*tensors, training, *numbers)
    if training:
        mean.copy_(new_mean)
        variance.copy_(new_variance)
    return tuple(results)


@override("native_batch_norm", Stage.ALIASES)
def _write_statistics(kernel: Callable[..., Any], *args: Any) -> tuple[torch.Tensor, ...]:
    """`native_batch_norm` does not declare its writes, so functionalization would miss them."""
    statistics, training = list(args[3:5]), args[5]
    if not (training and all(each is not None and storage.is_lazy(each) for each in statistics)):
        return kernel(*args)
    copies = [each.clone() for each in statistics]
    results = kernel(*args[:3], *copies, *args[5:])
    storage.update_all(statistics, copies)
    return results
