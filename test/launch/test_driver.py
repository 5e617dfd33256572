"""What Triton's tools need of a driver: timing, launch hooks, and replacing a kernel's IR."""

import pytest
import torch
import triton
import triton.language as tl
import triton.testing
from support import assert_equal, copy, counter, xla
from triton import knobs
from triton.backends.driver import DriverBase


def test_the_driver_meets_tritons_contract():
    driver = triton.runtime.driver.active
    assert isinstance(driver, DriverBase) and driver.is_active()
    assert driver.map_python_to_cpp_type("i32") == "int32_t"


@pytest.mark.parametrize("name", ["do_bench", "do_bench_cudagraph"])
@pytest.mark.parametrize("is_launch", [True, False])
def test_benchmarks_run_work_whose_result_is_dropped(name, is_launch, clean_graph):
    x, calls = xla(torch.randn(8)), []

    def work():
        calls.append(None)
        if not is_launch:
            return x.sin()
        copy[(1,)](x, torch.empty_like(x), 8, BLOCK=8)

    before = counter("CachedCompile") + counter("UncachedCompile")
    middle, low, high = getattr(triton.testing, name)(work, rep=1, quantiles=[0.5, 0.2, 0.8])
    assert 0 < low <= middle <= high
    assert counter("CachedCompile") + counter("UncachedCompile") - before >= len(calls) - 1 > 0


@pytest.fixture
def heard():
    events = []
    hooks = {
        knobs.runtime.launch_enter_hook: lambda metadata: events.append(metadata.get()),
        knobs.runtime.launch_exit_hook: lambda metadata: events.append("exit"),
    }
    yield events, lambda: [chain.add(hook) for chain, hook in hooks.items()]
    for chain, hook in hooks.items():
        chain.remove(hook)


def test_launch_hooks_hear_every_launch(heard):
    @triton.jit(launch_metadata=lambda grid, kernel, args: {"grid": grid[0], "n": args["n"]})
    def fill(out, n):
        tl.store(out + tl.program_id(0), n)

    events, listen = heard
    out = xla(torch.zeros(3))
    for _ in range(2):
        compiled = fill[(3,)](out, 5)
    listen()
    fill[(3,)](out, 5)
    fill[lambda meta: (2,)](out, n=6)
    compiled[1, 1, 1](out, 7)
    assert events[1::2] == ["exit"] * 3
    seen = [(event["name"], event["grid"], event["n"]) for event in events[::2]]
    assert seen == [("fill", 3, 5), ("fill", 2, 6), ("fill", 1, 7)]
    assert_equal(out, torch.tensor([7.0, 6, 5]))


@pytest.mark.gpu
@pytest.mark.parametrize("stage", ["ttir", "ttgir", "ptx"])
def test_an_override_may_write_what_the_source_only_reads(stage, tmp_path):
    @triton.jit
    def forward(a, b):
        tl.store(b + tl.arange(0, 32), tl.load(a + tl.arange(0, 32)))

    @triton.jit
    def reverse(a, b):
        tl.store(a + tl.arange(0, 32), tl.load(b + tl.arange(0, 32)))

    a, b = torch.randn(2, 32)
    on_xla = xla(a), xla(b)
    path = tmp_path / f"kernel.{stage}"
    path.write_text(reverse.warmup(*on_xla, grid=(1,)).asm[stage].replace("reverse", "forward"))
    triton.autotune([triton.Config({}, ir_override=str(path))], key=[])(forward)[(1,)](*on_xla)
    assert_equal(torch.stack(on_xla), torch.stack([b, b]))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA build of torch and a GPU")
def test_compiling_does_not_start_tritons_own_driver(run_program):
    run_program("""
        import torch, torch_xla_triton, triton
        from support import copy

        torch_xla_triton.init()
        x = torch.compile(torch.sin)(torch.ones(8, device="xla"))
        torch.cuda.init()
        compiled = copy[(1,)](x, out := torch.empty_like(x), 8, BLOCK=8)
        compiled[1, 1, 1](x, out, 8, 8)
        assert triton.runtime.driver.active.get_active_torch_device().type == "xla"
        assert out.tolist() == x.tolist() and triton.runtime.driver._default is None
    """)
