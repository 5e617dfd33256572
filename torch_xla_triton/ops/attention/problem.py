"""One call of attention, as every implementation gets it."""

import functools
import json
from typing import NamedTuple

import torch

from torch_xla_triton.launch import stored_calls


class Inputs(NamedTuple):
    # [batch, heads, length, size], or [batch, length, heads, size] if `Settings.heads_last`.
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    # Booleans, and numbers to add to the scores. Both are [batch, heads, queries, keys], where any
    # size but the last may be 1.
    mask: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    # [heads]: a score that takes part in each softmax, and has no value.
    sinks: torch.Tensor | None = None
    # [batch, length]: a query sees only the keys that have its id.
    sequence_ids: torch.Tensor | None = None
    # Random odd int32s, [batch, heads, queries] and [keys]. See Note [Dropout in attention].
    query_bits: torch.Tensor | None = None
    key_bits: torch.Tensor | None = None


class Settings(NamedTuple):
    scale: float
    causal: bool
    # A query sees only the keys that are fewer than this many positions away.
    window: int | None
    softcap: float | None
    dropout: float
    heads_last: bool
    needs_bias_grad: bool
    may_use_cudnn: bool
    # Under SPMD, whether the inputs are one device's shards already.
    on_shards: bool
    # Whether cuDNN's log-sums too are saved in base 2. When sizes change, one pass may run padded
    # and the other not, and so by different implementations.
    always_base_2: bool = False

    @property
    def heads_dim(self) -> int:
        return 2 if self.heads_last else 1

    @property
    def length_dim(self) -> int:
        return 1 if self.heads_last else 2

    def to_json(self) -> str:
        fields = self._asdict()
        if not self.always_base_2:  # No exported program has it.
            del fields["always_base_2"]
        return json.dumps({"format": stored_calls.FORMAT, **fields})

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def from_json(text: str) -> "Settings":
        """Exported programs hold this text: a new field needs a default, and a new format."""
        fields = json.loads(text)
        stored_calls.check_format(fields.pop("format", 1), "attention")
        return Settings(**fields)


class Outputs(NamedTuple):
    output: torch.Tensor
    # [batch, heads, queries]: the logarithm of each softmax's denominator. cuDNN's is natural, and
    # that of our kernels is in base 2.
    #
    # A bias such as finfo.min makes a row's greatest score so large that adding to it changes
    # nothing. So with a bias, this is twice as long: those peaks, and then what they leave over.
    log_sums: torch.Tensor


class Gradients(NamedTuple):
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    bias: torch.Tensor | None = None
    sinks: torch.Tensor | None = None
