"""`replay` follows what changes between calls, or goes on tracing. It is never stale."""

import functools
import random
import types

import pytest
import torch
import torch_xla
from support import affine, assert_close, assert_equal, counter, over, xla
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

from torch_xla_triton import replay
from torch_xla_triton.compile.buckets import edges

pytestmark = pytest.mark.usefixtures("clean_graph", "full_precision")


def compare(scenario, least_replays):
    """`scenario(device, wrap)` gives tensors: with `replay` on XLA, and plainly on the CPU."""
    before = counter("TritonReplays")
    torch.manual_seed(0)
    actual = scenario("xla", replay)
    assert counter("TritonReplays") - before >= least_replays
    torch.manual_seed(0)
    for tensor, expected in zip(actual, scenario("cpu", lambda step: step), strict=True):
        assert_close(tensor, expected, atol=1e-4, rtol=1e-4)


FUSED = functools.partial(torch.optim.AdamW, fused=True)
SCHEDULERS = {
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, 3, gamma=0),
    "cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=20),
    "chain": lambda optimizer: lr_scheduler.ChainedScheduler(
        [lr_scheduler.ExponentialLR(optimizer, 0.9), lr_scheduler.LinearLR(optimizer)]
    ),
}


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize(
    "kind", [torch.optim.SGD, torch.optim.Adam, FUSED], ids=["sgd", "adam", "fused"]
)
@pytest.mark.parametrize("name", SCHEDULERS)
def test_schedulers(name, kind, inside):
    def scenario(device, wrap):
        weight = nn.Parameter(torch.zeros(2).to(device))
        optimizer = kind([weight], lr=1.0)
        scheduler = SCHEDULERS[name](optimizer)

        @wrap
        def step(x):
            optimizer.zero_grad()
            (weight * x).sum().backward()
            optimizer.step()
            if inside:
                scheduler.step()

        for _ in range(9):
            step(torch.rand(2).to(device))
            if not inside:
                scheduler.step()
        return weight, weight.grad, torch.tensor(scheduler.get_last_lr())

    compare(scenario, least_replays=4)


def test_default_adam_counts_its_steps_in_bfloat16():
    results = []
    for wrap in replay, torch_xla.compile:
        weight = nn.Parameter(torch.zeros(3, dtype=torch.bfloat16, device="xla"))
        optimizer, before = torch.optim.Adam([weight], 1e-3), counter("TritonReplays")

        def step(weight=weight, optimizer=optimizer):
            (weight - 1).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        run = wrap(step)
        for _ in range(600):
            run()
        results.append((weight.tolist(), optimizer.state[weight]["step"].item()))
        assert wrap is not replay or counter("TritonReplays") - before >= 597
    assert results[0] == results[1]


def test_modes_loaded_state_and_snapshots():
    def scenario(device, wrap):
        model, best = (
            nn.Sequential(nn.Linear(3, 3, False), nn.BatchNorm1d(3)).to(device) for _ in "ab"
        )
        optimizer, results = torch.optim.AdamW(model.parameters(), 0.1), []
        hidden = types.ModuleType("out_of_reach")
        hidden.model, hidden.optimizer = model, optimizer

        @wrap
        def step(x):
            loss = hidden.model(x).sin().sum()
            loss.backward()
            hidden.optimizer.step()
            hidden.optimizer.zero_grad()
            return loss.detach()

        def steps():
            results.extend(step(torch.randn(4, 3).to(device)) for _ in range(4))

        steps()
        saved = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, optimizer.state_dict())
        best.load_state_dict(model.state_dict())
        steps()
        model.eval()
        steps()
        model.train().load_state_dict(best.state_dict())
        optimizer.load_state_dict(saved)
        steps()
        model[0].weight.requires_grad_(False)
        steps()
        return *results, *best.state_dict().values(), *model.state_dict().values()

    compare(scenario, least_replays=10)


def test_a_copy_that_shares_a_buffer_is_not_destroyed():
    total = xla([0.0, 0.0])
    step, copies = replay(lambda: total.add_(1).sum()), []
    for _ in range(6):
        step()
        copies.append(total.to(copy=True))
    assert [copy[0].item() for copy in copies] == [1, 2, 3, 4, 5, 6]


def test_equal_tensors_are_told_apart_beside_a_padded_result():
    padded = edges.trim(xla([1.0, 2.0, 3.0]).exp(), (2,), None)
    count, weights = torch.tensor(7.0, device="xla"), xla([1.0, 2.0])
    copied = weights.clone()
    step = replay(lambda: weights * 7.0 + copied * count)
    for _ in range(3):
        assert step().tolist() == [14, 28]
    count.add_(1)
    copied.mul_(2)
    assert step().tolist() == [23, 46]
    assert len(padded) == 2


def test_accumulating_gradients_between_optimizer_steps():
    def scenario(device, wrap):
        model = nn.Linear(3, 1).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        step = wrap(lambda x: model(x).square().sum().backward())
        for number in range(12):
            step(torch.randn(2, 3).to(device))
            if number % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()
        return list(model.parameters())

    compare(scenario, least_replays=7)


def test_tensors_and_settings_that_it_was_not_told_of():
    def scenario(device, wrap):
        table = torch.randn(3, 2).to(device)
        row, total = table[1], torch.zeros(2).to(device)
        settings, results = types.SimpleNamespace(shift=2.0), []
        step = wrap(lambda x: total.add_(x * row + settings.shift).clone())
        for change in None, table.zero_, lambda: setattr(settings, "shift", 5.0), total.zero_:
            change and change()
            results += [step(torch.randn(2).to(device)) for _ in range(3)]
        return *results, total

    compare(scenario, least_replays=8)


def test_a_rate_that_the_step_also_uses_itself():
    def scenario(device, wrap):
        weight = nn.Parameter(torch.ones(2).to(device))
        optimizer = torch.optim.SGD([weight], 0.5)

        @wrap
        def step():
            weight.sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            return weight.detach() * optimizer.param_groups[0]["lr"]

        results = []
        for rate in [0.5] * 4 + [0.25] * 4:
            optimizer.param_groups[0]["lr"] = rate
            results.append(step())
        return results

    compare(scenario, least_replays=4)


def test_autocast():
    step, x = replay(lambda x: x @ x), torch.randn(2, 2, device="xla")
    for enabled in [False] * 3 + [True] * 3 + [False]:
        with torch.autocast("xla", torch.bfloat16, enabled):
            assert step(x).dtype == (torch.bfloat16 if enabled else torch.float32)


def test_views_as_arguments():
    def double(x):
        out = torch.empty_like(x)
        over(affine, x, x, out, 2, 0)
        x += 100
        return out

    step, data = replay(double), xla(torch.arange(24))
    results = [step(data[start : start + 4]).tolist() for start in (0, 4, 8, 8)]
    assert results[2:] == [[16, 18, 20, 22], [216, 218, 220, 222]]
    assert data[7:13].tolist() == [107, 208, 209, 210, 211, 12]


def counting():
    state = types.SimpleNamespace(calls=0)

    def step(x):
        state.calls += 1
        return x * (2 if state.calls < 10 else 3)

    return step


def iterating():
    factors = iter([2] * 9 + [3] * 9)
    return lambda x: x * next(factors)


def drawing():
    random.seed(0)
    return lambda x: x * (2 if random.random() < 0.9 else 3)


@pytest.mark.parametrize(
    ("make_step", "cause"),
    [
        (counting, r"changes step\.state\.calls"),
        (iterating, "changes <lambda>.factors"),
        (drawing, "draws random numbers on the host"),
        (lambda: lambda x: x * 0 + x.item(), "reads a tensor on the host"),
    ],
)
def test_a_step_that_cannot_settle_says_why(make_step, cause):
    values = [torch.tensor([value]) for value in [1.0] * 10 + [10.0] * 3]
    expected, step = list(map(make_step(), values)), replay(make_step())
    with pytest.warns(UserWarning, match=f"traced in every call, because it {cause}"):
        for value, wanted in zip(values, expected, strict=True):
            assert_equal(step(value.to("xla")), wanted)


def test_a_setting_that_keeps_changing_says_which():
    settings = {"shift": 0}
    step = replay(lambda x: x + settings["shift"])
    with pytest.warns(UserWarning, match=r"settings\['shift'\] keeps changing"):
        for settings["shift"] in range(2, 12):
            assert step(xla([1.0])).item() == 1 + settings["shift"]


def test_checkpointed_dropout_keeps_its_mask():
    x = torch.ones(64, device="xla", requires_grad=True)

    @replay
    def step():
        y = checkpoint(lambda x: nn.functional.dropout(x) * x, x, use_reentrant=False)
        return y.detach(), *torch.autograd.grad(y.sum(), x)

    for _ in range(4):
        y, grad = step()
        assert_equal(grad, 2 * y)


def test_a_graph_that_left_the_cache_is_recorded_again(run_program):
    process = run_program(
        """
        import torch, torch_xla, torch_xla_triton
        torch_xla_triton.init()
        weight = torch.nn.Parameter(torch.zeros(1).to("xla"))
        optimizer = torch.optim.Adam([weight], 1.0)

        @torch_xla_triton.replay
        def step():
            weight.sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        for _ in range(2):
            for _ in range(5):
                step()
            for size in range(1, 13):
                (torch.ones(size, device="xla") * 3).cpu()
        print(round(weight.item(), 3), optimizer.state[weight]["step"].item())
        """,
        XLA_COMPILATION_CACHE_SIZE=8,
    )
    assert process.stdout.split() == ["-10.0", "10.0"]


def test_tensors_that_the_garbage_collector_no_longer_lists(run_program):
    source = """
        import gc, torch_xla_triton, torch
        torch_xla_triton.init()
        weight = torch.tensor([2.0, 3.0]).to("xla")
        gc.freeze()
        step = torch_xla_triton.replay(lambda x: x * weight)
        for _ in range(4):
            weight += 1
            result = step(torch.tensor([1.0, 2.0]).to("xla"))
        print(result.tolist())
    """
    assert run_program(source).stdout.strip() == "[6.0, 14.0]"
