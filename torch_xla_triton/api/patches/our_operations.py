"""Sends PyTorch's own functions to `ops`."""

import importlib

import torch

from torch_xla_triton import dispatch, nodes
from torch_xla_triton.api.patches.wrapping import wrap
from torch_xla_triton.ops import (
    cross_entropy_calls,
    dropout,
    dropout_calls,
    experts,
    ordered_sums_calls,
)
from torch_xla_triton.ops.attention import sdpa
from torch_xla_triton.ops.optimizers import clipping, torch_optim


def install() -> None:
    dispatch.reroute("scaled_dot_product_attention", sdpa.scaled_dot_product_attention)
    dispatch.reroute("cross_entropy_loss", cross_entropy_calls.cross_entropy)
    dispatch.reroute("_grouped_mm", experts.grouped_mm)
    dispatch.reroute("dropout", dropout_calls.dropout)
    dispatch.register("native_dropout", "XLA", dropout.dropout_with_mask)
    dispatch.register("native_dropout_backward", "XLA", nodes.as_node(dropout.scale_kept))
    dispatch.wrap("embedding_dense_backward", "XLA", ordered_sums_calls.embedding_gradient)
    dispatch.wrap("index_add", "XLA", ordered_sums_calls.index_add)

    # torch.optim deletes the names of its modules.
    adam, adamw, sgd = (
        importlib.import_module(f"torch.optim.{n}") for n in ("adam", "adamw", "sgd")
    )
    for module in (adam, adamw):
        wrap(module, "adam", torch_optim.route_adam)
    wrap(sgd, "sgd", torch_optim.route_sgd)
    for module in (adam, sgd):
        wrap(module, "_device_dtype_check_for_fused", torch_optim.allow_fused)
    utils = torch.nn.utils
    wrap(utils.clip_grad, "_get_total_norm", clipping.route_total_norm)
    wrap(utils.clip_grad, "_clip_grads_with_norm_", clipping.route_clipping)
    utils.get_total_norm = utils.clip_grad._get_total_norm
    utils.clip_grads_with_norm_ = utils.clip_grad._clip_grads_with_norm_
    utils.clip_grad_norm_ = utils.clip_grad.clip_grad_norm_  # torch_xla has put its own there.
