"""From PyTorch's higher-order operator to ours. See Note [Flex attention]."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch_xla
from torch import fx
from torch._higher_order_ops.flex_attention import FlexAttentionHOP
from torch._inductor.ir import get_fill_order
from torch.nn.attention import flex_attention as public

from torch_xla_triton.ops import library
from torch_xla_triton.ops.attention.configs import HEAD_SIZES
from torch_xla_triton.ops.attention.flex import capturing, operators, recording, unfused
from torch_xla_triton.ops.attention.flex.arguments import SMALLEST_TILE
from torch_xla_triton.ops.attention.flex.mods import Unfusable
from torch_xla_triton.ops.attention.flex.problem import Arguments, Blocks, Settings
from torch_xla_triton.patching import Function, patch
from torch_xla_triton.tensors import storage
from torch_xla_triton.xla import counters, sharding

_DTYPES = torch.float16, torch.bfloat16, torch.float32
_log = logging.getLogger("torch_xla_triton")


@patch(public, "_validate_device")
def accept_xla(validate: Function) -> Function:
    """`flex_attention` refuses XLA tensors."""

    def wrapper(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
        if query.device.type != "xla":
            validate(query, key, value)

    return wrapper


@patch(public, "_set_compilation_env")
def let_numbers_change(environment: Function) -> Function:
    """Once torch_xla is imported, an uncompiled call is traced again for each size and number."""

    @contextlib.contextmanager
    def wrapper() -> Iterator[None]:
        is_exporting = torch.compiler.is_exporting()
        defaults = {"automatic_dynamic_shapes": True, "specialize_float": False}
        with environment(), torch._dynamo.config.patch({} if is_exporting else defaults):
            yield

    return wrapper


@patch(FlexAttentionHOP, "__call__")
def fuse(call: Function) -> Function:
    """Only Inductor has kernels for `flex_attention`. Without them it holds all its scores."""

    def wrapper(self: Any, query: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if not storage.is_on_xla(query):
            return call(self, query, *args, **kwargs)
        arguments = Arguments(query, *args, **kwargs)
        if unfused.MARK in arguments.kernel_options:
            return call(self, *arguments)
        try:
            return _fused(arguments)
        except Unfusable as obstacle:
            counters.add("TritonAttentionFallbacks")
            _log.info("flex_attention is not fused, since %s.", obstacle)
        return call(self, *unfused.marked(arguments))

    return wrapper


def _fused(call: Arguments) -> tuple[torch.Tensor, ...]:
    query, key, value = call[:3]
    # Uncompiled, PyTorch's products follow autocast. Inductor's kernels do not.
    if torch.is_autocast_enabled("xla") and not storage.is_traced(query):
        dtype = torch.get_autocast_dtype("xla")
        query, key, value = (t if t.dtype == torch.float64 else t.to(dtype) for t in call[:3])
    blocks = Blocks.of(call.block_mask)
    _check(query, key, value, blocks)
    if not all(isinstance(mod, fx.GraphModule) for mod in (call.score_mod, blocks.mask_mod)):
        raise Unfusable("Dynamo has not traced its mods")

    score_mod, mask_mod = capturing.split(call.score_mod, 5), capturing.split(blocks.mask_mod, 4)
    of_scores = score_mod.capture(call.score_mod_other_buffers, query.device)
    of_mask = mask_mod.capture(call.mask_mod_other_buffers, query.device)
    captured = [*of_scores, *(tensor.detach() for tensor in of_mask)]
    _check_plain(captured)
    kinds = (
        *(recording.Captured(t.dtype, t.ndim, _may_need_gradient(t)) for t in of_scores),
        *(recording.Captured(t.dtype, t.ndim, False) for t in of_mask),
    )
    with_gradients = any(map(_may_need_gradient, (query, key, value, *of_scores)))
    if with_gradients and blocks.of_keys and not blocks.of_queries:
        raise Unfusable("its BlockMask has no q_indices")
    mods = recording.record(score_mod, mask_mod, kinds, with_gradients)
    if mods.learned and torch.are_deterministic_algorithms_enabled():
        raise Unfusable("atomics would add up the gradient of a captured tensor")

    query_order, key_order = (get_fill_order(tensor.stride())[::-1] for tensor in (query, key))
    settings = Settings(
        mods,
        float(call.scale),
        *blocks.sizes,
        *(order.index(2) < order.index(1) for order in (query_order, key_order)),
    )
    of_queries = blocks.of_queries if with_gradients else []
    output, *statistics = operators.attend(
        query, key, value, blocks.of_keys, of_queries, captured, settings.to_json()
    )
    return _in_order(output, query_order), *statistics


def _may_need_gradient(tensor: torch.Tensor) -> bool:
    """An exported program can be differentiated later."""
    is_exported = torch.compiler.is_exporting() and tensor.is_floating_point()
    return is_exported or library.needs_gradient(tensor)


def _in_order(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    """With its dimensions in this order in memory, the outermost first."""
    if list(order) == sorted(order):
        return tensor
    return tensor.permute(*order).contiguous().permute(*map(order.index, range(len(order))))


def _check(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, blocks: Blocks) -> None:
    _check_plain([query, key, value, *blocks.of_keys, *blocks.of_queries])
    if key.shape[:3] != value.shape[:3] or not (key.shape[0] == query.shape[0] or len(key) == 1):
        raise Unfusable("its queries, keys and values do not match")
    if query.dtype not in _DTYPES or not query.dtype == key.dtype == value.dtype:
        raise Unfusable(f"its queries are in {query.dtype}")
    if query.shape[3] > HEAD_SIZES[-1] or value.shape[3] > HEAD_SIZES[-1]:
        raise Unfusable(f"its head size is above {HEAD_SIZES[-1]}")
    if any(size % SMALLEST_TILE for size in blocks.sizes):
        raise Unfusable(f"its BLOCK_SIZE is no multiple of {SMALLEST_TILE}")
    if library.compute_capability() < 80:
        raise Unfusable("the GPU's compute capability is below 8.0")
    if library.is_under_torch_func():
        raise Unfusable("it is under torch.func")
    if torch_xla.runtime.is_spmd() and not sharding.are_shards():
        raise Unfusable("under SPMD every device would run all of it")


def _check_plain(tensors: Sequence[torch.Tensor]) -> None:
    for tensor in tensors:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) and not storage.is_traced(tensor):
            raise Unfusable(f"it takes a {type(tensor).__name__}")
        if tensor.numel() == 0:
            raise Unfusable("it takes an empty tensor")
