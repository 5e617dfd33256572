"""torch_xla 2.9's autocast has the TPU's lists of operators, which differ from CUDA's.

Attention is missing from them, so mixed inputs fail. Sums, exponentials and layer normalization
stay in 16 bits, and batch normalization does not. The lists below, from PyTorch's
ATen/autocast_mode.h, make up the difference.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_xla_triton.tensors import storage
from torch_xla_triton.tracing import dispatch

Function = Callable[..., Any]

KEY = "AutocastXLA"
NOT_CAST = (
    *("relu", "max_pool2d", "batch_norm", "_softmax", "trace", "reflection_pad1d"),
    *("reflection_pad2d", "replication_pad1d", "replication_pad2d", "replication_pad3d"),
)
_TO_LOWER_PRECISION = (
    *("_convolution", "convolution", "addmv", "addr", "mv", "linalg_vecdot", "chain_matmul"),
    *("linalg_multi_dot", "lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"),
    "scaled_dot_product_attention",
)
_TO_FLOAT32 = (
    *("acos", "asin", "cosh", "erfinv", "exp", "expm1", "log", "log10", "log2", "log1p", "sinh"),
    *("reciprocal", "rsqrt", "tan", "pow.Tensor_Tensor", "pow.Scalar", "softplus", "layer_norm"),
    *("native_layer_norm", "group_norm", "frobenius_norm.dim", "nuclear_norm", "nuclear_norm.dim"),
    *("cosine_similarity", "poisson_nll_loss", "huber_loss", "dist", "pdist", "renorm"),
    *("logsumexp", "upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d"),
    *("_upsample_nearest_exact1d", "_upsample_nearest_exact2d", "_upsample_nearest_exact3d"),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
    *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa", "norm.Scalar", "norm.ScalarOpt_dim"),
    # A dtype that the caller asks of these still decides their result.
    *("cumprod", "cumsum", "linalg_vector_norm", "linalg_matrix_norm", "sum", "sum.dim_IntList"),
    "linalg_matrix_norm.str_ord",
)
_TO_WIDEST = (
    *("addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "vdot", "grid_sampler"),
    *("index_put", "tensordot", "scatter_add"),
)


def _is_eligible(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and storage.is_on_xla(value)
        and value.is_floating_point()
        and value.dtype is not torch.float64
    )


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, list):
        return [_cast(item, dtype) for item in value]
    return value.to(dtype) if _is_eligible(value) else value


def _lower_precision(args: tuple[Any, ...]) -> torch.dtype:
    return torch.get_autocast_dtype("xla")


def _widest(args: tuple[Any, ...]) -> torch.dtype:
    dtypes = (arg.dtype for arg in args if _is_eligible(arg))
    return functools.reduce(torch.promote_types, dtypes, _lower_precision(args))


def _kernel(name: str, choose: Callable[[tuple[Any, ...]], torch.dtype]) -> Function:
    operator, keys = dispatch.find(name), dispatch.key_set(KEY)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        dtype = choose(args)
        with torch._C._ExcludeDispatchKeyGuard(keys):
            if kwargs.get("dtype") is None:
                args = tuple(_cast(arg, dtype) for arg in args)
            return operator(*args, **kwargs)

    return kernel


def missing_kernels() -> dict[str, Function]:
    """By the operator's name."""
    return {
        **{name: _kernel(name, _lower_precision) for name in _TO_LOWER_PRECISION},
        **{name: _kernel(name, lambda args: torch.float32) for name in _TO_FLOAT32},
        **{name: _kernel(name, _widest) for name in _TO_WIDEST},
    }
