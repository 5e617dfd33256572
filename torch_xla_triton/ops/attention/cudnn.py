"""Attention through cuDNN, as the custom calls that XLA's CUDA plugin has built in.

Their configuration is XLA's CudnnfMHABackendConfig, in JSON. Dropout is not used: its seed is part
of that configuration, so it would ignore `manual_seed`, and differ when a checkpoint is recomputed.
"""

import json
from typing import Any

import torch

from torch_xla_triton.ops import library
from torch_xla_triton.ops.attention.masking import LOG2_E
from torch_xla_triton.ops.attention.problem import Gradients, Inputs, Outputs, Settings
from torch_xla_triton.runtime import backend, libraries
from torch_xla_triton.tensors import storage
from torch_xla_triton.xla import counters
from torch_xla_triton.xla.arrays import ELEMENT_TYPES, Array
from torch_xla_triton.xla.custom_call import BUILT_IN, CustomCall

# For other numbers of keys, the front end of cuDNN 9.15 and older adds a mask, which it copies from
# the host. That fails when XLA warms the call up, and so does the next kernel that XLA loads.
_KEY_TILE = 128
# Examples and heads are the second and third dimensions of its kernels' grids.
_MAX_GRID_SIDE = 65535
# XLA gives it the size that cuDNN asks for.
_WORKSPACE = Array((0,), torch.uint8)
# Each product, by what the dimensions of its two sides are: the scores (s) are always
# [batch, heads, queries, keys], and the tensors (t) follow the layout. Then, for each side, which
# of its last two dimensions is summed over: its rows (0) or its columns (1).
_FORWARD_PRODUCTS = {"bmm1": ("tt", 1, 1), "bmm2": ("st", 1, 0)}
_BACKWARD_PRODUCTS = {
    "bmm1_grad_gemm1": ("st", 0, 0),
    "bmm1_grad_gemm2": ("st", 1, 0),
    "bmm2_grad_gemm1": ("st", 0, 0),
    "bmm2_grad_gemm2": ("tt", 1, 1),
}


def _is_available() -> bool:
    versions = libraries.versions(backend.current().file)
    return libraries.has_cudnn_attention(versions, library.compute_capability())


def applies(inputs: Inputs, settings: Settings) -> bool:
    query, key, value, *extras = inputs
    queries, keys = query.shape[settings.length_dim], key.shape[settings.length_dim]
    return (
        settings.may_use_cudnn
        and storage.is_on_xla(query)
        and backend.current().on_gpu
        and _is_available()
        and max(query.shape[0], query.shape[settings.heads_dim]) <= _MAX_GRID_SIDE
        and all(extra is None for extra in extras)
        and settings.softcap is None
        and settings.window is None
        and key.shape[3] == value.shape[3]
        and key.shape[3] % 8 == 0
        and key.shape[3] <= 128
        and queries > 1
        and keys % _KEY_TILE == 0
        and (queries == keys or not settings.causal)
    )


def _dimension_numbers(settings: Settings, kinds: str, *summed: int) -> dict[str, Any]:
    numbers = {}
    for side, kind, which in zip(("lhs", "rhs"), kinds, summed, strict=True):
        heads, rows = (1, 2) if kind == "s" else (settings.heads_dim, settings.length_dim)
        numbers[f"{side}_contracting_dimensions"] = [(rows, 3)[which]]
        numbers[f"{side}_batch_dimensions"] = [0, heads]
    return numbers


def _scores_shape(inputs: Inputs, settings: Settings) -> tuple[int, ...]:
    return *_heads_first(inputs.query, settings).shape[:3], inputs.key.shape[settings.length_dim]


def _heads_first(like: torch.Tensor, settings: Settings) -> Array:
    """Results always have the heads first, and take the inputs' order in memory as their layout."""
    order = (0, settings.heads_dim, settings.length_dim, 3)
    return Array(tuple(like.shape[dim] for dim in order), like.dtype, order)


def _call(
    target: str,
    products: dict[str, tuple[str, int, int]],
    inputs: Inputs,
    settings: Settings,
    operands: list[torch.Tensor],
    results: list[Array],
) -> list[torch.Tensor]:
    config = {
        "algorithm": {"math_type": "TENSOR_OP_MATH", "workspace_size": 0},
        "fmha_scale": settings.scale,
        "intermediate_tensor_shape": {
            "element_type": ELEMENT_TYPES[inputs.query.dtype].name.upper(),
            "dimensions": _scores_shape(inputs, settings),
            "is_dynamic_dimension": [False] * 4,
            "layout": {"minor_to_major": [3, 2, 1, 0]},
        },
        "is_flash_attention": True,
        "mask_type": "CAUSAL" if settings.causal else "NO_MASK",
        "max_seg_per_batch": 1,
        **{
            f"{name}_dot_dimension_numbers": _dimension_numbers(settings, *product)
            for name, product in products.items()
        },
    }
    call = CustomCall(
        target=f"__cudnn${target}",
        name=f"cudnn_{target}",
        operands=tuple(Array(tuple(tensor.shape), tensor.dtype) for tensor in operands),
        results=(*results, _WORKSPACE),
        attributes=json.dumps({"cudnn_fmha_backend_config": config}),
        api_version=BUILT_IN,
    )
    return [
        result.transpose(1, 2) if settings.heads_last and result.dim() == 4 else result
        for result in call(operands)[:-1]
    ]


def forward(inputs: Inputs, settings: Settings) -> Outputs:
    counters.add("TritonCudnnAttentions")
    log_sums = Array(_scores_shape(inputs, settings)[:3], torch.float32)
    results = [_heads_first(inputs.query, settings), log_sums]
    operands = [inputs.query, inputs.key, inputs.value]
    output, sums = _call("fmhaSoftmax", _FORWARD_PRODUCTS, inputs, settings, operands, results)
    return Outputs(output, sums * LOG2_E if settings.always_base_2 else sums)


def backward(
    inputs: Inputs, settings: Settings, outputs: Outputs, output_grad: torch.Tensor
) -> Gradients:
    tensors = [inputs.query, inputs.key, inputs.value]
    results = [_heads_first(tensor, settings) for tensor in tensors]
    log_sums = outputs.log_sums / LOG2_E if settings.always_base_2 else outputs.log_sums
    operands = [*tensors, log_sums, output_grad, outputs.output]
    target = "fmhaSoftmaxBackward"
    return Gradients(*_call(target, _BACKWARD_PRODUCTS, inputs, settings, operands, results))
