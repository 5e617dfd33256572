"""PyTorch lets a tensor with no dimensions be reduced or indexed along dimension 0 or -1.

torch_xla 2.9 refuses that, and so `accuracy` of torchmetrics, among others.
"""

from torch_xla_triton import _tensors

_OPERATORS = """
    sum.dim_IntList mean.dim prod.dim_int max.dim min.dim argmax argmin all.dim any.dim
    std.correction var.correction std_mean.correction var_mean.correction logsumexp
    _softmax _log_softmax _softmax_backward_data _log_softmax_backward_data sort sort.stable topk
    kthvalue flip index_select scatter.src scatter.value scatter_add scatter_reduce.two index_add
    index_copy index_fill.int_Scalar index_fill.int_Tensor masked_scatter amax amin cummax cumsum
    cumprod
"""


def install() -> None:
    for name in _OPERATORS.split():
        _tensors.take_scalars(name, shaped_like=0)
    _tensors.take_scalars("gather", shaped_like=2)
