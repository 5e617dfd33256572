"""Sends PyTorch's own functions to `ops`."""

from torch_xla_triton import dispatch, nodes
from torch_xla_triton.ops import (
    cross_entropy_calls,
    dropout,
    dropout_calls,
    experts,
    ordered_sums_calls,
)
from torch_xla_triton.ops.attention import sdpa


def install() -> None:
    dispatch.reroute("scaled_dot_product_attention", sdpa.scaled_dot_product_attention)
    dispatch.reroute("cross_entropy_loss", cross_entropy_calls.cross_entropy)
    dispatch.reroute("_grouped_mm", experts.grouped_mm)
    dispatch.reroute("dropout", dropout_calls.dropout)
    dispatch.register("native_dropout", "XLA", dropout.dropout_with_mask)
    dispatch.register("native_dropout_backward", "XLA", nodes.as_node(dropout.scale_kept))
    dispatch.wrap("embedding_dense_backward", "XLA", ordered_sums_calls.embedding_gradient)
    dispatch.wrap("index_add", "XLA", ordered_sums_calls.index_add)
