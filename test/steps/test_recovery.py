"""A graph that cannot start raises once, and the program can go on."""

import copy

import pytest
import torch
import torch_xla
import torch_xla.debug.metrics as metrics
import transformers
from accelerate import find_executable_batch_size

import torch_xla_triton
from torch_xla_triton.xla import xlac

# Rows of a square matrix of floats that takes 4 TiB.
TOO_MANY = 1 << 20

pytestmark = pytest.mark.usefixtures("clean_graph")


class Pairs(torch.nn.Module):
    """Needs memory for every pair of examples."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))

    def forward(self, x):
        hidden = self.layers(x)
        return ((hidden @ hidden.t()).tanh() @ x).square().mean()


def too_large(x):
    column = x.reshape(-1)[:1] * torch.randn(TOO_MANY, 4).to("xla")
    return ((column @ column.t()).tanh() @ column).sum()


def state_of(model, optimizer):
    state = model.state_dict(), optimizer.state_dict()["state"], optimizer.param_groups[0]["lr"]
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.cpu().clone(), state)


def train(model, optimizer, x, ending="sync"):
    loss = model(x)
    loss.backward()
    if ending == "read before the update":
        loss.item()
    optimizer.step()
    if ending == "read":
        loss.item()
    torch_xla.sync()
    optimizer.zero_grad()


def test_an_assertion_of_a_failed_graph_is_dropped():
    x = torch.rand(3).to("xla")
    torch._assert_async(too_large(x) != 0)
    with pytest.raises(torch.OutOfMemoryError):
        torch_xla.sync()
    torch._assert_async(x.sum() >= 0)
    assert (x * 2).sum().item() > 0


OPTIMIZERS = {
    "AdamW": lambda parameters: torch.optim.AdamW(parameters, 0.01, eps=1e-3),
    "SGD": lambda parameters: torch.optim.SGD(parameters, 0.01, momentum=0.9),
    "NAdam": lambda parameters: torch.optim.NAdam(parameters, 0.01, eps=1e-3, weight_decay=0.1),
}


@pytest.mark.parametrize(
    ("optimizer_name", "ending", "earlier_steps"),
    [
        ("AdamW", "sync", 0),
        ("AdamW", "sync", 2),
        ("AdamW", "read", 1),
        ("AdamW", "read before the update", 1),
        ("SGD", "sync", 0),
        ("NAdam", "sync", 1),
    ],
)
def test_a_step_that_does_not_fit_is_undone(optimizer_name, ending, earlier_steps):
    on_cpu, batches = Pairs(), torch.randn(earlier_steps + 2, 8, 4)
    model = copy.deepcopy(on_cpu).to("xla")
    reference, optimizer = (OPTIMIZERS[optimizer_name](m.parameters()) for m in (on_cpu, model))
    for index, batch in enumerate(batches):
        if index == earlier_steps:
            before = state_of(model, optimizer)
            with pytest.raises(torch.OutOfMemoryError, match=r"needs [\d.]+ GiB, and .* is free"):
                train(model, optimizer, torch.randn(TOO_MANY, 4).to("xla"), ending)
            torch.testing.assert_close(state_of(model, optimizer), before, rtol=0, atol=0)
        train(on_cpu, reference, batch)
        train(model, optimizer, batch.to("xla"), ending)
    torch.testing.assert_close(
        state_of(model, optimizer), state_of(on_cpu, reference), rtol=1e-3, atol=1e-4
    )


@pytest.mark.parametrize("is_after_the_update", [False, True])
def test_a_metric_that_does_not_fit_spares_its_step(is_after_the_update):
    on_cpu, x = Pairs(), torch.randn(8, 4)
    model = copy.deepcopy(on_cpu).to("xla")
    reference, optimizer = (OPTIMIZERS["AdamW"](each.parameters()) for each in (on_cpu, model))
    train(on_cpu, reference, x)

    loss = model(x.to("xla"))
    loss.backward()
    if is_after_the_update:
        optimizer.step()
    with pytest.raises(torch.OutOfMemoryError):
        too_large(loss.detach()).item()
    if not is_after_the_update:
        optimizer.step()
    torch_xla.sync()
    torch.testing.assert_close(
        state_of(model, optimizer), state_of(on_cpu, reference), rtol=1e-3, atol=1e-4
    )


def test_a_scaler_and_a_scheduler_are_as_before():
    model = Pairs().to("xla")
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    scaler = torch_xla.amp.GradScaler(growth_interval=1)

    def step(rows):
        scaler.scale(model(torch.randn(rows, 4).to("xla"))).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        torch_xla.sync()
        optimizer.zero_grad()

    for _ in range(2):
        before = state_of(model, optimizer), scaler.get_scale(), scheduler.last_epoch
        with pytest.raises(torch.OutOfMemoryError):
            step(TOO_MANY)
        after = state_of(model, optimizer), scaler.get_scale(), scheduler.last_epoch
        torch.testing.assert_close(after, before, rtol=0, atol=0)
        step(8)
    assert scheduler.get_last_lr() == [0.0025]


def test_trainer_finds_a_batch_that_fits(tmp_path):
    class Greedy(Pairs):
        def forward(self, x):
            return {"loss": super().forward(x) + (too_large(x) if len(x) > 8 else 0)}

    def weights_after(batch_size):
        torch.manual_seed(0)
        model, rows = Greedy(), [{"x": row} for row in torch.randn(24, 4)]
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=batch_size,
            auto_find_batch_size=True,
            max_steps=3,
            train_sampling_strategy="sequential",
            save_strategy="no",
            learning_rate=0.01,
            adam_epsilon=1e-3,
        )
        transformers.Trainer(model, arguments, train_dataset=rows).train()
        assert model.layers[0].weight.is_xla
        return {name: value.cpu() for name, value in model.state_dict().items()}

    torch.testing.assert_close(weights_after(9), weights_after(8))


def test_what_came_before_the_step_stays():
    on_cpu, x = Pairs(), torch.randn(8, 4)
    model = copy.deepcopy(on_cpu).to("xla")
    optimizers = [OPTIMIZERS["AdamW"](each.parameters()) for each in (on_cpu, model)]
    # None of this is synced: a change of the weights, and then a whole step that fits.
    for each, optimizer in zip((on_cpu, model), optimizers, strict=True):
        weight = each.layers[0].weight
        weight.data.add_(weight.data @ weight.data)
        each(x.to(weight.device)).backward()
        optimizer.step()
        optimizer.zero_grad()
    with pytest.raises(torch.OutOfMemoryError):
        train(model, optimizers[1], torch.randn(TOO_MANY, 4).to("xla"))
    torch.testing.assert_close(
        state_of(model, optimizers[1]), state_of(on_cpu, optimizers[0]), rtol=1e-3, atol=1e-4
    )


def test_writes_stay_up_to_the_one_that_does_not_fit():
    values = torch.randn(3, 8)
    first, failing, last = (row.to("xla") for row in values)
    view, unrelated = first[2:], last * 2
    first.mul_(3)
    result = too_large(first)
    result += 1
    for _ in range(130):
        failing += result
    first.add_(1)
    last.add_(1)
    with pytest.raises(torch.OutOfMemoryError):
        torch_xla.sync()
    torch_xla.sync()

    found = [each.cpu() for each in (first, view, failing, last, unrelated)]
    expected = [values[0] * 3, values[0, 2:] * 3, values[1], values[2], values[2] * 2]
    torch.testing.assert_close(found, expected)
    with pytest.raises(torch.OutOfMemoryError):
        result.item()


@pytest.mark.parametrize("way", ["compiled model", "compiled step", "replayed step"])
def test_accelerate_finds_a_batch_that_fits(way):
    on_cpu, x = Pairs(), torch.randn(TOO_MANY, 4)
    model = copy.deepcopy(on_cpu).to("xla")
    reference, optimizer = (OPTIMIZERS["AdamW"](each.parameters()) for each in (on_cpu, model))
    forward = torch.compile(model) if way == "compiled model" else model

    def step(batch):
        forward(batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    wrappers = {"compiled step": torch.compile, "replayed step": torch_xla_triton.replay}
    run = wrappers[way](step) if way in wrappers else step
    sizes = iter([TOO_MANY // 2, 8])

    @find_executable_batch_size(starting_batch_size=TOO_MANY, reduce_batch_size_fn=sizes.__next__)
    def fit(size):
        run(x[:size].to("xla"))
        torch_xla.sync()
        return size

    assert fit() == 8
    train(on_cpu, reference, x[:8])
    torch.testing.assert_close(
        state_of(model, optimizer), state_of(on_cpu, reference), rtol=1e-3, atol=1e-4
    )


@pytest.mark.parametrize("optimizer_name", ["AdamW", "NAdam"])
def test_a_compiled_update_is_undone(optimizer_name, fresh_compiler):
    on_cpu, x = Pairs(), torch.randn(8, 4)
    model = copy.deepcopy(on_cpu).to("xla")
    reference, optimizer = (OPTIMIZERS[optimizer_name](m.parameters()) for m in (on_cpu, model))
    schedules = [torch.optim.lr_scheduler.StepLR(each, 2, 0.5) for each in (reference, optimizer)]

    @torch.compile
    def update():
        optimizer.step()
        schedules[1].step()

    def step(batch):
        model(batch.to("xla")).backward()
        update()
        torch_xla.sync()
        optimizer.zero_grad()

    for _ in range(2):
        with pytest.raises(torch.OutOfMemoryError):
            step(torch.randn(TOO_MANY, 4))
        step(x)
        train(on_cpu, reference, x)
        schedules[0].step()
    assert schedules[1].last_epoch == 2
    torch.testing.assert_close(
        state_of(model, optimizer), state_of(on_cpu, reference), rtol=1e-3, atol=1e-4
    )


def test_replay_follows_a_tensor_that_a_failed_graph_left_pending():
    values = torch.randn(8)
    scale, failed = values.to("xla") * 2, too_large(values.to("xla")).expand(2)
    with pytest.raises(torch.OutOfMemoryError):
        torch_xla.sync()
    step, x = torch_xla_triton.replay(lambda x: x * scale), values.to("xla")
    metrics.clear_counters()
    for added in range(5):
        torch.testing.assert_close(step(x).cpu(), values * (values * 2 + added))
        scale += 1
    assert metrics.counter_value("TritonReplays")
    del failed


def test_a_graph_that_does_not_compile_loses_nothing():
    values = torch.randn(8)
    weight, earlier = values.to("xla"), values.to("xla")
    earlier.mul_(2)
    [broken] = xlac.BINDINGS._xla_custom_call(
        [weight], "no_such_target", [[8]], [torch.float32], False, "", 4, {}
    )
    weight.sub_(broken)
    with pytest.raises(RuntimeError, match="no_such_target"):
        torch_xla.sync()
    weight.add_(1)
    torch_xla.sync()
    torch.testing.assert_close([weight.cpu(), earlier.cpu()], [values + 1, values * 2])


def test_a_tensor_that_tracing_left_behind_is_an_error():
    values = torch.randn(8)
    weight = values.to("xla")
    weight.mul_(2)
    leftover = torch_xla_triton.xla.graphs.placeholder([8], "f32")
    derived = leftover + 1
    with pytest.raises(RuntimeError, match="has no value"):
        torch_xla.sync()
    torch_xla.sync()
    for tensor in (leftover, derived):
        with pytest.raises(RuntimeError, match="has no value"):
            tensor.cpu()
    torch.testing.assert_close(weight.cpu(), values * 2)


def test_eager_mode_gives_the_same_error():
    values = torch.randn(8)
    weight = values.to("xla")
    with torch_xla.experimental.eager_mode_context(True), pytest.raises(torch.OutOfMemoryError):
        weight.add_(too_large(weight)).cpu()
    assert torch.equal(weight.cpu(), values)


@pytest.mark.host
def test_tensors_of_two_devices_are_an_error():
    values = torch.randn(2, 8)
    first, second = values[0].to("xla:0"), values[1].to("xla:1")
    with pytest.raises(RuntimeError, match="same device"):
        torch.stack([first, second]).cpu()
    torch.testing.assert_close(torch.stack([first.cpu(), second.cpu()]), values)


@pytest.mark.gpu
def test_a_small_pool(run_program):
    run_program(
        """
        import pytest, torch, torch_xla, torch_xla_triton
        torch_xla_triton.init()
        limit = torch_xla.core.xla_model.get_memory_info()["bytes_limit"]
        values = torch.randn(1024, 1024)
        weight = values.to("xla")

        with pytest.raises(torch.OutOfMemoryError, match="A tensor needs"):
            torch.ones(limit + (1 << 20), dtype=torch.uint8).to("xla")
        # Half of the pool is free, but in blocks of a sixteenth.
        parts = [torch.ones(limit // 16, dtype=torch.uint8).to("xla") for _ in range(15)]
        del parts[1::2]
        rows = limit // 5 // 4096
        weight.sub_((torch.ones(rows, 1024, device="xla").cumsum(0) @ weight).tanh().mean(0))
        with pytest.raises(torch.OutOfMemoryError, match="largest free block"):
            torch_xla.sync()
        assert torch.equal(weight.cpu(), values)

        del parts
        weight.sub_((torch.ones(rows, 1024, device="xla").cumsum(0) @ weight).tanh().mean(0))
        torch_xla.sync()
        assert not torch.equal(weight.cpu(), values)
        """,
        PJRT_ALLOCATOR_PREALLOCATE="true",
        PJRT_ALLOCATOR_FRACTION=0.02,
    )
