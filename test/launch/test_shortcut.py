"""A launch that was seen before is repeated in C++, and must behave as the first one did."""

import pytest
import torch
import triton
import triton.language as tl
from support import add, assert_equal, over, stored, xla


def store_source(out, a=1, b=2, TYPE: tl.constexpr = tl.int64, SIGN: tl.constexpr = "plus"):
    value = tl.full([], 10, tl.int64) * a + b
    tl.store(out, (value if SIGN == "plus" else -value).to(TYPE))


@pytest.fixture
def store():
    return triton.jit(store_source)


def test_launches_that_look_alike_are_told_apart(store):
    cases = [
        ((3, 4), {}, 34),
        ((3,), {"b": 4}, 34),
        ((), {"b": 3, "a": 4}, 43),
        ((), {"a": 3, "b": 4}, 34),
        ((), {"b": 3}, 13),
        ((3 + 2**32, 4), {}, 34 + 10 * 2**32),
        ((0, 2**63 + 2**11), {"TYPE": tl.uint64}, 2**63 + 2**11),
        ((0, 2**63 + 2**12), {"TYPE": tl.uint64}, 2**63 + 2**12),
        ((30, 4), {"TYPE": tl.int8}, 304 - 256),
        ((30, 4), {"TYPE": tl.int16}, 304),
        ((30, 4), {"TYPE": tl.constexpr(tl.int8)}, 304 - 256),
        ((3, 4), {"SIGN": "plus"}, 34),
        ((3, 4), {"SIGN": "plux"}, -34),
        ((3, 4), {"SIGN": "plús"}, -34),
    ]
    for args, kwargs, expected in cases * 2:
        assert stored(store, *args, **kwargs) == expected


def test_a_changed_debug_setting_compiles_again(store, monkeypatch):
    out = torch.empty(1, device="xla")
    assert not any(store[(1,)](out).metadata.debug for _ in range(3))
    monkeypatch.setattr(triton.knobs.runtime, "debug", True)
    assert store[(1,)](out).metadata.debug


@pytest.mark.skipif(triton.__version__ < "3.9", reason="its launches do not ask the hook")
def test_a_new_pipeline_hook_compiles_again(store, monkeypatch):
    out = torch.empty(1, device="xla")
    [plain] = {store[(1,)](out).hash for _ in range(3)}
    monkeypatch.setattr(triton.knobs.runtime, "add_stages_inspection_hook", lambda *_: ("a", "1"))
    assert store[(1,)](out).hash != plain


@pytest.mark.parametrize("where", ["kernel", "class"])
def test_a_replaced_run_sees_every_launch(store, monkeypatch, where):
    assert stored(store, 3) == 32
    owner, grids = store if where == "kernel" else type(store), []
    run = owner.run

    def watch(*args, grid, **kwargs):
        grids.append(grid)
        return run(*args, grid=grid, **kwargs)

    monkeypatch.setattr(owner, "run", watch)
    assert [stored(store, 3), stored(store, 3)] == [32, 32]
    assert grids == [(1,), (1,)]


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("is_warm", [False, True])
@pytest.mark.parametrize("is_callable", [False, True])
def test_a_launcher_made_outside_a_compiled_function(is_warm, is_callable):
    kernel = triton.jit(add.fn)
    x, y = torch.randn(2, 8)
    if is_warm:
        over(kernel, x, xla(x), xla(y), xla(x))

    @torch.compile(backend="openxla", fullgraph=True)
    def step(launch, x, y):
        out = torch.zeros_like(x)
        launch(x, y, out, 8, BLOCK=4)
        return out

    def launcher(blocks):
        return kernel[(lambda meta: (blocks,)) if is_callable else (blocks,)]

    for blocks in (2, 1):
        expected = (x + y) * (torch.arange(8) < 4 * blocks)
        assert_equal(step(launcher(blocks), xla(x), xla(y)), expected)


@pytest.mark.usefixtures("fresh_compiler")
def test_dynamo_compiles_nothing_of_a_launch_that_it_skips():
    @torch.compiler.disable(recursive=False)
    def launch(x, y):
        add[lambda meta: (1,)](x.view(-1), y, x.view(-1), 8, BLOCK=8)
        add[(1,)](x, y, x, 8, BLOCK=8)

    def step(x, y):
        launch(x, y)

    x, y = torch.randn(2, 8)
    total, addend = xla(x), xla(y)
    step(total, addend)
    torch._dynamo.utils.counters.clear()
    torch.compile(step, backend="openxla")(total, addend)
    assert_equal(total, x + y + y + y + y)
    assert torch._dynamo.utils.counters["graph_break"].total() == 1
