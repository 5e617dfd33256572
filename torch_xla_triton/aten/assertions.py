"""What CUDA's kernels assert on the device. See Note [Checks].

A gradient's operator repeats the check of its forward operator, since a gradient need not follow
from the forward result. XLA computes equal checks once.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from torch_xla_triton.dispatch import Stage, asserts, override
from torch_xla_triton.ops import library, ranges
from torch_xla_triton.xla import checks
from torch_xla_triton.xla.checks import Range

Ranges = Iterator[Range]

SHORT_SOURCE = "the mask selects {value} elements, but the source has only {high}"
_INDEX = "index {value} is out of bounds for size {size}"
_CLASS = "target {value} is out of bounds for {size} classes"
_NOT_PROBABILITIES = (
    "probability tensor contains either `inf`, `nan` or element < 0, such as {value}"
)


def _along(tensor: Any, dim: int, index: Any, from_end: bool = False) -> Ranges:
    """A wrong dimension or dtype is left to the operator, which raises at once."""
    shape = tensor.shape or (1,)
    if -len(shape) <= dim < len(shape) and index.dtype in (torch.int64, torch.int32):
        size = shape[dim]
        text = (
            f"index {{value}} is out of bounds for dimension {dim % len(shape)} with size {{size}}"
        )
        yield Range(index, -size if from_end else 0, size - 1, text)


@asserts(
    """gather index_add index_copy index_reduce index_select scatter.src scatter.value
    scatter.reduce scatter.value_reduce scatter_add scatter_reduce.two"""
)
def _index_along(tensor: Any, dim: int, index: Any, *_: Any, **__: Any) -> Ranges:
    return _along(tensor, dim, index)


@asserts(
    "index_fill.int_Scalar index_fill.int_Tensor index_fill_.int_Scalar index_fill_.int_Tensor"
)
def _index_from_either_end(tensor: Any, dim: int, index: Any, *_: Any) -> Ranges:
    return _along(tensor, dim, index, from_end=True)


@asserts("index.Tensor index_put index_put_ _index_put_impl_")
def _indices(tensor: Any, indices: Sequence[Any], *_: Any, **__: Any) -> Ranges:
    dim = 0
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        # As on CUDA, nothing is asserted if there is no element to read or write.
        if index is not None and not is_mask and all(_is_filled(each) for each in indices):
            yield from _along(tensor, dim, index, from_end=True)
        dim += len(index.shape) if is_mask else 1


def _is_filled(tensor: Any) -> bool:
    return tensor is None or 0 not in tensor.shape


@asserts("take put put_")
def _flat_index(tensor: Any, index: Any, *_: Any, **__: Any) -> Ranges:
    count = math.prod(tensor.shape)
    yield Range(index, -count, count - 1, _INDEX)


@asserts("embedding")
def _row(weight: Any, indices: Any, *_: Any, **__: Any) -> Ranges:
    if weight.shape:
        yield Range(indices, 0, weight.shape[0] - 1, _INDEX)


@asserts("embedding_dense_backward")
def _row_of_gradient(grad: Any, indices: Any, count: Any, *_: Any) -> Ranges:
    yield Range(indices, 0, count - 1, _INDEX)


@asserts("_embedding_bag_dense_backward")
def _bags_of_gradient(grad: Any, indices: Any, *args: Any, **__: Any) -> Ranges:
    return _row_of_gradient(grad, indices, args[3])


@asserts("segment_reduce")
def _segments(
    data: Any, how: str, *, lengths: Any = None, axis: int = 0, unsafe: bool = False, **_: Any
) -> Ranges:
    if lengths is not None and lengths.dim() and not unsafe and -data.dim() <= axis < data.dim():
        size = data.shape[axis]
        yield Range(lengths, 0, size, "a length of {value} does not fit the {high} rows of data")
        text = "the lengths add up to {value}, but data has {high} rows"
        yield Range(lengths.sum(-1), size, size, text, on=lengths)


@asserts("max_unpool2d max_unpool3d")
def _place_in_image(tensor: Any, indices: Any, size: Sequence[Any], *_: Any) -> Ranges:
    yield Range(indices, 0, math.prod(size) - 1, _INDEX)


@asserts("searchsorted.Tensor searchsorted.Scalar")
def _sorter(sequence: Any, *_: Any, sorter: Any = None, **__: Any) -> Ranges:
    if sorter is not None:
        yield from _along(sequence, -1, sorter)


@asserts("masked_scatter")
def _enough_to_scatter(tensor: Any, mask: Any, source: Any) -> Ranges:
    if mask.dtype is torch.bool and mask.numel():
        repeats = torch.broadcast_shapes(tensor.shape, mask.shape).numel() // mask.numel()
        yield Range(mask.sum() * repeats, 0, source.numel(), SHORT_SOURCE, on=mask)


@asserts("repeat_interleave.Tensor")
def _repeats(repeats: Any, *, output_size: int | None = None) -> Ranges:
    if output_size is not None and repeats.numel():  # With no size, the host reads them.
        yield Range(repeats, 0, output_size, "{value} repeats do not fit an output_size of {high}")
        text = "the repeats add up to {value}, but output_size is {high}"
        yield Range(repeats.sum(), output_size, output_size, text, on=repeats)


def _classes(scores: Any, target: Any, ignored: Any = None) -> Ranges:
    if scores.shape and not target.dtype.is_floating_point:
        count = scores.shape[min(1, len(scores.shape) - 1)]
        yield Range(target, 0, count - 1, _CLASS, ignored)


@asserts("nll_loss_forward nll_loss2d_forward")
def _nll_target(scores: Any, target: Any, weight: Any, reduction: int, ignored: Any) -> Ranges:
    return _classes(scores, target, ignored)


@asserts("nll_loss_backward nll_loss2d_backward")
def _nll_target_of_gradient(grad: Any, *args: Any) -> Ranges:
    return _nll_target(*args[:5])


@asserts("torch_xla_triton::cross_entropy")
def _fused_target(logits: Any, targets: Any, ignored: Any) -> Ranges:
    """It spoils the logits, and so also the sums that the gradient is computed from."""
    return (wanted._replace(on=logits) for wanted in _classes(logits, targets, ignored))


@asserts("multi_margin_loss")
def _margin_target(scores: Any, target: Any, *_: Any, **__: Any) -> Ranges:
    return _classes(scores, target)


@asserts("multi_margin_loss_backward")
def _margin_target_of_gradient(grad: Any, scores: Any, target: Any, *_: Any, **__: Any) -> Ranges:
    return _classes(scores, target)


@asserts("multilabel_margin_loss_forward")
def _labels(scores: Any, labels: Any, *_: Any) -> Ranges:
    """A negative one ends its sample's labels."""
    if labels.dtype is torch.int64 and scores.shape:
        yield Range(labels, torch.iinfo(torch.int32).min, scores.shape[-1] - 1, _CLASS)


@asserts("multilabel_margin_loss_backward")
def _labels_of_gradient(grad: Any, *args: Any) -> Ranges:
    return _labels(*args)


@asserts("binary_cross_entropy")
def _between_zero_and_one(tensor: Any, target: Any, *_: Any, **__: Any) -> Ranges:
    for name, values in (("input", tensor), ("target", target)):
        yield Range(
            values, 0, 1, f"all elements of {name} should be between 0 and 1, not {{value}}"
        )


@asserts("binary_cross_entropy_backward")
def _between_zero_and_one_of_gradient(grad: Any, *args: Any, **__: Any) -> Ranges:
    return _between_zero_and_one(*args)


@asserts("bernoulli bernoulli.Tensor bernoulli_.Tensor")
def _probability(*tensors: Any, **_: Any) -> Ranges:
    if tensors[-1].dtype.is_floating_point:
        yield Range(tensors[-1], 0, 1, "a probability should be between 0 and 1, not {value}")


@asserts("poisson")
def _rate(rate: Any, *_: Any, **__: Any) -> Ranges:
    if rate.dtype.is_floating_point:
        yield Range(rate, 0, math.inf, "a rate should be at least 0, not {value}")


@asserts("normal.Tensor_Tensor normal.float_Tensor")
def _spread(mean: Any, spread: Any, **_: Any) -> Ranges:
    if spread.dtype.is_floating_point:
        yield Range(spread, 0, math.inf, "expects all elements of std >= 0.0, not {value}")


@asserts("multinomial")
def _distribution(weights: Any, *_: Any, **__: Any) -> Ranges:
    if weights.is_floating_point() and weights.dim() and weights.numel():
        largest = torch.finfo(torch.promote_types(weights.dtype, torch.float32)).max
        yield Range(weights, 0, largest, _NOT_PROBABILITIES)
        text = "invalid multinomial distribution (sum of probabilities <= 0)"
        yield Range((weights != 0).any(-1), 1, 1, text, on=weights)


@override("one_hot", Stage.REWRITE)
def _one_hot(classes: torch.Tensor, count: int = -1) -> Any:
    """PyTorch leaves the check to CUDA's `scatter`, and a compiled graph has none."""
    if classes.dtype is not torch.int64 or count < 1 or library.is_under_torch_func():
        return NotImplemented
    text = "one_hot: class {value} is out of bounds for {size} classes"
    classes = ranges.within(classes, 0, count - 1, text)
    return (classes.unsqueeze(-1) == torch.arange(count, device=classes.device)).long()


@override("_assert_async _assert_async.msg", Stage.IMPLEMENT, bare=True)
def _assert_async(condition: torch.Tensor, text: str = "") -> None:
    """torch_xla would cut the graph, and wait for the device."""
    if condition.numel() != 1:
        count = "more than one value" if condition.numel() else "no values"
        raise RuntimeError(f"Boolean value of Tensor with {count} is ambiguous")
    text = text or "Expected Tensor with single nonzero value, but got zero"
    checks.require_soon(Range(condition.bool(), 1, 1, f"_assert_async: {text}"))
