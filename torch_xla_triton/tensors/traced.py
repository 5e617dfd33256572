"""The stand-in tensors of an FX trace. Unlike real XLA tensors, they have CUDA's strides."""

import torch
from torch._prims_common import is_non_overlapping_and_dense
from torch._subclasses.functional_tensor import FunctionalTensor, PythonFunctionalizeAPI
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

_aten = torch.ops.aten
_EMPTY_OPERATORS = (
    _aten.empty.memory_format,
    _aten.empty_like.default,
    _aten.empty_permuted.default,
    _aten.empty_strided.default,
    _aten.new_empty.default,
)


def dense_block(tensor: torch.Tensor) -> torch.Tensor | None:
    """The largest known alias of `tensor` that has no gaps in memory."""
    candidates = (tensor._base, tensor)
    return next(
        (
            block
            for block in candidates
            if block is not None and is_non_overlapping_and_dense(block)
        ),
        None,
    )


def _memory_order(block: torch.Tensor) -> list[int]:
    return sorted(range(block.dim()), key=lambda dim: -block.stride(dim))


def in_memory_order(block: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        return block.permute(_memory_order(block))


def is_fresh(block: torch.Tensor) -> bool:
    mode = get_proxy_mode()
    if mode is None or not isinstance(block, FunctionalTensor):
        return False
    slot = get_proxy_slot(block.from_functional(), mode.tracer, None)
    return slot is not None and slot.proxy.node.target in _EMPTY_OPERATORS


def overwrite(block: torch.Tensor, new_in_memory_order: torch.Tensor) -> None:
    order = _memory_order(block)
    with torch.no_grad():
        new = new_in_memory_order.permute([order.index(dim) for dim in range(block.dim())])
        if not isinstance(block, FunctionalTensor):
            block.copy_(new)
            return
    functionalize = PythonFunctionalizeAPI()
    functionalize.replace(block, functionalize.unwrap_tensors(new))
    functionalize.mark_mutation_hidden_from_autograd(block)
    functionalize.commit_update(block)
    functionalize.sync(block)
