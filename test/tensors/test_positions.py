"""Slices at positions that move share a graph, and those that stay remain fixed."""

import pytest
import torch
import torch_xla
from support import affine, assert_close, assert_equal, compilations, counter, executions

from torch_xla_triton import replay
from torch_xla_triton.tensors import positions

STEPS, SETTLED = 6, 4


def numbers(device, *shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device)


def trainer(device, wrap=lambda step: step):
    weight = numbers(device, 3, seed=1).requires_grad_()
    optimizer = torch.optim.SGD([weight], lr=0.1)

    def step(batch):
        loss = (batch @ weight).sin().sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return wrap(step)


def only_on_xla(device, wrap):
    return wrap if device == "xla" else lambda function: function


def batches(device):
    data, train = numbers(device, 40, 3), trainer(device)
    return lambda i: train(data[4 * i : 4 * i + 4])


def shuffled_batches(device):
    data, train = numbers(device, 41, 3), trainer(device)
    order = torch.randperm(41, generator=torch.Generator().manual_seed(0)).to(device)
    return lambda i: train(data[order[4 * i : 4 * i + 4]])


def schedule(device):
    sigmas, x = numbers(device, 12), numbers(device, 5)
    return lambda i: x.add_(x.cos() * (sigmas[i + 1] - sigmas[i]))


def rows(device):
    each, train = iter(numbers(device, 42, 3)), trainer(device)
    return lambda i: train(next(each))


def pieces_of_a_view(device):
    data = numbers(device, 258).view(-1, 3)
    data.sum().item()
    each, train = iter(data.split(2)), trainer(device)
    return lambda i: train(next(each))


def few_chunks(device):
    each, train = iter(numbers(device, 43, 3).mul_(2).chunk(11)), trainer(device)
    return lambda i: train(next(each))


def writes(device):
    out, history, x = numbers(device, 9, 4), numbers(device, 10), numbers(device, 4)

    def step(i):
        out[i] = x.mul_(1.5)
        history[i] += x.sum()
        return torch.cat([out.flatten(), history])

    return step


def strided_cache(device):
    cache, x = numbers(device, 2, 5, 20), numbers(device, 3, 2)

    def step(i):
        cache[1, ::2, i : i + 4 : 3] = x.add_(1)
        return cache * cache[0, 1::2].narrow(1, i, 3).sum()

    return step


def activations_and_gradients(device):
    weight = numbers(device, 3, 11).requires_grad_()

    def step(i):
        loss = weight.tanh()[:, i].square().sum() + weight[:, i : i + 2].exp().sum()
        return torch.autograd.grad(loss, weight)[0]

    return step


def compiled_on_a_slice(device):
    data = numbers(device, 44, 3)
    function = only_on_xla(device, torch.compile)(lambda x: x.sin().sum(0))
    return lambda i: function(data[i : i + 4])


def compiled_with_an_integer(device):
    data, out = numbers(device, 45, 3).requires_grad_(), numbers(device, 13, 3)

    @only_on_xla(device, torch.compile)
    def function(i):
        result = (data[i : i + 4].sin() * data[i + 1]).sum(0)
        out[i] = result.detach()
        return result.sum()

    return lambda i: torch.cat([*torch.autograd.grad(function(i + 2), data), out])


def replayed_on_a_slice(device):
    data, train = numbers(device, 46, 3), trainer(device, only_on_xla(device, replay))
    return lambda i: train(data[4 * i : 4 * i + 4])


def replayed_on_rows(device):
    each, train = iter(numbers(device, 47, 3)), trainer(device, only_on_xla(device, replay))
    return lambda i: train(next(each))


def replayed_with_an_integer(device):
    data, train = numbers(device, 48, 3), trainer(device)
    return only_on_xla(device, replay)(lambda i: train(data[i : i + 4] * 2.5))


def launches(device):
    """The kernel reads past the slice that it is given, and the offsets have any alignment."""
    data, out = numbers(device, 49), numbers(device, 50, seed=1)

    def step(i):
        if device == "cpu":
            out[2 * i : 2 * i + 6] = data[i : i + 6] * 2 + 3
        else:
            affine[(1,)](data[i : i + 2], out[2 * i :][:6], 2.0, 3.0, 6, BLOCK=8)
        return out.clone()

    return step


@pytest.mark.parametrize(
    "program",
    [
        *(batches, shuffled_batches, schedule, rows, pieces_of_a_view, few_chunks, writes),
        *(strided_cache, activations_and_gradients, compiled_on_a_slice, compiled_with_an_integer),
        *(replayed_on_a_slice, replayed_on_rows, replayed_with_an_integer, launches),
    ],
)
def test_a_moving_position_stops_compiling(program, fresh_compiler):
    step, reference = program("xla"), program("cpu")
    counts = []
    for i in [*range(STEPS), 0]:
        result = step(i)
        torch_xla.sync()
        assert_close(result, reference(i), rtol=1e-4, atol=1e-5)
        counts.append(compilations())
    assert counts[-1] == counts[SETTLED - 1], counts


def test_a_models_own_slices_stay_fixed(clean_graph):
    weight, x = numbers("xla", 3, 6, 6).requires_grad_(), numbers("xla", 4, 6)
    weight[0].detach().mul_(2)
    torch_xla.sync()
    before = counter("TritonMovingSlices")
    for _ in range(4):
        first, second, third = ((x @ each).chunk(2, -1) for each in weight)
        loss = (first[0] * second[1])[1:].sum() + sum(row.exp().sum() for row in third[0][:-1])
        loss.backward()
        torch_xla.sync()
    assert counter("TritonMovingSlices") == before


def test_the_rounds_of_a_long_loop_become_alike(clean_graph):
    rounds, results = 150, []
    for device in ("cpu", "xla"):
        gates, state = numbers(device, 2, rounds).requires_grad_(), numbers(device, 2)
        before = counter("TritonMovingSlices")
        columns = [gates[:, i] * state for i in range(rounds)]
        total = sum(column.sum() for column in columns[-3:])
        results.append(torch.autograd.grad(total, gates)[0])
        del columns
    assert counter("TritonMovingSlices") - before == (rounds - 128) + 3
    assert_close(results[1], results[0])


def test_a_moving_write_stays_in_place(clean_graph):
    buffer, addresses = torch.zeros(4, 64, 256, device="xla"), []
    for i in range(5):
        buffer[2, i] = numbers("xla", 256, seed=i)
        torch_xla.sync()
        torch_xla.core.xla_model.wait_device_ops()
        addresses.append(torch_xla._XLAC._unsafe_buffer_pointer(buffer))
    assert len(set(addresses[1:])) == 1
    assert_equal(buffer[2, :5], torch.stack([numbers("cpu", 256, seed=i) for i in range(5)]))


@pytest.mark.parametrize("end", [lambda _: torch_xla.sync(), torch.Tensor.item])
def test_used_rows_hold_no_memory(end, clean_graph):
    pieces = numbers("xla", 30, 2).unbind()
    for piece in pieces[:4]:
        end(total := piece.sum())
    assert torch_xla._XLAC._check_tensor_need_materialization([pieces[2], total]) == [True, False]
    assert_equal(pieces[2], numbers("cpu", 30, 2)[2])


def test_a_moving_slice_of_known_values_is_known(clean_graph):
    lengths = torch.arange(24).view(4, 6).to("xla")
    torch_xla.sync()
    before = executions()
    with positions.mode(positions.Mode.MOVING):
        assert lengths[1:3, 1::2].sum().item() == 7 + 9 + 11 + 13 + 15 + 17
    assert executions() == before


@pytest.mark.parametrize(
    "dtype",
    [torch.bool, torch.uint8, torch.uint16, torch.bfloat16, torch.float8_e4m3fn, torch.complex128],
)
def test_every_type_can_move(dtype, clean_graph):
    expected = (numbers("cpu", 5, 3).abs() * 3).round().to(dtype)
    actual = expected.to("xla")
    with positions.mode(positions.Mode.MOVING):
        for each in (expected, actual):
            each[1:3] = each[3:].clone()
        result = actual[2].clone()
    assert result.dtype == dtype
    assert_equal(actual.cpu().view(torch.uint8), expected.view(torch.uint8))
    assert_equal(result.cpu().view(torch.uint8), expected[2].view(torch.uint8))


def test_a_row_that_is_written_by_an_operator_which_reads(clean_graph):
    expected = numbers("cpu", 31, 4)
    actual = expected.to("xla")
    for data in (expected, actual):
        for row in data.unbind()[:20]:
            torch.special.airy_ai(row, out=row)  # It runs on the CPU.
    assert_close(actual, expected)


def test_slices_in_a_while_loop_stay_fixed(fresh_compiler):
    import torch_xla.experimental.fori_loop  # noqa: F401
    from torch._higher_order_ops.while_loop import while_loop

    def body(count, x):
        return count - 1, x + x[1] * x[2]

    start = torch.tensor(2).to("xla"), numbers("xla", 3, 4)
    with positions.mode(positions.Mode.MOVING):
        _, result = while_loop(lambda count, x: count > 0, body, start)
    assert_close(result, body(*body(2, numbers("cpu", 3, 4)))[1])
