"""One call of `flex_attention`, as PyTorch's operator gets it and as ours do."""

import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.attention.flex_attention import _LARGE_SPARSE_BLOCK_SIZE

from torch_xla_triton.launch import stored_calls
from torch_xla_triton.ops.attention.flex.mods import Mods


class Arguments(NamedTuple):
    """Those of PyTorch's higher-order operator."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    score_mod: Any
    block_mask: tuple[Any, ...]
    scale: float
    kernel_options: dict[str, Any]
    score_mod_other_buffers: tuple[Any, ...] = ()
    mask_mod_other_buffers: tuple[Any, ...] = ()


class Blocks(NamedTuple):
    """A BlockMask. The lists are those of `Inputs`."""

    of_keys: list[torch.Tensor]
    of_queries: list[torch.Tensor]
    sizes: tuple[int, int]
    mask_mod: Any

    @staticmethod
    def of(block_mask: tuple[Any, ...]) -> "Blocks":
        _, _, *lists, query_block, key_block, mask_mod = block_mask
        sizes = int(query_block), int(key_block)
        if sizes == (_LARGE_SPARSE_BLOCK_SIZE,) * 2:  # The call was given no BlockMask.
            lists = []
        of_keys, of_queries = (
            [t for t in four if t is not None] for four in (lists[:4], lists[4:])
        )
        return Blocks(of_keys, of_queries, sizes, mask_mod)


class Inputs(NamedTuple):
    # [batch, heads, length, size]. Keys and values may have a batch of 1.
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    # For each block of queries, the blocks of keys that it sees: the counts and the indices of
    # partial blocks, and perhaps those of full ones. Empty if there is no BlockMask.
    key_blocks: Sequence[torch.Tensor]
    # The same for each block of keys. Only the backward pass needs it.
    query_blocks: Sequence[torch.Tensor]
    captured: Sequence[torch.Tensor]


class Settings(NamedTuple):
    mods: Mods
    scale: float
    query_block: int
    key_block: int
    # Whether they are transposes of [batch, length, heads, size], which the kernels then read.
    query_heads_last: bool
    key_heads_last: bool

    def to_json(self) -> str:
        return json.dumps({"format": stored_calls.FORMAT, **self._asdict()})

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def from_json(text: str) -> "Settings":
        """Exported programs hold this text: a new field needs a default, and a new format."""
        fields = json.loads(text)
        stored_calls.check_format(fields.pop("format"), "flex_attention")
        return Settings(**fields | {"mods": Mods.from_lists(fields["mods"])})


class Outputs(NamedTuple):
    output: torch.Tensor
    # [batch, heads, queries], in base 2. Both are minus infinity for a query that sees no key.
    log_sums: torch.Tensor
    peaks: torch.Tensor
