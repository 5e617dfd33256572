"""torch_xla 2.9's autocast has the TPU's lists of operators, which differ from CUDA's.

Attention is missing from them, so mixed inputs fail. Sums, exponentials and layer normalization
stay in 16 bits, and batch normalization does not. `cat` refuses float8. The lists below, from
PyTorch's ATen/autocast_mode.h, make up the difference.
"""

from collections.abc import Iterable
from typing import Any

import torch

from torch_xla_triton import _tensors, dispatch
from torch_xla_triton._tensors import Cast

_KEY = "AutocastXLA"
# torch_xla casts these, and CUDA does not. The one that stays is `cross_entropy_loss`, whose result
# is a float32 on CUDA too.
_NOT_CAST = (
    *("relu", "max_pool2d", "batch_norm", "_softmax", "trace", "reflection_pad1d"),
    *("reflection_pad2d", "replication_pad1d", "replication_pad2d", "replication_pad3d"),
    *("cat", "stack", "index_copy", "index_copy.dimname", "multilabel_margin_loss_forward"),
    *("cholesky", "cholesky_inverse", "cholesky_solve", "inverse", "linalg_inv_ex", "linalg_svd"),
    *("qr", "svd", "triangular_solve", "ctc_loss.IntList", "ctc_loss.Tensor"),
    *("conv1d.padding", "conv2d.padding", "conv3d.padding"),
)
_CASTS = {
    Cast.TO_LOWER_PRECISION: (
        *("_convolution", "_convolution.deprecated", "convolution", "addmv", "addr", "mv"),
        *("linalg_vecdot", "chain_matmul", "linalg_multi_dot", "lstm_cell", "gru_cell"),
        *("rnn_tanh_cell", "rnn_relu_cell", "scaled_dot_product_attention"),
    ),
    Cast.TO_FLOAT32: (
        *("acos", "asin", "cosh", "erfinv", "exp", "expm1", "log", "log10", "log2", "log1p"),
        *("sinh", "reciprocal", "rsqrt", "tan", "pow.Tensor_Tensor", "pow.Scalar", "softplus"),
        *("layer_norm", "native_layer_norm", "group_norm", "frobenius_norm.dim", "nuclear_norm"),
        *("nuclear_norm.dim", "cosine_similarity", "poisson_nll_loss", "huber_loss", "dist"),
        *("pdist", "renorm", "logsumexp", "norm.Scalar", "norm.ScalarOpt_dim"),
        *("norm.names_ScalarOpt_dim", "upsample_linear1d", "upsample_bilinear2d"),
        *("upsample_trilinear3d", "upsample_bicubic2d"),
        *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
        *(f"upsample_nearest{rank}d" for rank in (1, 2, 3)),
        *(f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)),
    ),
    Cast.TO_FLOAT32_BY_DEFAULT: (
        *("cumprod", "cumprod.dimname", "cumsum", "cumsum.dimname", "linalg_vector_norm"),
        *("linalg_matrix_norm", "linalg_matrix_norm.str_ord", "sum", "sum.dim_IntList"),
        "sum.dim_DimnameList",
    ),
    Cast.TO_WIDEST: (
        *("addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "vdot", "grid_sampler"),
        *("index_put", "tensordot", "scatter_add"),
    ),
}


def _refuse_probabilities(*_: Any) -> None:
    raise RuntimeError(
        "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast, as"
        " on CUDA. Pass the sigmoid's input to binary_cross_entropy_with_logits or"
        " BCEWithLogitsLoss, or call them under torch.autocast(..., enabled=False)."
    )


def install() -> None:
    for name in _NOT_CAST:
        dispatch.register(name, _KEY, torch.library.fallthrough_kernel)
    for cast, names in _CASTS.items():
        for name in names:
            _tensors.cast_under_autocast(name, cast)
    dispatch.register("binary_cross_entropy", _KEY, _refuse_probabilities)


def stay_out_of(names: Iterable[str]) -> None:
    """For operators that we write in terms of others, where CUDA has one kernel.

    Autocast would cast inside them: an average would come out as a float32, like its sum.
    """
    for name in names:
        is_cast = dispatch.has_kernel(name, "AutocastCUDA") or name == "cross_entropy_loss"
        if not is_cast and not dispatch.has_kernel(name, "CompositeImplicitAutograd"):
            _tensors.cast_under_autocast(name, Cast.NOTHING)
