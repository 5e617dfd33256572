"""From a draw's key to uniform bits, fractions and integers. See Note [Random numbers].

The bits are SplitMix64's: a hash of a counter, which XLA fuses into whatever uses them. Each int64
here stands for the unsigned number with the same bits.
"""

from collections.abc import Sequence

import torch

from torch_xla_triton.xla import xlac
from torch_xla_triton.xla.random_state import STRIDE, signed

_MIXING = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
_LOW_HALF = (1 << 32) - 1


def top(words: torch.Tensor, bits: int) -> torch.Tensor:
    return (words >> 64 - bits) & ((1 << bits) - 1)


def _output(state: torch.Tensor) -> torch.Tensor:
    state = state + signed(STRIDE)
    for shift, factor in _MIXING:
        state = (state ^ top(state, 64 - shift)) * signed(factor)
    return state ^ top(state, 64 - 31)


def words(key: torch.Tensor, shape: Sequence[int], count: int = 1) -> list[torch.Tensor]:
    """That many independent tensors of uniform bits. No two elements are equal."""
    states = xlac.iota(shape, key, "s64") * signed(count * STRIDE) + _output(key)
    return [_output(states + signed(which * STRIDE)) for which in range(count)]


def halves(key: torch.Tensor) -> torch.Tensor:
    """One uniform word, as two int32 values."""
    word = _output(key)
    return torch.stack([word, word >> 32]).int()


def fraction(words: torch.Tensor, dtype: torch.dtype, bits: int = 63) -> torch.Tensor:
    """Uniform in (0, 1], and as fine near 0 as that many of the top bits allow."""
    return (top(words, bits).to(dtype) + 0.5) * 2.0**-bits


def high_product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """The top 64 bits of the 128. With uniform bits on one side, it is uniform below the other."""
    (a, b), (c, d) = ((top(side, 32), side & _LOW_HALF) for side in (left, right))
    middle = a * d + top(b * d, 32)
    return a * c + top(middle, 32) + top(b * c + (middle & _LOW_HALF), 32)


def below(bound: torch.Tensor, coarse: torch.Tensor, fine: torch.Tensor) -> torch.Tensor:
    """`high_product` with 128 uniform bits. With 64, a bound near 2^64 would favour some values."""
    rest, sign = coarse * bound, signed(1 << 63)
    carries = (rest + high_product(fine, bound)) ^ sign < rest ^ sign
    return high_product(coarse, bound) + carries.long()
