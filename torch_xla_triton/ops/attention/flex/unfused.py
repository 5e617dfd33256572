"""PyTorch's `flex_attention` in its unfused form, for the calls that the kernels cannot take."""

import functools
from typing import Any

import torch
from torch._C import DispatchKey
from torch._higher_order_ops.flex_attention import flex_attention, flex_attention_backward
from torch._subclasses import FakeTensorMode

from torch_xla_triton.ops.attention.flex.problem import Arguments, Blocks
from torch_xla_triton.ops.library import ceil_div
from torch_xla_triton.patching import Function, at_init, patch
from torch_xla_triton.tensors import storage

# A kernel option that marks such a call. PyTorch repeats a call at each of the dispatcher's keys,
# and a compiled graph does when it runs.
MARK = "XLA_UNFUSED"


def marked(call: Arguments) -> Arguments:
    blocks = Blocks.of(call.block_mask)
    call = _hiding_blocks(call, blocks) if blocks.of_keys else call
    return call._replace(kernel_options={**call.kernel_options, MARK: True})


def _hiding_blocks(call: Arguments, blocks: Blocks) -> Arguments:
    """PyTorch's unfused form asks only `mask_mod`. The kernels go by the lists of blocks first."""
    query_block, key_block = blocks.sizes
    shape = *call.query.shape[:2], ceil_div(call.query.shape[2], query_block)
    columns = torch.arange(ceil_div(call.key.shape[2], key_block), device=call.query.device)

    def listed(counts: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        is_entry = torch.arange(indices.shape[3], device=indices.device) < counts[..., None]
        table = (torch.where(is_entry, indices, -1)[..., None] == columns).any(3)
        for dim, size in enumerate(shape):
            table = table.index_select(
                dim, torch.arange(size, device=table.device) % table.size(dim)
            )
        return table

    partial = listed(*blocks.of_keys[:2])
    full = listed(*blocks.of_keys[2:]) if blocks.of_keys[2:] else torch.zeros_like(partial)

    def mask_mod(batch: Any, head: Any, query: Any, key: Any, *buffers: Any) -> torch.Tensor:
        block = batch, head, query // query_block, key // key_block
        is_shown = blocks.mask_mod(batch, head, query, key, *buffers[2:])
        return buffers[0][block] & is_shown | buffers[1][block]

    return call._replace(
        block_mask=(*call.block_mask[:-1], mask_mod),
        mask_mod_other_buffers=(partial, full, *call.mask_mod_other_buffers),
    )


@patch("torch._higher_order_ops.flex_attention", "create_fw_bw_graph")
def trace_on_fakes(trace_gradient: Function) -> Function:
    """PyTorch traces a `score_mod` on fake tensors and one real one, which would wrap the fakes."""

    def wrapper(score_mod: Function, examples: tuple[torch.Tensor, ...], *args: Any) -> Any:
        if not storage.is_lazy(examples[0]):
            return trace_gradient(score_mod, examples, *args)
        with FakeTensorMode(allow_non_fake_inputs=True):
            return trace_gradient(score_mod, examples, *args)

    return wrapper


@at_init()
def keep_wrappers() -> None:
    """`flex_attention` would take XLA tensors' wrappers off, as if they were a compiler's."""
    for operator in (flex_attention, flex_attention_backward):
        kernels = operator.py_kernels
        unfused = kernels[DispatchKey.CompositeExplicitAutograd]
        before = kernels[DispatchKey.Functionalize]
        kernels[DispatchKey.Functionalize] = functools.partial(_on_wrappers, unfused, before)


@at_init()
def pass_autocast() -> None:
    """`flex_attention` lets the autocast of the CPU and of CUDA pass, and raises under XLA's."""
    for operator in (flex_attention, flex_attention_backward):
        operator.fallthrough(torch._C._dispatch_key_parse("AutocastXLA"))


def _on_wrappers(unfused: Function, before: Function, query: torch.Tensor, *args: Any) -> Any:
    return (unfused if storage.is_lazy(query) else before)(query, *args)
