"""Runs of small launches, which go to XLA as one custom call."""

import random

import pytest
import torch
import torch_xla
import torch_xla.debug.metrics as metrics
import triton
import triton.language as tl
from support import add, affine, assert_equal, counter, fill, over, xla

import torch_xla_triton

RUN = 20
MODULUS = tl.constexpr(10007)


@pytest.fixture
def batches(clean_graph):
    """How many batches have been compiled since the test began."""
    metrics.clear_counters()
    return lambda: counter("TritonBatches")


def chain(x, y, links=RUN):
    for _ in range(links):
        out = torch.empty_like(x)
        over(add, x, x, y, out)
        x = out
    return x


def random_values(*shape):
    return torch.randint(2, 99, shape, dtype=torch.int32)


@pytest.mark.parametrize(("links", "expected"), [(15, 0), (16, 1), (128 + 15, 1), (128 + 16, 2)])
def test_only_long_runs_are_batched(batches, links, expected):
    x, y = random_values(2, 11)
    assert_equal(chain(xla(x), xla(y), links), x + links * y)
    assert batches() == expected


def test_large_launches_are_left_to_xla(batches):
    x, y = random_values(2, 1 << 19)
    out = xla(x)
    for _ in range(RUN):
        add[(1,)](out, xla(y), out, 8, BLOCK=8)
    assert_equal(out, x + RUN * y * (torch.arange(len(x)) < 8))
    assert batches() == 0


def test_a_batch_follows_its_buffers(batches):
    held = []  # So that no address comes round again.
    y = random_values(12)
    step = xla(y)
    for x in random_values(4, 12):
        held += [start := xla(x), chain(start, step)]
        torch_xla.sync()
        assert_equal(held[-1], x + RUN * y)
    assert batches() == 1


def test_independent_updates_between_other_operators(batches):
    starts = [random_values(size) for size in range(3, 3 + RUN)]
    weights = list(map(xla, starts))
    for _ in range(3):
        for weight in weights:
            over(add, weight, weight, weight * 2, weight)
        torch_xla.sync()
    for weight, start in zip(weights, starts, strict=True):
        assert_equal(weight, 27 * start)
    assert batches() == 1


def test_launches_with_no_input(batches):
    outputs = [torch.empty(size, device="xla") for size in range(3, 3 + RUN)]
    for out in outputs:
        over(fill, out, out, 7.0)
    assert_equal(torch.cat(outputs), torch.full((sum(map(len, outputs)),), 7.0))
    assert batches() == 1


def test_equal_values_that_xla_merges_keep_their_own_memory(batches):
    x = random_values(13)
    source = xla(x)
    updated = source * 3
    for _ in range(RUN):
        over(add, updated, updated, source * 3, updated)
    assert_equal(updated, 3 * x * (RUN + 1))
    assert batches() == 1


def test_changing_scalars(batches):
    x = random_values(14)
    value, total = xla(x), 0
    for step in range(3):
        for shift in range(2 + step * RUN, 2 + (step + 1) * RUN):
            over(affine, value, value, value, 1, shift)
            total += shift
        torch_xla.sync()
        assert_equal(value, x + total)
    assert batches() > 0


@pytest.mark.parametrize("how", ["compile", "replay"])
def test_without_tracing(batches, how):
    step = {
        "compile": torch.compile(chain, backend="openxla", fullgraph=True),
        "replay": torch_xla_triton.replay(chain),
    }[how]
    for x, y in random_values(4, 2, 15 + len(how)):
        assert_equal(step(xla(x), xla(y)), x + RUN * y)
    assert batches() > 0


@pytest.mark.host
def test_a_failure_names_its_own_kernel(run_program):
    process = run_program(
        """
        import torch, torch_xla_triton
        from support import affine, copy, over
        torch_xla_triton.init()

        x, out = torch.ones(4, device="xla"), torch.empty(4, device="xla")
        for _ in range(20):
            over(affine, x, x, x, 1.0, 2.0)
        copy[(1,)](x, out, 1000, BLOCK=1024)
        print(out.cpu())
        """,
        check=False,
    )
    assert process.returncode == 1 and "Triton kernel 'copy' failed" in process.stderr
    assert "'affine'" not in process.stderr


@triton.jit
def mix(first, second, kept, new, other):
    """Updates `kept`, and fills `new` and `other`. Any of the three may be None."""
    index = tl.arange(0, 8)
    value = (3 * tl.load(first + index) + 5 * tl.load(second + index)) % MODULUS
    if kept is not None:
        value = (value + 7 * tl.load(kept + index)) % MODULUS
        tl.store(kept + index, value)
    if new is not None:
        tl.store(new + index, value + 1)
    if other is not None:
        tl.store(other + index, value + 2)


def launch_mix(rng, pool):
    """`pool` pairs each CPU tensor with its XLA twin. Recent ones are used most."""
    first, second, kept = (rng.choice(pool[-rng.choice([1, 3, 12]) :]) for _ in range(3))
    updates, outputs = rng.choice([(True, 0), (True, 1), (False, 1), (False, 1), (False, 2)])
    new = [
        torch.empty(rng.choice([8, 8, 16]), dtype=torch.int32, device="xla") for _ in range(outputs)
    ]
    mix[(1,)](first[1], second[1], kept[1] if updates else None, *[*new, None, None][:2])

    value = (3 * first[0] + 5 * second[0]) % MODULUS.value
    if updates:
        value = kept[0].copy_((value + 7 * kept[0]) % MODULUS.value)
    pool += [(value + 1 + i, tensor) for i, tensor in enumerate(new)]


@pytest.mark.parametrize("seed", range(12))
def test_random_program(batches, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    pool = [(values, xla(values)) for values in random_values(4, 8)]
    for _ in range(150):
        action = rng.random()
        if action < 0.02:
            pool.append(tuple(tensor.clone() for tensor in rng.choice(pool[-4:])))
        elif action < 0.04:
            pool.append(tuple(tensor + 9 for tensor in rng.choice(pool)))
        else:
            launch_mix(rng, pool)
        while len(pool) > 6 + seed:
            del pool[rng.randrange(len(pool) - 1)]
    torch_xla.sync()
    for expected, actual in pool:
        assert_equal(actual.cpu()[:8], expected)
    assert batches() > 0
