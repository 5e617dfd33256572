"""Fourier transforms of a fixed length, for any number of signals or frames."""

from collections.abc import Sequence
from typing import Any

from torch_xla_triton.compile.buckets.padded import Padded
from torch_xla_triton.compile.buckets.sizes import NoRule, Size
from torch_xla_triton.compile.buckets.steps import rule


@rule("_fft_c2c _fft_c2r _fft_r2c")
def _transform(op: Any, x: Padded, axes: Sequence[int], *args: Any) -> Padded:
    if x.padded_axes(axes) or any(isinstance(each, Size) for each in args):
        raise NoRule("a transform whose length changes")
    # A library may transform two real signals as one complex one, which would spread a NaN.
    tensor = op(x.filled(0).tensor, axes, *args)
    dims = [(tensor.shape[i],) if i in x.axes(axes) else dim for i, dim in enumerate(x.dims)]
    return Padded(tensor, dims)
