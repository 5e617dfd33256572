"""Aliases, views and writes behave as CUDA memory does."""

import pytest
import torch
import torch_xla
import triton
import triton.language as tl
from support import (
    add,
    affine,
    assert_close,
    assert_equal,
    copy,
    counter,
    fill,
    over,
    pending_hlo,
    xla,
)


@triton.jit
def two_outputs(x, plus_one, tripled):
    index = tl.arange(0, 2)
    value = tl.load(x + index)
    tl.store(plus_one + index, value + 1)
    tl.store(tripled + index, value * 3)


@triton.jit
def zero_every_other(x, stride, n, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    tl.store(x + index * stride, 0, (index < n) & (index % 2 == 0))


@triton.jit
def reverse(x, out, n):
    index = tl.program_id(0)
    tl.store(out + index, tl.load(x + n - 1 - index))


@triton.jit
def fill_both(first, second, N: tl.constexpr, first_step=1, second_step=1):
    tl.store(first + tl.arange(0, N) * first_step, 1)
    tl.debug_barrier()
    tl.store(second + tl.arange(0, N) * second_step, 2)


@triton.jit
def copy_rows(x, out, x_row, out_row, COLUMNS: tl.constexpr):
    row, column = tl.program_id(0), tl.arange(0, COLUMNS)
    tl.store(out + row * out_row + column, tl.load(x + row * x_row + column))


def in_memory(tensor, count):
    out = torch.empty(count, dtype=tensor.dtype, device="xla")
    over(copy, out, tensor, out)
    return out.tolist()


@pytest.mark.parametrize("make", [torch.empty_like, torch.zeros_like, torch.clone, torch.sin])
def test_equal_outputs_stay_apart(make):
    x = xla([1.0, 2.0])
    plus_one, tripled = make(x), make(x)
    two_outputs[(1,)](x, plus_one, tripled)
    torch_xla.sync()
    assert [t.tolist() for t in (x, plus_one, tripled)] == [[1, 2], [2, 3], [3, 6]]


@pytest.mark.parametrize("twin", ["clone", "recomputed", "donated"])
def test_an_output_that_equals_the_input_does_not_share_its_memory(twin):
    x = torch.randn(40)
    source = xla(x) if twin == "donated" else xla(x).sin()
    out = xla(x).sin() if twin == "recomputed" else source.clone()
    if twin == "donated":
        source, out = out, source
    reverse[(40,)](source, out, 40)
    del source
    torch_xla.sync()
    assert_close(out, (x if twin == "donated" else x.sin()).flip(0))


def test_one_tensor_as_two_arguments():
    @triton.jit
    def through_both(p, q):
        tl.store(p, 5)
        tl.debug_barrier()
        tl.store(q, tl.load(q) * 4)

    for alias in (lambda t: t), torch.Tensor.detach, (lambda t: t.view(1, 1)):
        t = xla([1.0])
        through_both[(1,)](t, alias(t), num_warps=1)
        assert t.item() == 20
    apart = xla([1.0]), xla([3.0])
    through_both[(1,)](*apart, num_warps=1)
    assert [t.item() for t in apart] == [5, 12]


def test_two_halves_in_one_launch_and_in_two():
    together, apart = torch.empty(8, device="xla"), torch.empty(8, device="xla")
    fill_both[(1,)](together[:4], together[4:], 4)
    fill[(1,)](apart[:4], 1.0, 4, BLOCK=4)
    fill[(1,)](apart[4:], 2.0, 4, BLOCK=4)
    assert pending_hlo(together, apart).count("output_to_operand_aliasing") == 1
    assert together.tolist() == apart.tolist() == [1] * 4 + [2] * 4


def test_overlapping_runs_see_each_other():
    @triton.jit
    def relay(first, second):
        tl.store(first + 2, 9)
        tl.debug_barrier()
        tl.store(second + 1, tl.load(second) + 1)

    t = xla([1.0, 2.0, 3.0, 4.0])
    relay[(1,)](t[:3], t[2:], num_warps=1)
    assert t.tolist() == [1, 2, 9, 10]


def test_disjoint_strided_views_of_one_base():
    t = torch.zeros(4, 3, device="xla")
    fill_both[(1,)](t[:, 0], t[:, 2], 4, 3, 3)
    assert_equal(t, [[1, 0, 2]] * 4)


def test_a_run_and_a_strided_view_of_one_base():
    t = torch.zeros(5, 4, device="xla")
    fill_both[(1,)](t[1:, 1], t[0], 4, 4)
    assert_equal(t, [[2] * 4] + [[0, 1, 0, 0]] * 4)


@pytest.mark.parametrize(
    "views",
    [
        lambda t: (t[:, 0], t[0]),
        lambda t: (t[0, :1].expand(4), t[1]),
        lambda t: (t.as_strided((4,), (3,), 1), t.diagonal()),
        lambda t: (t.view(-1).unfold(0, 4, 1)[2], t.view(-1).unfold(0, 4, 2)[:4, 1]),
    ],
)
def test_writes_through_views_that_overlap(views):
    x = torch.randn(4, 4)
    t = xla(x)
    first, second = views(t)
    fill_both[(1,)](first, second, 4, first.stride(0), second.stride(0))
    for view, value in zip(views(x), (1, 2), strict=True):
        view.fill_(value)
    assert_equal(t, x)


def test_a_kernel_is_given_the_strides_of_the_base():
    x, y = xla(torch.arange(16).view(4, 4)), torch.zeros(4, 4, dtype=torch.int64, device="xla")
    copy_rows[(4,)](x[:, :2], y, x.stride(0), y.stride(0), 2)
    assert not any(op in pending_hlo(y) for op in (" slice(", " transpose(", " pad("))
    assert y[1].tolist() == [4, 5, 0, 0]


def test_fused_queries_keys_and_values():
    x = torch.randn(1, 8, 3, 2, 16)
    fused = xla(x)
    query, _, value = fused.unbind(2)
    copy_rows[(8,)](query, value, fused.stride(1), fused.stride(1), 32)
    x[:, :, 2] = x[:, :, 0]
    assert_equal(fused, x)


def test_channels_last_memory():
    x = xla(torch.arange(8).view(1, 2, 2, 2)).contiguous(memory_format=torch.channels_last)
    assert x.is_contiguous(memory_format=torch.channels_last) and not x.is_contiguous()
    assert in_memory(x, 4) == [0, 4, 1, 5]
    torch_xla.sync()
    assert in_memory(x.add_(1) * 2, 4) == [2, 10, 4, 12]


def test_results_keep_a_transposed_layout():
    x = torch.randn(3, 4)
    a = xla(x).t()
    doubled, out = a * 2, torch.empty_like(a)
    assert a.stride() == doubled.stride() == out.stride() == (1, 4)
    over(add, a, a, doubled, out)
    assert_close(out, 3 * x.t())


def test_a_view_that_cuda_refuses_is_laid_out_as_a_copy():
    x = torch.randn(3, 4)
    t = xla(x)
    flat = t.t().view(-1)
    assert in_memory(flat[2:], 10) == x.t().flatten()[2:].tolist()
    fill[(1,)](flat, 7.0, 3, BLOCK=4)
    x[:, 0] = 7
    assert_equal(t, x)
    with pytest.raises(
        NotImplementedError, match="'fill_both': argument 'second' is a view that CUDA"
    ):
        fill_both[(1,)](t[0], flat, 4)


def test_a_write_to_a_tensor_that_is_read_as_another_dtype():
    x = xla(torch.randint(1, 99, (8,), dtype=torch.int32))
    floats = x.view(torch.float32)
    over(fill, x, x, 0x40400000)
    assert in_memory(floats, 8) == (floats + 0).tolist() == [3.0] * 8


def test_a_partial_write_through_a_slice():
    b = torch.arange(8, device="xla") + 1
    zero_every_other[(1,)](b[4:], 1, 4, BLOCK=4)
    assert not any(op in pending_hlo(b) for op in (" pad(", " select(", " slice("))
    assert b.tolist() == [1, 2, 3, 4, 0, 6, 0, 8]


def test_a_partial_write_through_a_column():
    b = (torch.arange(8, device="xla") + 1).view(4, 2)
    column = b[:, 1]
    zero_every_other[(1,)](column, column.stride(0), 4, BLOCK=4)
    assert b.tolist() == [[1, 0], [3, 4], [5, 0], [7, 8]]


def test_a_run_reaches_the_rest_of_its_base():
    x = torch.randn(3, 8)
    out = torch.empty(16, device="xla")
    over(copy, out, xla(x)[1], out)
    assert_equal(out, x[1:].flatten())


def test_updates_of_slices_that_xla_would_fuse_into_the_call():
    x = torch.randint(1, 99, (8, 64)).float()
    whole = xla(x) * 2
    halves = [whole[:4].clone(), whole[4:].clone()]
    for half in halves:
        over(affine, half, half, half, 1, 0.5)
    torch_xla.sync()
    assert_equal(torch.cat([*halves, whole]), torch.cat([2 * x + 0.5, 2 * x]))


def test_kernels_see_row_major_memory_whatever_xla_prefers():
    a, b = torch.randint(-4, 5, (2, 8, 16)).float(), torch.randint(-4, 5, (16, 24)).float()
    image, weight = (
        torch.randint(-4, 5, (2, 8, 6, 6)).float(),
        torch.randint(-4, 5, (8, 8, 3, 3)).float(),
    )
    for compute, inputs in [
        (lambda t: t.view(2, 3).t().contiguous(), [torch.arange(6.0)]),
        (torch.matmul, [a, b]),
        (lambda a, b: (a @ b).permute(2, 0, 1).contiguous(), [a, b]),
        (lambda a, b: (a @ b)[1], [a, b]),
        (torch.conv2d, [image, weight]),
    ]:
        value = compute(*map(xla, inputs))
        out = torch.empty(value.numel(), device="xla")
        over(copy, out, value, out)
        assert_equal(out, compute(*inputs).flatten())


@pytest.mark.parametrize("detach", [False, True])
def test_misaligned_slices(detach):
    x = torch.randn(1030)
    b = xla(x)
    view = b[1:1025].detach() if detach else b[1:1025]
    affine[(1,)](view, view, 1, 1.0, 1024, BLOCK=1024)
    x[1:1025] += 1
    assert_equal(b, x)


@pytest.mark.parametrize(
    "derive",
    [
        lambda t: t.t().reshape(-1),
        lambda t: torch.reshape(t.t(), (-1,)),
        lambda t: t.t().flatten(),
        lambda t: t[:, :2].ravel(),
        lambda t: t.t().contiguous(),
        lambda t: t[:, 1].contiguous(),
        lambda t: t[:1].expand(4, 3).contiguous(),
        lambda t: t.t() if t.t().is_contiguous() else t.t().contiguous(),
        lambda t: t.clone(),
        # And these are views on CUDA.
        lambda t: t.contiguous(),
        lambda t: t[1:].contiguous(),
        lambda t: t.t().t().reshape(-1),
        lambda t: t[1].flatten(),
        lambda t: t.t().detach(),
        lambda t: t.data[2:],
        lambda t: t[2, 1],
        lambda t: t.unbind()[1],
        lambda t: t.split([1, 2], dim=1)[1],
        lambda t: t.diagonal(),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_reaches_the_base_exactly_when_it_would_on_cuda(derive, mode):
    with mode():
        x = torch.randn(4, 3)
        on_device = xla(x)
        derived = derive(on_device)
        # The kernel ignores strides, so it writes a run of memory.
        over(fill, derived, derived, 7.0)
        expected = derive(x)
        expected.as_strided((expected.numel(),), (1,)).fill_(7)
        assert_equal(on_device, x)
        assert_equal(derived, expected)


def test_a_view_with_another_dtype():
    x = torch.randn(8)
    on_device = xla(x)
    bits = on_device.view(torch.int32)[2:]
    over(affine, bits, bits, bits, 1, 2)
    x.view(torch.int32)[2:] += 2
    assert_equal(on_device, x)


def test_earlier_values_and_earlier_views():
    x = torch.randn(6)
    t = xla(x)
    before, clone, view = t * 2, t.clone(), t[2:]
    over(affine, t, t, t, 1, 1.0)
    torch_xla.sync()
    assert_equal(before, x * 2)
    assert_equal(clone, x)
    assert_equal(view, x[2:] + 1)


@pytest.mark.parametrize(
    "prepare",
    [
        lambda t: t.fill_(3),
        lambda t: t[1:].fill_(3),
        lambda t: t.copy_(torch.full((4,), 3.0)),
        lambda t: torch.full((4,), 3.0, out=t),
        lambda t: setattr(t, "data", torch.full((4,), 3.0, device="xla")),
        lambda t: torch_xla._XLAC._replace_xla_tensor(t, torch.full((4,), 3.0, device="xla")),
    ],
)
def test_an_empty_tensor_that_was_given_values_keeps_them(prepare):
    t = torch.empty(4, device="xla")
    prepare(t)
    fill[(1,)](t, 1.0, 1, BLOCK=4)
    assert t.tolist() == [1, 3, 3, 3]


def test_zero_dimensional_tensors():
    out = torch.empty((), device="xla")
    add[(1,)](torch.tensor(1.0, device="xla"), torch.tensor(2.5, device="xla"), out, 1, BLOCK=1)
    assert out.shape == () and out.item() == 3.5


def test_autograd_does_not_see_a_write():
    def gradient(device, overwrite):
        x = torch.tensor([1.0, 2.0], device=device, requires_grad=True)
        weight = torch.tensor([3.0, 4.0], device=device)
        product = (x * weight).sum()
        overwrite(weight)
        product.backward()
        return x.grad

    expected = gradient("cpu", lambda weight: weight.data.fill_(7))
    assert_equal(gradient("xla", lambda weight: over(fill, weight, weight, 7.0)), expected)


def test_a_parameter_is_updated_in_its_own_buffer(clean_graph):
    x = torch.randn(4, 8)
    parameter = torch.nn.Parameter(xla(x))
    torch_xla.sync()
    addresses = set()
    for target in parameter, parameter, parameter.view(-1), parameter[2:]:
        over(affine, target, target, target, 1, 1.0)
        torch_xla.sync(wait=True)
        torch_xla.core.xla_model.wait_device_ops()
        addresses.add(torch_xla._XLAC._unsafe_buffer_pointer(parameter))
    assert len(addresses) == 1
    assert_close(parameter, x + torch.tensor([3, 3, 4, 4])[:, None])


def test_a_batch_that_was_cut_before_a_sync_leaves_no_offset_in_the_graph(clean_graph):
    data = torch.randn(4, 8)
    batches = xla(data).split(1)
    torch_xla.sync()
    assert len({torch_xla._XLAC._get_graph_hash([batch.sin()]) for batch in batches}) == 1


def test_a_long_chain_of_views():
    x = torch.randn(3000)
    base = view = xla(x)
    for _ in range(2990):
        view = view[1:]
    view.mul_(2)
    x[2990:] *= 2
    assert_equal(base, x)


def test_a_view_of_an_alias_outlives_an_update(clean_graph):
    x = torch.randn(4, 4)
    base = xla(x)
    alias = base.detach()
    base.add_(1)
    torch_xla.sync()
    view = alias[1:]
    torch_xla.sync()
    assert_close(view, x[1:] + 1)


def test_a_write_to_one_of_several_windows_that_overlap():
    x = torch.randn(12)
    base = xla(x)
    for tensor in (x, base):
        tensor.unfold(0, 7, 2)[0].add_(1)
    assert_equal(base, x)


def test_a_descriptor_over_a_view_with_padded_rows():
    @triton.jit
    def unpad(x, out, s0, s1, s2):
        source = tl.make_tensor_descriptor(x, [1, 3, 7, 13], [s0, s1, s2, 1], [1, 4, 8, 16])
        tl.store(out + tl.arange(0, 512), source.load([0, 0, 0, 0]).reshape(512))

    x = torch.randn(1, 3, 7, 16)
    view, out = xla(x)[..., :13], torch.empty(1, 4, 8, 16, device="xla")
    unpad[(1,)](view, out, *view.stride()[:3])
    assert_equal(out, torch.nn.functional.pad(x[..., :13], (0, 3, 0, 1, 0, 1)))


def test_a_view_that_is_assigned_to_its_own_place_is_not_copied():
    x = torch.randn(4, 4)
    on_xla = xla(x)
    part = on_xla[1]
    fill[(1,)](part, 3.0, 4, BLOCK=4)
    x[1] = 3
    before = counter("xla::clone")
    on_xla[1] = part
    assert counter("xla::clone") == before
    # The same sizes and offset, or the same sizes and strides, but other elements.
    for tensor in (x, on_xla):
        tensor[2] = tensor[1]
    assert_equal(on_xla, x)
    on_xla[0] = on_xla[:, 0]
    x[0] = x[:, 0].clone()
    assert_equal(on_xla, x)
