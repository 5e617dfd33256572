"""torch_xla 2.9's batch and layer normalization lose their variance to rounding.

Both become XLA's BatchNormTraining, which takes E[x²] - E[x]² in the input's own type. PyTorch's
decompositions work in float32, around the mean.
"""

from collections.abc import Callable
from typing import Any

import torch

from torch_xla_triton import dispatch
from torch_xla_triton.nodes import as_node
from torch_xla_triton.ops.batch_norm import train_in_one_pass
from torch_xla_triton.ops.row_major import in_rows
from torch_xla_triton.tensors import storage

DECOMPOSED = ("native_batch_norm_backward", "_native_batch_norm_legit.no_stats")


def decomposed(name: str) -> Callable[..., Any]:
    return as_node(dispatch.decomposition(name))


@as_node
def layer_norm(tensor: torch.Tensor, *args: Any) -> tuple[torch.Tensor, ...]:
    # XLA would lay out a whole residual stream to suit one sum over its batch.
    return dispatch.decomposition("native_layer_norm")(in_rows(tensor), *args)


@as_node
def layer_norm_backward(grad: torch.Tensor, *args: Any) -> tuple[torch.Tensor | None, ...]:
    return dispatch.decomposition("native_layer_norm_backward")(in_rows(grad), *args)


_batch_norm = decomposed("_native_batch_norm_legit_functional")
_batch_norm_without_statistics = decomposed("_native_batch_norm_legit.no_stats")


def batch_norm(
    tensor: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    mean: torch.Tensor | None,
    variance: torch.Tensor | None,
    training: bool,
    *numbers: float,
) -> tuple[torch.Tensor, ...]:
    if mean is None or variance is None:
        return _batch_norm_without_statistics(tensor, weight, bias, training, *numbers)
    tensors = tensor, weight, bias, mean, variance
    if training and tensor.element_size() == 2 and tensor.numel() > tensor.shape[1]:
        *results, new_mean, new_variance = train_in_one_pass(*tensors, *numbers)
    else:
        *results, new_mean, new_variance = _batch_norm(*tensors, training, *numbers)
    if training:
        mean.copy_(new_mean)
        variance.copy_(new_variance)
    return tuple(results)


def write_statistics(kernel: Callable[..., Any], *args: Any) -> tuple[torch.Tensor, ...]:
    """`native_batch_norm` does not declare its writes, so functionalization would miss them."""
    statistics, training = list(args[3:5]), args[5]
    if not (training and all(each is not None and storage.is_lazy(each) for each in statistics)):
        return kernel(*args)
    copies = [each.clone() for each in statistics]
    results = kernel(*args[:3], *copies, *args[5:])
    storage.update_all(statistics, copies)
    return results
