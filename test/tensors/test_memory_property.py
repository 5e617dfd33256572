"""Random programs of views, in-place operations and launches, against the same on CPU tensors."""

import random

import pytest
import torch
import torch_xla
import triton
import triton.language as tl
from kernels import assert_equal, xla

UNSPECIALIZED = ["columns", "n", "shift", "x_row", "x_column", "out_row", "out_column"]


@triton.jit(do_not_specialize=UNSPECIALIZED)
def accumulate(x, out, columns, n, shift, x_row, x_column, out_row, out_column):
    """Adds `x + shift` to the first `n` elements of `out`."""
    index = tl.arange(0, 64)
    row, column = index // columns, index % columns
    value = tl.load(x + row * x_row + column * x_column, index < n)
    target = out + row * out_row + column * out_column
    total = tl.load(target, index < n) + value + shift
    tl.debug_barrier()
    tl.store(target, total, index < n)


def random_view(rng, shape):
    def span(size):
        start = rng.randrange(size)
        return slice(start, rng.randint(start + 1, size), rng.choice([1, 1, 2]))

    rows, columns = span(shape[0]), span(shape[1])
    return rng.choice(
        [
            lambda t: t[rows],
            lambda t: t[:, columns],
            lambda t: t[rows.start][None],
            lambda t: t.t(),
            lambda t: t.detach(),
            lambda t: t.chunk(2)[-1],
            lambda t: t.contiguous(),
            lambda t: t.reshape(1, -1),
            lambda t: t.reshape(shape[::-1]),
            lambda t: t.clone(memory_format=torch.contiguous_format),
        ]
    )


def launch(rng, source, target):
    shape = [min(sizes) for sizes in zip(source[0].shape, target[0].shape, strict=True)]
    (x, x_xla), (out, out_xla) = (
        [t if list(t.shape) == shape else t[: shape[0], : shape[1]] for t in pair]
        for pair in (source, target)
    )
    n, shift = rng.randint(1, out.numel()), rng.randint(2, 9)
    try:
        accumulate[(1,)](x_xla, out_xla, shape[1], n, shift, *x_xla.stride(), *out_xla.stride())
    except NotImplementedError:
        assert x.untyped_storage() is out.untyped_storage()
        assert not (x.is_contiguous() and out.is_contiguous())
        return False
    out += (x + shift) * (torch.arange(out.numel()) < n).view(shape)
    return True


@pytest.mark.filterwarnings("ignore:.*a stride of its base")
@pytest.mark.parametrize("seed", range(30))
def test_random_program(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    launched = 0
    with torch.inference_mode(seed % 3 == 0):
        pool = [(t, xla(t)) for t in (torch.randint(1, 99, shape) for shape in ((6, 8), (4, 4)))]
        while launched < 6:
            pair = rng.choice(pool)
            action = rng.random()
            if action < 0.5:
                derive = random_view(rng, tuple(pair[0].shape))
                # torch_xla can fail on a view of an alias that has not been used since a write.
                pair[1].clone()
                pool.append(tuple(map(derive, pair)))
            elif action < 0.62:
                amount = rng.randint(2, 9)
                for tensor in pair:
                    tensor.add_(amount)
            elif action < 0.66:
                torch_xla.sync()
            else:
                launched += launch(rng, rng.choice(pool), pair)
        # One graph, in place of one for each tensor.
        assert_equal(*(torch.cat([pair[side].flatten() for pair in pool]) for side in (1, 0)))
