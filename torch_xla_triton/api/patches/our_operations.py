"""Sends PyTorch's own functions to `ops`."""

import importlib

import torch

from torch_xla_triton.api.patches.wrapping import wrap
from torch_xla_triton.ops import dropout
from torch_xla_triton.routing import (
    attention,
    clipping,
    cross_entropy,
    experts,
    optimizers,
    ordered_sums,
)
from torch_xla_triton.routing import dropout as dropout_routing
from torch_xla_triton.tracing import dispatch, nodes


def install() -> None:
    dispatch.reroute("scaled_dot_product_attention", attention.scaled_dot_product_attention)
    dispatch.reroute("cross_entropy_loss", cross_entropy.cross_entropy)
    dispatch.reroute("_grouped_mm", experts.grouped_mm)
    dispatch.reroute("dropout", dropout_routing.dropout)
    dispatch.register("native_dropout", "XLA", dropout.dropout_with_mask)
    dispatch.register("native_dropout_backward", "XLA", nodes.as_node(dropout.scale_kept))
    dispatch.wrap("embedding_dense_backward", "XLA", ordered_sums.embedding_gradient)
    dispatch.wrap("index_add", "XLA", ordered_sums.index_add)

    # torch.optim deletes the names of its modules.
    adam, adamw, sgd = (
        importlib.import_module(f"torch.optim.{n}") for n in ("adam", "adamw", "sgd")
    )
    for module in (adam, adamw):
        wrap(module, "adam", optimizers.route_adam)
    wrap(sgd, "sgd", optimizers.route_sgd)
    for module in (adam, sgd):
        wrap(module, "_device_dtype_check_for_fused", optimizers.allow_fused)
    utils = torch.nn.utils
    wrap(utils.clip_grad, "_get_total_norm", clipping.route_total_norm)
    wrap(utils.clip_grad, "_clip_grads_with_norm_", clipping.route_clipping)
    utils.get_total_norm = utils.clip_grad._get_total_norm
    utils.clip_grads_with_norm_ = utils.clip_grad._clip_grads_with_norm_
    utils.clip_grad_norm_ = utils.clip_grad.clip_grad_norm_  # torch_xla has put its own there.
