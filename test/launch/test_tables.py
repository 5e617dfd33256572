"""Kernels that load `data_ptr()` values and use them as pointers."""

import copy

import numpy as np
import pytest
import torch
import torch_xla
import triton
import triton.language as tl
from support import assert_close, assert_equal, compilations, counter, executions, xla
from table_kernels import (
    FLOATS,
    Momentum,
    accumulate,
    append,
    gather,
    gathered,
    grouped_matmul,
    products,
    sum_rows,
    table_of,
)

import torch_xla_triton
from torch_xla_triton.passes.batching import KERNEL_CALL


def rows(count, n=4):
    """Random rows on the CPU, and each as an XLA tensor of its own."""
    values = torch.randn(count, n)
    return values, [xla(row) for row in values]


def assigned(addresses):
    table = torch.zeros(len(addresses), dtype=torch.int64, device="xla")
    for position, address in enumerate(addresses):
        table[position] = address
    return table


BUILDERS = {
    "on_device": lambda a: torch.tensor(a, device="xla"),
    "moved": lambda a: torch.tensor(a).to("xla", non_blocking=True),
    "unsigned": lambda a: torch.tensor(a, dtype=torch.uint64, device="xla"),
    "numpy": lambda a: torch.from_numpy(np.array(a, np.uint64)).to("xla"),
    "copied": lambda a: torch.empty(3, dtype=torch.int64, device="xla").copy_(torch.tensor(a)),
    "assigned": assigned,
    "stacked": lambda a: torch.stack([xla([4, 4, 4]), xla(a)])[1],
    "transposed": lambda a: (xla([a, [4, 4, 4]]).t() + 0).t()[0],
    "in_inference": torch.inference_mode()(lambda a: torch.tensor(a, device="xla")),
    "added": lambda a: xla([each - 16 for each in a]) + 16,
    "indexed": lambda a: xla(a[::-1])[xla([2, 1, 0])],
    "bytes": lambda a: torch.tensor(a).view(torch.uint8).to("xla").view(torch.int64),
}


@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
def test_ways_to_build_a_table(build):
    values, tensors = rows(3)
    addresses = [tensor.data_ptr() for tensor in tensors]
    table = build(addresses)
    assert_equal(gathered(table), values)
    assert table.tolist() == addresses


@pytest.mark.gpu
def test_a_table_from_pinned_memory():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of torch")
    values, tensors = rows(3)
    pinned = torch.tensor([tensor.data_ptr() for tensor in tensors], pin_memory=True)
    assert_equal(gathered(pinned.to("xla", non_blocking=True)), values)


def test_writes_reach_views_and_offsets():
    a, b, sources = torch.randn(4), torch.randn(3, 4), torch.randn(3, 4)
    x, y, z = xla(a), xla(b), xla(sources)
    last = y[2]
    targets = xla([x.data_ptr(), y[1:].data_ptr(), y.data_ptr() + 32])
    accumulate[(3,)](targets, table_of(z.unbind()), 2.0, N=4)
    b[1:] += 2 * sources[1:]
    assert_close(last, b[2])
    assert_close(y, b)
    assert_close(x, a + 2 * sources[0])


@pytest.mark.parametrize("address_of", [lambda t: t, torch.Tensor.untyped_storage])
def test_memory_is_in_the_order_that_cuda_has(address_of):
    values = torch.randn(2, 4)
    transposed = xla(values).t() * 2
    start = address_of(transposed).data_ptr()
    assert_equal(gathered(xla([start, start + 16])), values * 2)


def test_a_tensor_is_both_named_and_passed():
    values = torch.randn(4, 4)
    x = xla(values)
    gather[(2,)](table_of([x[3], x[2]]), x, 4)
    assert_equal(x, values[[3, 2, 2, 3]])


def test_null_pointers():
    values, tensors = rows(1)
    assert_equal(gathered(xla([0, tensors[0].data_ptr()])), torch.cat([0 * values, values]))
    assert_equal(gathered(xla([0, 0])), torch.zeros(2, 4))
    assert_equal(gathered(table_of(tensors * 2)), values[[0, 0]])


def test_many_tensors():
    values, tensors = rows(70)
    assert_equal(gathered(table_of(tensors)), values)


def test_an_address_as_an_integer(clean_graph):
    @triton.jit
    def double(address, offset):
        pointer = (address + offset).to(FLOATS) + tl.arange(0, 4)
        tl.store(pointer, 2 * tl.load(pointer))

    values = torch.randn(5, 8)
    x, counts = xla(values), []
    for row in range(5):
        double[(1,)](x.data_ptr() + 32 * row, 16)
        torch_xla.sync()
        counts.append(compilations())
    assert counts[1] == counts[-1]
    assert_equal(x, torch.cat([values[:, :4], 2 * values[:, 4:]], 1))


def test_a_table_of_tables():
    @triton.jit
    def negate(outer):
        inner = tl.load(outer + tl.program_id(0)).to(tl.pointer_type(tl.int64))
        pointer = tl.load(inner + tl.program_id(1)).to(FLOATS) + tl.arange(0, 4)
        tl.store(pointer, -tl.load(pointer))

    values, tensors = rows(4)
    inner = [table_of(tensors[:2]), table_of(tensors[1:])[1:]]
    negate[(2, 2)](table_of(inner))
    assert_equal(torch.stack(tensors), -values)


def test_addresses_that_are_only_compared():
    @triton.jit
    def sums(starts, ends, skipped, out):
        start, end = tl.load(starts + tl.program_id(0)), tl.load(ends + tl.program_id(0))
        total = 0.0
        for address in range(start, end, 4):
            total += tl.where(address == skipped, 0, tl.load(address.to(FLOATS)))
        tl.store(out + tl.program_id(0), total)

    (values, tensors), out = rows(2), torch.empty(2, device="xla")
    starts = table_of(tensors)
    sums[(2,)](starts, starts + xla([16, 12]), tensors[0][1:].data_ptr(), out)
    assert_close(out, [values[0, [0, 2, 3]].sum(), values[1, :3].sum()])


def test_a_pointer_moves_to_the_same_place_in_another_tensor():
    @triton.jit
    def mirror(x, starts):
        offset = x.to(tl.int64) - tl.load(starts)
        tl.store((tl.load(starts + 1) + offset).to(FLOATS), tl.load(x))

    values, tensors = rows(2)
    mirror[(1,)](tensors[0][2:], table_of(tensors))
    values[1, 2] = values[0, 2]
    assert_equal(torch.stack(tensors), values)


def test_a_choice_between_an_argument_and_a_table():
    @triton.jit
    def choose(table, default, out):
        address = tl.load(table + tl.program_id(0))
        pointer = tl.where(address == 0, default.to(tl.int64), address).to(FLOATS)
        tl.store(out + tl.program_id(0), tl.load(pointer))

    (values, tensors), out = rows(2), torch.empty(2, device="xla")
    choose[(2,)](xla([0, tensors[1].data_ptr()]), tensors[0], out)
    assert_equal(out, values[:, 0])


def test_offsets_from_an_argument_are_no_table(lowered_calls, clean_graph):
    @triton.jit
    def pick(x, offsets, out):
        address = x.to(tl.int64) + tl.load(offsets + tl.arange(0, 2))
        tl.store(out + tl.arange(0, 2), tl.load(address.to(FLOATS)))

    values, out, before = torch.randn(4), torch.empty(2, device="xla"), executions()
    pick[(1,)](xla(values), xla([4, 12])[xla([1, 0])], out)
    assert [call.target for call in lowered_calls] == [KERNEL_CALL] and executions() == before
    assert_equal(out, values[[3, 1]])


def test_a_table_from_the_host_cuts_no_graph(clean_graph):
    (values, tensors), before = rows(2), executions()
    doubled = [tensor * 2 for tensor in tensors]
    out = gathered(table_of(doubled))
    del doubled
    assert executions() == before
    assert_equal(out, values * 2)


def test_a_kept_table_follows_its_tensors_and_its_own_changes():
    values, tensors = rows(3)
    table = table_of(tensors[:2])
    for _ in range(3):
        tensors[0].mul_(2)
        values[0] *= 2
        assert_equal(gathered(table), values[:2])
        torch_xla.sync()
    table[0] = tensors[2].data_ptr()
    assert_equal(gathered(table), values[[2, 1]])


@pytest.mark.parametrize("is_computed", [False, True])
def test_a_write_leaves_copies_and_earlier_readers_alone(is_computed):
    values = torch.randn(4)
    first = xla(values) + 1
    if is_computed:
        torch_xla.sync()
    second, source, kept, product = first.clone(), first.clone(), first.clone(), first * 3
    accumulate[(2,)](table_of([first, second]), table_of([source, source]), 2.0, N=4)
    assert_close(first, 3 * (values + 1))
    torch_xla.sync()
    expected = torch.tensor([[3.0], [1], [1], [3]]) * (values + 1)
    assert_close(torch.stack([second, source, kept, product]), expected)


def test_only_what_may_be_written_is_updated_and_in_its_own_buffer(lowered_calls):
    (values, [target, source]), buffers = rows(2, 1024), set()
    tables = table_of([target]), table_of([source])
    for _ in range(3):
        accumulate[(1,)](*tables, 1.0, N=1024)
        torch_xla.sync(wait=True)
        buffers.add(torch_xla._XLAC._unsafe_buffer_pointer(target))
    assert len(buffers) == 1 and len(lowered_calls[-1].aliases) == 1
    assert_close(target, values[0] + 3 * values[1])


def test_grouped_matmul():
    shapes = (5, 20, 7), (17, 3, 16), (1, 1, 1)
    lefts = [torch.randn(m, k) for m, k, _ in shapes]
    rights = [torch.randn(n, k) for _, k, n in shapes]
    on_device = [xla(b).t() for b in rights]
    results = grouped_matmul(list(map(xla, lefts)), on_device, BLOCK=16)
    for a, b, result in zip(lefts, rights, results, strict=True):
        assert_close(result, a @ b.t())


def test_tuning_writes_nothing_through_a_table():
    configs = [triton.Config({"N": 4}, num_warps=warps) for warps in (1, 4)]
    values, [target, source] = rows(2)
    triton.autotune(configs, key=[])(accumulate)[(1,)](table_of([target]), table_of([source]), 1.0)
    assert_close(target, values.sum(0))


@pytest.mark.gpu
def test_tuning_times_a_launch_with_a_table():
    tuned = triton.autotune([triton.Config({"BLOCK": n}) for n in (16, 32)], key=[])(products)
    a, b = torch.randn(2, 256, 256)
    [result] = grouped_matmul([xla(a)], [xla(b)], tuned)
    assert_close(result, a @ b, atol=1e-3, rtol=1e-3)
    assert all(0 < times[0] < 1000 for times in tuned.configs_timings.values())


@pytest.mark.parametrize("is_replayed", [pytest.param(False, marks=pytest.mark.sweep), True])
def test_an_optimizer_of_one_launch(is_replayed, clean_graph):
    reference = torch.nn.Sequential(torch.nn.Linear(9, 11), torch.nn.Tanh(), torch.nn.Linear(11, 2))
    model = copy.deepcopy(reference).to("xla")
    ours, theirs = Momentum(model.parameters()), torch.optim.SGD(reference.parameters(), 0.1, 0.9)

    def step(batch):
        model(batch).square().mean().backward()
        ours.step(0.1)

    run, counts = torch_xla_triton.replay(step) if is_replayed else step, []
    replays = counter("TritonReplays")
    for batch in torch.randn(6, 5, 9):
        run(xla(batch))
        torch_xla.sync()
        counts.append(compilations())
        reference(batch).square().mean().backward()
        theirs.step()
        theirs.zero_grad()
    assert counts[2] == counts[-1]
    assert (counter("TritonReplays") - replays >= 3) == is_replayed
    for actual, expected in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("is_one_pool", [pytest.param(False, marks=pytest.mark.sweep), True])
def test_a_paged_cache(is_one_pool):
    pool = torch.empty(6, 2, 4, device="xla")
    free = list(pool) if is_one_pool else [torch.empty(2, 4, device="xla") for _ in range(6)]
    order = iter(torch.randperm(6).tolist())
    pages, lengths = torch.zeros(2, 4, dtype=torch.int64, device="xla"), xla([0, 0])
    tokens, sizes = torch.randn(5, 2, 4), {"PAGES": 4, "ROWS": 2, "N": 4}
    for step, new in enumerate(tokens):
        if step % 2 == 0:
            pages[:, step // 2] = xla([free[next(order)].data_ptr() for _ in range(2)])
        append[(2,)](pages, lengths, xla(new), **sizes)
        lengths += 1
        sum_rows[(2,)](pages, lengths, out := torch.empty(2, 4, device="xla"), **sizes)
        assert_close(out, tokens[: step + 1].sum(0))


def test_one_graph_runs_on_buffers_that_move(clean_graph):
    """On a GPU, the call's CUDA graph is replayed, and has to be given the new addresses."""
    held, counts = [], []
    for _ in range(5):
        values, tensors = rows(3)
        doubled = [tensor * 2 for tensor in tensors]
        order = torch.randperm(3)
        out = gathered(table_of([doubled[i] for i in order])) + 1
        held.append((tensors, out, values[order] * 2 + 1))
        del doubled
        torch_xla.sync()
        counts.append(compilations())
    assert counts[1] == counts[-1]
    for _, out, expected in held:
        assert_close(out, expected)


def test_replay_notices_that_a_kept_table_has_changed():
    values, tensors = rows(3)
    table, replays = assigned([each.data_ptr() for each in tensors[:2]]), counter("TritonReplays")
    step = torch_xla_triton.replay(lambda: gathered(table))
    for _ in range(5):
        tensors[0].add_(1)
        values[0] += 1
        assert_equal(step(), values[:2])
    assert counter("TritonReplays") > replays
    table.copy_(table_of(tensors[1:]))
    assert_equal(step(), values[1:])
    del tensors[2]
    with pytest.raises(ValueError, match="in no live tensor"):
        step()


def test_replay_follows_arguments_only_if_the_table_does():
    values, tensors = rows(6)
    table, address = table_of(tensors[:1]), tensors[0].data_ptr()
    of_argument = torch_xla_triton.replay(lambda x: gathered(table_of([x])) + gathered(table))
    replays = counter("TritonReplays")
    for x, expected in zip(tensors, values, strict=True):
        assert_close(of_argument(x)[0], expected + values[0])
    assert counter("TritonReplays") > replays
    for step in lambda x: gathered(table) + x, lambda x: gathered(xla([address])) + x:
        step = torch_xla_triton.replay(step)
        for which in 0, 0, 0, 0, 1:
            assert_close(step(tensors[which])[0], values[0] + values[which])


def test_replay_refuses_a_table_that_it_computes():
    _, tensors = rows(2)
    table = table_of(tensors)
    step = torch_xla_triton.replay(lambda order: gathered(table[order]))
    with pytest.raises(NotImplementedError, match="'table' holds addresses that are computed"):
        step(xla([1, 0]))


def test_torch_compile_breaks_its_graph(fresh_compiler):
    values, [target, source] = rows(2)
    kept = table_of([target])

    def step(x):
        doubled = x * 2
        accumulate[(1,)](kept, table_of([doubled]), 1.0, N=4)
        return target + doubled

    compiled = torch.compile(step)
    for count in 2, 3:
        assert_close(compiled(source), values[0] + 2 * count * values[1])
    with pytest.raises(Exception, match="'gather' takes a table of pointers"):
        torch.compile(gathered, fullgraph=True)(kept)


def test_a_custom_operator_makes_its_table_in_a_compiled_graph(fresh_compiler):
    @torch.library.custom_op("tables::stack", mutates_args=())
    def stack(tensors: list[torch.Tensor]) -> torch.Tensor:
        return gathered(table_of(tensors))

    stack.register_fake(lambda tensors: torch.stack(tensors))
    compiled = torch.compile(lambda x, y: stack([x * 2, y]) + 1, fullgraph=True)
    for _ in range(2):
        values, tensors = rows(2)
        assert_close(compiled(*tensors), values * torch.tensor([[2], [1]]) + 1)


def test_a_compiled_graph_may_not_change_what_a_kept_table_names(fresh_compiler):
    values, [target, source] = rows(2)
    targets, sources = table_of([target]), table_of([source])

    @torch.library.custom_op("tables::add_", mutates_args=["x"])
    def add_(x: torch.Tensor, y: torch.Tensor, is_kept: bool) -> None:
        accumulate[(1,)](targets if is_kept else table_of([x]), sources, 1.0, N=4)

    def stale_read(x, y):
        add_(x, y.mul_(2), False)

    for name, function in ("targets", lambda x, y: add_(x, y, True)), ("sources", stale_read):
        with pytest.raises(NotImplementedError, match=f"'{name}' points to a tensor that the"):
            torch.compile(function, fullgraph=True)(target, source)
    torch.compile(lambda x, y: add_(x, y, False), fullgraph=True)(target, source)
    assert_close(target, values.sum(0))


def test_a_loop_body_and_vmap_are_refused():
    from torch_xla.experimental.scan import scan

    values, tensors = rows(2)
    table = table_of(tensors)
    with pytest.raises(Exception, match="'gather' takes a table of pointers"):
        scan(lambda carry, x: (carry + gathered(table), x), xla(values), xla(values))
    with pytest.raises(NotImplementedError, match=r"'targets' is a table .* vmap"):
        torch.vmap(lambda t: (accumulate[(1,)](table, t, 1.0, N=4), t)[1])(table[:, None])
    assert_equal(torch.stack(tensors), values)


@pytest.mark.parametrize(
    ("address", "message"),
    [
        (lambda x: xla([1.0]).data_ptr(), "is in no live tensor"),
        (lambda x: x.data_ptr() + 4096, "is in no live tensor"),
        (lambda x: x.data_ptr() - 4096, "is in no live tensor"),
        (lambda x: torch.ones(4).data_ptr(), "is in no XLA tensor"),
        (lambda x: 12345, "is in no XLA tensor"),
    ],
)
def test_an_address_of_no_tensor_is_refused(address, message):
    values, [x] = rows(1)
    for addresses in [x.data_ptr(), address(x)], [address(x)] * 2:
        with pytest.raises(ValueError, match=f"'accumulate': argument 'targets' .*{message}"):
            accumulate[(2,)](xla(addresses), table_of([x, x]), 1.0, N=4)
    assert_equal(x, values[0])


def test_a_true_address_among_sizes_is_refused():
    x = xla(torch.randn(1, 1))
    with pytest.raises(ValueError, match="'problems' holds 0x7f0012345600"):
        products[(1,)](xla([[x.data_ptr(), 0x7F0012345600, x.data_ptr(), *[1] * 7]]), BLOCK=16)


def test_stale_entries_outside_the_argument_do_no_harm():
    values, tensors = rows(3)
    table = table_of(tensors)
    del tensors[2]
    assert_equal(gathered(table[:2]), values[:2])


@pytest.mark.host
def test_a_tensor_on_another_device_is_refused():
    other = torch.ones(4, device="xla:1")
    with pytest.raises(ValueError, match="'table' points to a tensor on xla:1"):
        gathered(xla([other.data_ptr()]))


def test_a_kernel_may_not_write_its_table():
    @triton.jit
    def advance(table):
        tl.store(tl.load(table).to(FLOATS), 0)
        tl.store(table, tl.load(table) + 4)

    _, tensors = rows(1)
    with pytest.raises(NotImplementedError, match="'table' lets the kernel write to the memory"):
        advance[(1,)](table_of(tensors))


def test_a_pointer_of_unknown_origin_is_refused():
    @triton.jit
    def from_halves(halves):
        address = tl.load(halves).to(tl.int64) | tl.load(halves + 1).to(tl.int64) << 32
        tl.store(address.to(FLOATS), 0)

    _, tensors = rows(1)
    with pytest.raises(NotImplementedError, match="'from_halves' makes a pointer from a number"):
        from_halves[(1,)](table_of(tensors).view(torch.int32))
