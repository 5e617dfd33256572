"""A long loop, or a graph of which little changes, runs as a few graphs that are reused."""

import copy

import pytest
import torch
import torch.nn.functional as F
import torch_xla
from support import compilations, counter, executions
from torch import nn

from torch_xla_triton.xla import evaluation, graphs, proto

pytestmark = pytest.mark.usefixtures("clean_graph")


def layers(width):
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh())


@pytest.mark.parametrize("pending_loop_size", [1 << 14, 300])
def test_a_long_loop_and_its_gradient(pending_loop_size, limits):
    def results(device, rounds):
        torch.manual_seed(rounds)
        rate, x = (each.to(device).requires_grad_() for each in -torch.rand(2, 3, 4))
        h, total = x, torch.zeros(3, 4).to(device)
        for _ in range(rounds):
            h = rate.exp() * h + x
            total += h.detach().clamp(min=x.detach())
        h.sum().backward()
        return [each.detach().cpu() for each in (h, total, rate.grad, x.grad)]

    limits(loop_rounds=16, loop_size=64, part_size=16, pending_loop_size=pending_loop_size)
    before, runs = compilations(), executions()
    torch.testing.assert_close(results("xla", 256), results("cpu", 256), rtol=1e-4, atol=1e-4)
    assert compilations() - before <= 14 and executions() - runs > 100


def test_a_sampler_reuses_its_models_graph(limits, compiled_products):
    limits(part_size=16)
    model, x = nn.Sequential(layers(9), nn.Linear(9, 4)).requires_grad_(False), torch.randn(2, 4)
    on_xla, y = copy.deepcopy(model).to("xla"), x.to("xla")
    for _ in range(20):
        x, y = x + model(x), y + on_xla(y)
    torch.testing.assert_close(y.cpu(), x, rtol=1e-4, atol=1e-4)
    assert max(compiled_products) == 3 and len(compiled_products) <= 2


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("syncs", [False, True])
def test_a_loss_over_a_mask(compiles, syncs, compiled_products, fresh_compiler):
    on_cpu, x, labels = layers(5 + compiles + 2 * syncs), torch.randn(16, 4), torch.randint(5, [16])
    model = copy.deepcopy(on_cpu).to("xla")
    for each, device in ((on_cpu, "cpu"), (model, "xla")):
        forward = torch.compile(each) if compiles and each is model else each
        optimizer = torch.optim.AdamW(each.parameters(), 0.01, eps=1e-3)
        for count in (3, 9, 6, 11, 3, 2):
            mask = (torch.arange(16) * 5 % 16 < count).to(device)
            F.cross_entropy(forward(x.to(device))[mask], labels.to(device)[mask]).backward()
            optimizer.step()
            optimizer.zero_grad()
            if syncs:
                torch_xla.sync()
    found = {name: value.cpu() for name, value in model.state_dict().items()}
    torch.testing.assert_close(found, on_cpu.state_dict(), rtol=1e-3, atol=1e-5)
    # Those of the forward pass, and those of the backward pass.
    assert [count for count in compiled_products if count] == [2, 3]


def test_a_mask_of_two_dimensions(compiled_products):
    model, x = layers(15), torch.randn(4, 8, 4)
    on_xla = copy.deepcopy(model).to("xla")
    for count in (11, 13, 7):
        mask = torch.arange(32).view(4, 8) * 5 % 32 < count
        found = on_xla(x.to("xla"))[mask.to("xla")].flatten().exp().sum()
        torch.testing.assert_close(found.cpu(), model(x)[mask].exp().sum())
    assert sum(compiled_products) == 2


def test_a_count_that_stays_the_same_gets_one_graph():
    model, x = layers(14).to("xla"), torch.randn(6, 4).to("xla")
    mask = (torch.arange(6) > 2).to("xla")
    for _ in range(9):
        before = executions()
        model(x)[mask].exp().sum().backward()
        torch_xla.sync()
        model.zero_grad()
    assert executions() == before + 1


def test_a_model_whose_sizes_all_change_is_not_cut():
    model = layers(10).to("xla")
    optimizer = torch.optim.NAdam(model.parameters())
    before = counter("TritonSplitGraphs")
    for rows in (3, 3, 5, 6):
        model(torch.randn(rows, 4).to("xla")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync()
    assert counter("TritonSplitGraphs") == before


@pytest.mark.parametrize("passes", [1, 2])
def test_true_sizes_stay_out_of_a_padded_graph(passes, compiled_products, fresh_compiler):
    on_cpu, data = layers(10 + passes), torch.randn(16, 4)
    model = copy.deepcopy(on_cpu).to("xla")
    for each, device in ((on_cpu, "cpu"), (model, "xla")):
        forward = torch.compile(each) if each is model else each
        optimizer = torch.optim.AdamW(each.parameters(), 0.01, eps=1e-3)
        for step, rows in enumerate((9, 12, 14, 11, 13, 15)):
            if step == 3:
                compiled_products.clear()
            for _ in range(passes):
                x = data[:rows].to(device).sin()
                (forward(x).exp().sum() / (x > 0).sum()).backward()
            optimizer.step()
            optimizer.zero_grad()
    found = {name: value.cpu() for name, value in model.state_dict().items()}
    torch.testing.assert_close(found, on_cpu.state_dict(), rtol=1e-3, atol=1e-5)
    assert compiled_products and not any(compiled_products)


def test_a_result_that_grows(compiled_products):
    model, data = layers(12).requires_grad_(False), torch.randn(20, 3, 4)
    on_xla, joined = copy.deepcopy(model).to("xla"), None
    for batch in data:
        result = on_xla(batch.to("xla"))
        joined = result if joined is None else torch.cat([joined, result])
        torch_xla.sync()
    torch.testing.assert_close(joined.cpu(), model(data.flatten(0, 1)))
    assert len(compiled_products) <= 3


def test_a_part_may_reuse_the_buffer_of_what_it_updates():
    model = layers(13).to("xla")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    donations = torch_xla.debug.metrics.metric_data
    for batch in torch.randn(4, 3, 4):
        model(batch.to("xla")).sum().backward()
    optimizer.step()
    before, runs = donations("InputOutputAliasCount") or [0, 0], executions()
    model[0].bias.cpu()
    # The graph in the middle takes the four gradients, and the last one those and the weights.
    assert executions() == runs + 4
    assert donations("InputOutputAliasCount")[1] - before[1] == 4 + 8


def test_a_later_part_that_does_not_fit_loses_nothing():
    on_cpu = nn.Sequential(layers(4), nn.BatchNorm1d(4))
    model, batches = copy.deepcopy(on_cpu).to("xla"), torch.randn(2, 8, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in batches:
        on_cpu(batch)
    with pytest.raises(torch.OutOfMemoryError):
        for batch in (*batches, torch.randn(1 << 20, 4)):
            hidden = model(batch.to("xla"))
            ((hidden @ hidden.t()).tanh() @ hidden).sum().backward()
        optimizer.step()
        model[1].bias.cpu()
    assert all(each.grad is None for each in model.parameters())
    torch.testing.assert_close(
        {name: each.detach().cpu() for name, each in model.named_parameters()},
        dict(on_cpu.named_parameters()),
    )
    torch.testing.assert_close(model[1].running_var.cpu(), on_cpu[1].running_var)


def overwritten(x, numbers):
    x = x.clone()
    x[1:3, ::2] = x[:2, :3].clone()
    x[:, 1] = 7
    return x


EXACT = {
    "cat": lambda x, n: torch.cat([x, x.t()[:3].t().flip(0)], 1),
    "pad": lambda x, n: F.pad(x, (2, -1, 0, 3), value=-2.5),
    "slices": lambda x, n: x[1:, ::2].unsqueeze(0).expand(2, -1, -1),
    "writes": overwritten,
    "rows": lambda x, n: x[(n[0] > 1) + 2 * (n[1] > 1)],
    "gather": lambda x, n: x.gather(1, (n > 1) + 3 * (n < 3)),
    "where": lambda x, n: torch.where((n > 1) & (n != 4), x, x.flip(1)),
    "counts": lambda x, n: (n >= 0).sum(0) * 3 - n.amax(0) + torch.arange(5, device=x.device),
    "argmax": lambda x, n: torch.cat([n.argmax(1), (n > 1).int().argmin(0), n.argmax()[None]]),
    "written rows": lambda x, n: x.index_put(((n[0, :2] > 1) + n.new_tensor([0, 2]),), x[2:]),
    "scatter": lambda x, n: x.scatter(1, (n[:, :1] > 1) + 2 * (n[:, 1:2] > 1), x.flip(0)),
    "written column": lambda x, n: x.index_copy(1, (n[0, :1] > 1) + 2, x[:, :1]),
    "narrowing": lambda x, n: (n * 100).to(torch.int8).to(torch.int32),
    "any": lambda x, n: (n > 3).any(1) | ~(n > -2).all(1),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("function", EXACT.values(), ids=EXACT)
def test_what_the_host_computes(function, dtype):
    x, numbers = torch.randn(4, 5).to(dtype), torch.randint(-3, 7, (4, 5))
    pending = function(x.to("xla"), numbers.to("xla"))
    module, inputs = graphs.lower("exact", [pending], [])
    [found] = evaluation.Program(proto.Module.FromString(module))([each.cpu() for each in inputs])
    torch.testing.assert_close(found, function(x, numbers), rtol=0, atol=0)


@pytest.mark.parametrize("function", [torch.neg, torch.sum, torch.Tensor.half, lambda x: x > 0])
def test_the_host_leaves_arithmetic_on_floats_to_the_device(function):
    module, _ = graphs.lower("inexact", [function(torch.randn(3).to("xla"))], [])
    with pytest.raises(evaluation.Inexact):
        evaluation.Program(proto.Module.FromString(module))


def test_the_host_leaves_two_writes_to_one_element_to_the_device():
    x, places = torch.randn(3).to("xla"), torch.tensor([1, 0, 1]).to("xla")
    module, inputs = graphs.lower("twice", [x.scatter(0, places, x)], [])
    with pytest.raises(evaluation.Inexact, match="two writes"):
        evaluation.Program(proto.Module.FromString(module))([each.cpu() for each in inputs])


def test_an_optimizer_counts_a_step_exactly_if_the_weights_took_it():
    """The update runs in an early part, and a metric with a mask's count fails in a later one."""
    weight = nn.Parameter(torch.randn(4, 4).to("xla"))
    optimizer, total = torch.optim.Adam([weight], 0.1), torch.randn(()).to("xla")
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    before, huge = weight.detach().cpu(), torch.randn(1 << 20, 4).to("xla")
    kept = huge[huge[:, 0] > 0]
    torch_xla.sync()
    kept = huge[huge[:, 0] > -1]
    with pytest.raises(torch.OutOfMemoryError):
        (weight @ weight @ weight).square().sum().backward()
        optimizer.step()
        schedule.step()
        hidden = kept @ weight.detach()
        total += ((hidden @ hidden.t()).tanh() @ hidden).sum()
        torch_xla.sync()
    steps = int(not torch.equal(weight.detach().cpu(), before))
    assert optimizer.state[weight].get("step", 0) == schedule.last_epoch == steps
