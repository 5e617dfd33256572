"""Autotuning and heuristics, whose trials never reach the user's graph."""

import pytest
import torch
import torch_xla
import triton
import triton.language as tl
from support import assert_equal, counter, pending_hlo, xla
from triton.tools.tensor_descriptor import TensorDescriptor

from torch_xla_triton import triton_call


@triton.jit
def total(x, out, n, BLOCK: tl.constexpr, EVEN: tl.constexpr = False):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(out, tl.sum(tl.load(x + index, (index < n) | EVEN, other=0)))


@triton.jit
def add_one(x, n, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + index, tl.load(x + index, index < n) + 1, index < n)


@triton.jit
def dawdle(rounds, out, n, SLOW_WHEN: tl.constexpr, BLOCK: tl.constexpr):
    """Slow if the data say so. Stores SLOW_WHEN."""
    value = 0.5
    for _ in range(tl.load(rounds + SLOW_WHEN)):
        value = tl.sin(value)
    tl.store(out, tl.where(value > 2, value, SLOW_WHEN))


def blocks(*sizes, **options):
    return [triton.Config({"BLOCK": size}, **options) for size in sizes]


def by_block(meta):
    return (triton.cdiv(meta["n"], meta["BLOCK"]),)


def dawdler(**options):
    configs = [triton.Config({"SLOW_WHEN": which, "BLOCK": 1}) for which in (0, 1)]
    return triton.autotune(configs, key=["n"], **options)(dawdle)


def chosen(kernel, rounds, n=1):
    out = torch.empty(1, device="xla")
    kernel[(1,)](xla(rounds, torch.int32) * 2, out, n)
    return out


class Subclass(triton.runtime.Autotuner):
    def run(self, *args, **kwargs):
        self.runs = getattr(self, "runs", 0) + 1
        return super().run(*args, **kwargs)


even = triton.heuristics({"EVEN": lambda args: args["n"] % args.get("BLOCK", 64) == 0})


def tuned(kernel, **options):
    return triton.autotune(blocks(64, 16), key=["n"], reset_to_zero=["out"], **options)(kernel)


@pytest.mark.parametrize(
    "make",
    [
        lambda: tuned(total),
        lambda: tuned(total, prune_configs_by={"early_config_prune": lambda c, args, **_: c[::-1]}),
        lambda: tuned(total, prune_configs_by={"perf_model": lambda BLOCK, **_: BLOCK, "top_k": 1}),
        lambda: tuned(even(total)),
        lambda: even(tuned(total)),
        lambda: Subclass(total, total.arg_names, blocks(64, 16), ["n"], ["out"], None),
    ],
)
def test_trials_add_nothing(make):
    kernel = make()
    for _ in range(3):
        out = torch.zeros(1, device="xla")
        kernel[by_block](torch.ones(100, device="xla"), out, 100)
        assert pending_hlo(out).count(" custom-call(") == 1
        assert out.item() == 100


@pytest.mark.parametrize("winner", [512, 16])
def test_the_grid_follows_the_winner(winner):
    prune = {
        "early_config_prune": lambda configs, args, **_: [
            c for c in configs if c.kwargs["BLOCK"] == winner
        ]
    }
    kernel = triton.autotune(blocks(512, 16), key=["n"], prune_configs_by=prune)(add_one)
    x = torch.randn(1000)
    on_device = xla(x)
    kernel[by_block](on_device, 1000)
    assert kernel.best_config.kwargs == {"BLOCK": winner}
    assert_equal(on_device, x + 1)


def test_restore_value_on_a_misaligned_slice():
    kernel = triton.autotune(blocks(64, 16), key=["n"], restore_value=["x"])(add_one)
    x = torch.randn(101)
    on_device = xla(x)
    kernel[by_block](x=on_device[1:].detach(), n=100)
    x[1:] += 1
    assert_equal(on_device, x)


def test_hooks_get_copies_in_trials_and_the_users_tensors_at_the_end():
    on_device = torch.ones(8, device="xla")
    calls = []

    def double(args):
        calls.append(args["x"] is on_device)
        args["x"].mul_(2)

    kernel = triton.autotune(
        blocks(8, 4, pre_hook=double), key=[], post_hook=lambda args, exception: args["x"].zero_()
    )(add_one)
    kernel[by_block](on_device, 8)
    assert calls[-1] and len(calls) > 1 and not any(calls[:-1])
    assert on_device.tolist() == [3] * 8


def test_indices_computed_in_the_same_graph():
    @triton.autotune(blocks(64, 16), key=["n"])
    @triton.jit
    def gather(x, indices, out, n, BLOCK: tl.constexpr):
        index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(
            out + index, tl.load(x + tl.load(indices + index, index < n), index < n), index < n
        )

    x, keys = torch.randn(200), torch.randperm(200)
    out = triton_call(xla(x), xla(keys).argsort(), kernel=gather, grid=by_block, out=x, n=200)
    assert_equal(out, x[keys.argsort()])


def test_configs_that_do_not_fit_or_compile_are_skipped():
    configs = [
        triton.Config({"DEPTH": depth}, num_stages=stages)
        for depth, stages in ((64, 40), (8, 2), (64, 2))
    ]

    @triton.autotune(configs, key=[])
    @triton.jit
    def gram(x, out, K, DEPTH: tl.constexpr):
        tl.static_assert(DEPTH >= 16)
        rows, result = tl.arange(0, 64)[:, None], tl.zeros((64, 64), tl.float32)
        for start in range(0, K, DEPTH):
            tile = tl.load(x + rows * K + start + tl.arange(0, DEPTH)[None, :])
            result = tl.dot(tile, tile.T, result)
        tl.store(out + rows * 64 + tl.arange(0, 64)[None, :], result)

    x, out = torch.randint(-3, 4, (64, 128)).half(), torch.empty(64, 64, device="xla")
    gram[(1,)](xla(x), out, 128)
    assert gram.best_config is configs[2]
    assert_equal(out, x.float() @ x.float().T)


def test_a_hook_that_sets_a_descriptors_block():
    def set_block(args):
        args["x"].block_shape = [args["BLOCK"]]

    @triton.autotune(blocks(64, 32, pre_hook=set_block), key=[])
    @triton.jit
    def double(x, n, BLOCK: tl.constexpr):
        x.store([tl.program_id(0) * BLOCK], x.load([tl.program_id(0) * BLOCK]) * 2)

    x = torch.randn(200)
    on_device = xla(x)
    double[by_block](TensorDescriptor.from_tensor(on_device, [4]), 200)
    assert_equal(on_device, x * 2)


@pytest.mark.gpu
def test_configs_are_timed_on_the_real_values_once_for_each_key():
    kernel, tunings = dawdler(), counter("TritonAutotunings")
    assert chosen(kernel, [200_000, 1], n=2).item() == 1
    assert chosen(kernel, [1, 200_000], n=3).item() == 0
    assert chosen(kernel, [1, 200_000], n=2).item() == 1
    assert counter("TritonAutotunings") == tunings + 2


@pytest.mark.gpu
def test_where_the_graph_may_not_be_cut(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))

    def uncut():
        with torch_xla.compile(full_graph=True):
            out = chosen(dawdler(cache_results=True), [200_000, 1])
        return out.item()

    with pytest.warns(UserWarning, match="'dawdle' takes its first valid config.*beforehand"):
        assert uncut() == 0
    assert chosen(dawdler(cache_results=True), [200_000, 1]).item() == 1
    assert uncut() == 1


@pytest.mark.host
def test_the_host_takes_the_first_config_and_stores_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    assert chosen(dawdler(cache_results=True), [5, 1]).item() == 0
    assert not list(tmp_path.rglob("*.autotune.json"))
