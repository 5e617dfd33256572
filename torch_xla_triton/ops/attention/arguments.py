"""The arguments that the three tiled kernels share, as two named tuples."""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch.nn.functional import pad
from triton.tools.tensor_descriptor import TensorDescriptor

from torch_xla_triton.ops import dropout
from torch_xla_triton.ops.attention import masking
from torch_xla_triton.ops.attention.configs import HEAD_SIZES, LARGEST_TILE, Tiling, select_config
from torch_xla_triton.ops.attention.problem import Inputs, Settings
from torch_xla_triton.ops.library import ceil_div


class Sizes(NamedTuple):
    query_length: int
    key_length: int
    padded_length: int
    heads_per_batch: int
    group_size: int  # Query heads for each key head.
    query_heads_per_row: int
    key_heads_per_row: int
    HEAD_SIZE: Any
    QUERIES: Any
    KEYS: Any
    TMA: Any
    # Whether a row of the scores is a key, not a query. `Rules` has its tables to match.
    KEYS_FIRST: Any


class Table(NamedTuple):
    """[batch, heads, rows, columns], padded to whole tiles. A stride of 0 broadcasts."""

    start: torch.Tensor
    batch_stride: int
    head_stride: int
    row_stride: int

    @staticmethod
    def of(tensor: torch.Tensor | None) -> "Table | None":
        if tensor is None:
            return None
        tensor = tensor.contiguous()
        return Table(tensor, *(tensor.stride(i) * (tensor.shape[i] > 1) for i in range(3)))


class Rules(NamedTuple):
    """How products become scores, and scores weights. Each None is compiled out."""

    scale: float
    CAUSAL: Any
    window: int | None
    softcap: float | None
    # In base 2. The first is the same for every query.
    key_bias: Table | None
    bias: Table | None
    mask: Table | None
    sequence_ids: Table | None
    # For each tile of rows, the columns that the tables above leave visible.
    spans: Table | None
    query_bits: Table | None
    key_bits: torch.Tensor | None
    drop_below: int
    kept_scale: float


def padded(length: int) -> int:
    return ceil_div(length, LARGEST_TILE) * LARGEST_TILE


def pad_to_tiles(tensor: torch.Tensor, dims: int = 1, value: float = 0) -> torch.Tensor:
    """Whole tiles load as wide vectors, with no bounds checks."""
    amounts = [n for size in tensor.shape[: -dims - 1 : -1] for n in (0, padded(size) - size)]
    return pad(tensor, amounts, value=value) if any(amounts) else tensor


def tiled(
    tensor: torch.Tensor, heads_last: bool, rows: int, tma: bool
) -> torch.Tensor | TensorDescriptor:
    """The kernel argument that `load_tile` and `store_tile` take."""
    first, second, third, size = tensor.shape
    # contiguous() leaves any stride on a dimension of size 1, and TMA checks them all.
    flat = tensor.view(-1)
    if heads_last:
        tensor = flat.view(first, second, third * size)
    else:
        tensor = flat.view(first * second, third, size)
    return TensorDescriptor.from_tensor(tensor, [1, rows, size]) if tma else tensor


class TiledCall:
    """A call, with its tensors in the form that the kernels take."""

    def __init__(self, inputs: Inputs, settings: Settings) -> None:
        self._inputs, self._settings = inputs, settings
        query, key, value = inputs[:3]
        for table in masking.visible(inputs):
            key, value = (
                masking.without_unseen(tensor.movedim(settings.heads_dim, 1), table).movedim(
                    1, settings.heads_dim
                )
                for tensor in (key, value)
            )
        self.head_size = next(n for n in HEAD_SIZES if n >= max(key.shape[3], value.shape[3]))
        self.query, self.key, self.value = map(self.widened, (query, key, value))
        self.batch, self.heads_per_batch = query.shape[0], query.shape[settings.heads_dim]
        self.heads = self.batch * self.heads_per_batch
        self.group_size = self.heads_per_batch // key.shape[settings.heads_dim]
        self.query_length, self.key_length = (t.shape[settings.length_dim] for t in (query, key))

        mask, bias = inputs.mask, inputs.bias
        self._key_bias = None
        if bias is not None and bias.shape[2] == 1 and not settings.needs_bias_grad:
            self._key_bias, bias = masking.base_2_bias(bias), None
        if mask is not None and mask.shape[2] == 1:
            shown = (
                mask.new_zeros((), dtype=torch.float32)
                if self._key_bias is None
                else self._key_bias
            )
            self._key_bias, mask = torch.where(mask, shown, -torch.inf), None
        self._mask, self._bias = mask, bias
        # Few queries would not fill a taller tile, so the shorter length counts.
        length = min(self.query_length, self.key_length, settings.window or self.key_length)
        has_tiles = mask is not None or bias is not None
        self.config = select_config(self.head_size, has_tiles, length // (1 + settings.causal))

    def widened(self, tensor: torch.Tensor) -> torch.Tensor:
        """With zeros up to the kernels' head size, which change no product."""
        extra = self.head_size - tensor.shape[3]
        return (pad(tensor, (0, extra)) if extra else tensor).contiguous()

    def tiled(self, tensor: torch.Tensor, rows: int) -> torch.Tensor | TensorDescriptor:
        return tiled(tensor, self._settings.heads_last, rows, self.config.tma)

    def common_arguments(self, tiling: Tiling, keys_first: bool = False) -> dict[str, Any]:
        heads_last = self._settings.heads_last
        constants = (self.head_size, tiling.queries, tiling.keys, self.config.tma, keys_first)
        sizes = Sizes(
            self.query_length,
            self.key_length,
            padded(self.query_length),
            self.heads_per_batch,
            self.group_size,
            self.heads_per_batch if heads_last else 1,
            self.heads_per_batch // self.group_size if heads_last else 1,
            *map(tl.constexpr, constants),
        )
        rules = self._rules(tiling.keys if keys_first else tiling.queries, keys_first)
        return {
            "sizes": sizes,
            "rules": rules,
            "num_warps": tiling.warps,
            "num_stages": tiling.stages,
        }

    def _rules(self, rows: int, keys_first: bool) -> Rules:
        def oriented(table: torch.Tensor, value: float) -> torch.Tensor:
            table = table.expand(-1, -1, self.query_length, -1)
            return pad_to_tiles(table.transpose(2, 3) if keys_first else table, 2, value)

        def by_tile(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.unflatten(2, (-1, rows))

        inputs, settings = self._inputs, self._settings
        key_bias = mask = bias = ids = None
        seen = []  # Each is [batch, heads, tiles of rows, columns], where sizes may be 1.
        if self._key_bias is not None:
            key_bias = pad_to_tiles(self._key_bias, 1, -torch.inf)
            shown = key_bias != -torch.inf
            seen.append(by_tile(shown.transpose(2, 3)).any(3) if keys_first else shown)
        if self._mask is not None:
            mask = oriented(self._mask, False)
            seen.append(by_tile(mask).any(3))
        if self._bias is not None:
            bias = oriented(masking.base_2_bias(self._bias), -torch.inf)
            seen.append(by_tile(bias != -torch.inf).any(3))
        if inputs.sequence_ids is not None:
            ids = pad_to_tiles(inputs.sequence_ids.int())[:, None, None]
            tiles = by_tile(ids.transpose(2, 3))
            seen.append((tiles.amin(3) <= ids) & (ids <= tiles.amax(3)))

        spans = None
        if seen:
            columns = padded(self.query_length if keys_first else self.key_length)
            everywhere = torch.stack(torch.broadcast_tensors(*seen)).all(0)
            spans = masking.spans(everywhere.expand(-1, -1, -1, columns))
        query_bits, key_bits = inputs.query_bits, inputs.key_bits
        return Rules(
            settings.scale,
            tl.constexpr(settings.causal),
            settings.window,
            settings.softcap,
            Table.of(key_bias),
            Table.of(bias),
            Table.of(mask),
            Table.of(ids),
            Table.of(spans),
            None if query_bits is None else Table.of(pad_to_tiles(query_bits)[:, :, None]),
            None if key_bits is None else pad_to_tiles(key_bits),
            dropout.threshold(settings.dropout),
            1 / (1 - settings.dropout),
        )
