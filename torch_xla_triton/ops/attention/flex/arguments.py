"""The tile sizes and the arguments that the three kernels share."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch.nn.functional import pad
from triton.tools.tensor_descriptor import TensorDescriptor

from torch_xla_triton.ops.attention.arguments import tiled
from torch_xla_triton.ops.attention.configs import HEAD_SIZES, Config, Tiling, select_config
from torch_xla_triton.ops.attention.flex import printing
from torch_xla_triton.ops.attention.flex.elements import Array
from torch_xla_triton.ops.attention.flex.problem import Inputs, Settings
from torch_xla_triton.ops.library import ceil_div
from torch_xla_triton.xla import modes

SMALLEST_TILE = 16
# By head size. These fit the 99 KiB of shared memory that compute capabilities 8.6 and 8.9 allow.
_FLOAT32 = {
    32: Config(False, Tiling(32, 32, 4, 2), Tiling(32, 32, 4, 2), Tiling(32, 32, 4, 2)),
    64: Config(False, Tiling(64, 32, 4, 2), Tiling(32, 32, 4, 2), Tiling(32, 32, 4, 2)),
    128: Config(False, Tiling(32, 32, 4, 2), Tiling(32, 16, 4, 2), Tiling(16, 32, 4, 2)),
    256: Config(False, Tiling(16, 16, 4, 2), Tiling(16, 16, 4, 1), Tiling(16, 16, 4, 1)),
}
# The configs leave room in shared memory for a pipeline of so many bytes for each score.
_PIPELINED_BYTES = 4
_MOST_KEYS = 64


class Sizes(NamedTuple):
    """What ../tiles.py needs has the same names as in ../arguments.py."""

    query_length: int
    key_length: int
    heads_per_batch: int
    group_size: int  # Query heads for each key head.
    key_heads: int  # In the whole batch.
    query_heads_per_row: int
    key_heads_per_row: int
    HEAD_SIZE: Any
    QUERIES: Any
    KEYS: Any
    TMA: Any
    PRECISION: Any


class Walk(NamedTuple):
    """The columns that each block of rows visits. See walking.py."""

    # [batches, heads, rows, row_stride]. A row has the counts of its partial and its full blocks,
    # `width` places for the indices of the first, and then the others. With no table, every row
    # takes `width` steps.
    table: torch.Tensor | None
    batches: int
    heads: int
    rows: int
    row_stride: int
    width: int
    # Of the columns.
    length: int
    ROW_BLOCK: Any
    COLUMN_BLOCK: Any
    STEP: Any
    STEPS_PER_BLOCK: Any


def _table(lists: Sequence[torch.Tensor], rows: int, columns: int) -> torch.Tensor:
    """A BlockMask may be made by hand, so no number in it is trusted to be in range."""
    counts = [
        count.clamp(0, indices.shape[3])[..., None]
        for count, indices in zip(lists[::2], lists[1::2], strict=True)
    ]
    if len(counts) == 1:
        counts.append(torch.zeros_like(counts[0]))
    parts = *counts, *(indices.clamp(0, columns) for indices in lists[1::2])
    table = torch.cat([part.int() for part in parts], 3)
    return pad(table, (0, 0, 0, rows - table.shape[2])) if table.shape[2] < rows else table


class TiledCall:
    """A call, with its tensors in the form that the kernels take."""

    def __init__(self, inputs: Inputs, settings: Settings, may_use_tma: bool = True) -> None:
        self._inputs, self._settings = inputs, settings
        query, key, value = inputs[:3]
        is_float32 = query.dtype == torch.float32
        head_sizes = _FLOAT32 if is_float32 else HEAD_SIZES
        self.head_size = next(n for n in head_sizes if n >= max(key.shape[3], value.shape[3]))
        self.query = self.laid_out(query, settings.query_heads_last)
        self.key, self.value = (self.laid_out(t, settings.key_heads_last) for t in (key, value))
        self.heads = query.shape[0] * query.shape[1]
        self.query_length, self.key_length = query.shape[2], key.shape[2]
        self.functions = printing.functions_of(settings.mods)

        tables = (inputs.captured[position] for position in settings.mods.tables())
        self._bytes_per_score = sum(table.element_size() for table in tables)
        if is_float32:
            config = _FLOAT32[self.head_size]
        else:
            # How many keys a query sees is not known here, so this takes the tiles for few.
            config = select_config(self.head_size, self._bytes_per_score > 0, 0)
            # With more keys at once, the mods' own values would spill from the registers.
            if config.forward.keys > _MOST_KEYS:
                config = config._replace(forward=config.forward._replace(keys=_MOST_KEYS, stages=3))
        self.config = config._replace(tma=config.tma and may_use_tma)

    def fitted(self, tiling: Tiling) -> Tiling:
        """With tiles that divide the BlockMask's blocks, and loads that fit in shared memory."""
        queries = math.gcd(tiling.queries, self._settings.query_block)
        keys = math.gcd(tiling.keys, self._settings.key_block)
        stages = tiling.stages if self._bytes_per_score <= _PIPELINED_BYTES else 1
        is_whole = (queries, keys) == tiling[:2]
        return Tiling(queries, keys, tiling.warps if is_whole else 4, stages)

    def laid_out(self, tensor: torch.Tensor, heads_last: bool) -> torch.Tensor:
        """With zeros up to the kernels' head size, which change no product."""
        tensor = tensor.transpose(1, 2) if heads_last else tensor
        extra = self.head_size - tensor.shape[3]
        return (pad(tensor, (0, extra)) if extra else tensor).contiguous()

    def as_given(self, tensor: torch.Tensor, heads_last: bool, size: int) -> torch.Tensor:
        """The inverse of `laid_out`."""
        return (tensor.transpose(1, 2) if heads_last else tensor)[..., :size]

    def by_queries(self, tensor: torch.Tensor, tiling: Tiling) -> torch.Tensor | TensorDescriptor:
        return tiled(tensor, self._settings.query_heads_last, tiling.queries, self.config.tma)

    def by_keys(self, tensor: torch.Tensor, tiling: Tiling) -> torch.Tensor | TensorDescriptor:
        return tiled(tensor, self._settings.key_heads_last, tiling.keys, self.config.tma)

    def common_arguments(self, tiling: Tiling, keys_first: bool = False) -> dict[str, Any]:
        settings, (query, key, *_) = self._settings, self._inputs
        heads, (key_batch, key_heads) = query.shape[1], key.shape[:2]
        is_exact = query.dtype == torch.float32 and not modes.products_may_use_tf32()
        constants = self.head_size, tiling.queries, tiling.keys, self.config.tma
        sizes = Sizes(
            *(self.query_length, self.key_length, heads, heads // key_heads, key_batch * key_heads),
            heads if settings.query_heads_last else 1,
            key_heads if settings.key_heads_last else 1,
            *map(tl.constexpr, (*constants, "ieee" if is_exact else "tf32")),
        )
        return {
            "scale": settings.scale,
            "sizes": sizes,
            "walk": self._walk(tiling, keys_first),
            "captured": tuple(map(Array.of, self._inputs.captured)) or None,
            "SCORE_MOD": self.functions.score_mod,
            "MASK_MOD": self.functions.mask_mod,
            "num_warps": tiling.warps,
            "num_stages": tiling.stages,
        }

    def _walk(self, tiling: Tiling, keys_first: bool) -> Walk:
        sides = [
            (self.query_length, self._settings.query_block, tiling.queries),
            (self.key_length, self._settings.key_block, tiling.keys),
        ]
        (height, row_block, _), (length, block, step) = sides[::-1] if keys_first else sides
        lists = self._inputs.query_blocks if keys_first else self._inputs.key_blocks
        table, shape, width, steps = None, [1, 1, 1, 1], ceil_div(length, step), 1
        if lists:
            table = _table(lists, ceil_div(height, row_block), ceil_div(length, block))
            shape, width = list(table.shape), lists[1].shape[3]
            steps = ceil_div(min(block, length), step)
        constants = row_block, block, step, steps
        batches, heads, rows, row_stride = shape
        return Walk(
            table, batches, heads, rows, row_stride, width, length, *map(tl.constexpr, constants)
        )
