"""A loop that never syncs runs step by step, and gives what it gives on the CPU."""

import copy

import pytest
import torch
import torch.nn.functional as F
import torch_xla
from support import compilations, executions
from torch import nn

import torch_xla_triton

pytestmark = pytest.mark.usefixtures("clean_graph")


def network(*sizes):
    return nn.Sequential(nn.Linear(*sizes[:2]), nn.Tanh(), nn.Linear(*sizes[1:]))


class Training:
    """Each of the methods that take a batch is the body of a loop."""

    def __init__(self, device):
        torch.manual_seed(1)
        self.model, self.other = network(6, 7, 3).to(device), network(3, 5, 6).to(device)
        self.average = copy.deepcopy(self.model).requires_grad_(False)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.01, eps=1e-3)
        self.second = torch.optim.SGD(self.other.parameters(), 0.1, momentum=0.5)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.scaler = torch.amp.GradScaler(device, init_scale=4.0)
        self.total, self.losses = torch.ones(2).to(device), []

    def loss(self, x):
        return self.model(x).square().mean()

    def plain(self, x):
        self.loss(x).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def with_all_around_it(self, x):
        self.optimizer.zero_grad()
        loss = self.loss(x)
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.05)
        self.optimizer.step()
        self.scheduler.step()
        with torch.no_grad():
            for mean, new in zip(self.average.parameters(), self.model.parameters(), strict=True):
                mean.lerp_(new, 0.25)
        self.total += loss.detach()

    def by_hand(self, x):
        self.loss(x).backward()
        for parameter in self.model.parameters():
            parameter.data -= 0.1 * parameter.grad
            parameter.grad = None

    def by_replacing_data(self, x):
        self.loss(x).backward()
        for parameter in self.model.parameters():
            parameter.data = parameter.data - 0.1 * parameter.grad
        self.model.zero_grad()

    def by_hand_without_backward(self, x):
        grads = torch.autograd.grad(self.loss(x), list(self.model.parameters()))
        with torch.no_grad():
            for parameter, grad in zip(self.model.parameters(), grads, strict=True):
                parameter.sub_(grad, alpha=0.1)

    def adversarial(self, x):
        fake = self.other(x[:, :3])
        self.optimizer.zero_grad()
        F.softplus(-self.model(x)).mean().backward()
        F.softplus(self.model(fake.detach())).mean().backward()
        self.optimizer.step()
        self.second.zero_grad()
        F.softplus(-self.model(fake)).mean().backward()
        self.second.step()

    def read_after_the_update(self, x):
        loss = self.loss(x)
        self.total += 1
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses.append(loss.item())

    def read_before_the_update(self, x):
        loss = self.loss(x)
        loss.backward()
        self.losses.append(loss.item())
        self.optimizer.step()
        self.optimizer.zero_grad()

    def read_before_backward(self, x):
        loss = self.loss(x)
        self.losses.append(loss.item())
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def accumulating(self, x):
        for factor in (2, 3, 4, 5):
            self.loss(x * factor).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def scaled(self, x):
        self.scaler.scale(self.loss(x)).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

    def results(self):
        modules = (self.model, self.other, self.average)
        weights = [each.detach().cpu() for module in modules for each in module.parameters()]
        return weights, self.total.cpu(), torch.tensor(self.losses)


def train(body, device, syncs=False):
    """The results, and the compilations and executions of the last four steps."""
    training, counts = Training(device), []
    for batch in torch.randn(8, 5, 6):
        x = batch.to(device)
        counts.append(torch.tensor([compilations(), executions()]))
        body(training, x)
        if syncs:
            torch_xla.sync()
    return training.results(), (counts[-1] - counts[-5]).tolist()


@pytest.mark.parametrize(
    ("body", "graphs"),
    [
        (Training.plain, 1),
        (Training.with_all_around_it, 1),
        (Training.by_hand, 1),
        (Training.by_replacing_data, 1),
        (Training.by_hand_without_backward, 1),
        (Training.adversarial, 1),
        (Training.read_after_the_update, 1),
        (Training.read_before_the_update, 2),
        (Training.read_before_backward, 2),
        (Training.accumulating, 4),
        (Training.scaled, 2),
    ],
)
def test_a_loop_finds_its_steps(body, graphs):
    results, counts = train(body, "xla")
    torch.testing.assert_close(results, train(body, "cpu")[0], rtol=1e-3, atol=1e-5)
    assert counts == [0, 4 * graphs]


@pytest.mark.parametrize("body", [Training.adversarial, Training.accumulating])
def test_a_loop_that_syncs_runs_nothing_else(body, limits):
    limits(pending_loop_size=1, part_size=1)  # As if the model were large.
    training = Training("xla")
    training.plain(torch.randn(5, 6).to("xla"))
    torch_xla.sync()
    for step, batch in enumerate(torch.randn(3, 5, 6)):
        before = executions()
        body(training, batch.to("xla"))
        # The second optimizer computes its new state at once.
        assert executions() == before or not step
        torch_xla.sync()
        assert executions() == before + 1 or not step


def test_dropout_does_not_depend_on_where_steps_end():
    def weights(syncs):
        training = Training("xla")
        training.model.insert(1, nn.Dropout())
        for batch in torch.randn(3, 5, 6):
            training.accumulating(batch.to("xla"))
            if syncs:
                torch_xla.sync()
        return training.results()

    torch.testing.assert_close(weights(syncs=False), weights(syncs=True), rtol=1e-4, atol=1e-6)


def test_a_read_keeps_what_autograd_saved():
    model, x = network(6, 7, 3).to("xla"), torch.randn(5, 6).to("xla")
    loss = model(x).square().mean()
    loss.item()
    loss.backward()
    graph = torch_xla._XLAC._get_xla_tensors_hlo([each.grad for each in model.parameters()])
    assert graph.count(" dot(") == 3 and "tanh(" not in graph


@pytest.mark.parametrize("batches", [6, 150])
def test_an_evaluation_that_only_adds_up(batches):
    def evaluate(model, device):
        total, outputs, most_pending = 0, [], 0
        start = executions()
        with torch.no_grad():
            for done, batch in enumerate(data):
                outputs.append(model(batch.to(device)))
                total += outputs[-1].square().sum()
                most_pending = max(most_pending, done - (executions() - start))
        return [total.cpu(), *(each.cpu() for each in outputs)], most_pending

    model, data = network(6, batches, 2), torch.randn(batches, 5, 6)
    expected, _ = evaluate(model, "cpu")
    before = compilations()
    results, most_pending = evaluate(model.to("xla"), "xla")
    torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-4)
    assert compilations() - before <= 3 and most_pending < 100


def test_an_evaluation_right_after_a_step():
    def results(device):
        torch.manual_seed(2)
        training, batches = Training(device), [each.to(device) for each in torch.randn(7, 5, 6)]
        training.by_hand(batches[0])
        with torch.no_grad():
            return sum(map(training.loss, batches[1:])).cpu(), training.results()

    before = executions()
    torch.testing.assert_close(results("xla"), results("cpu"), rtol=1e-3, atol=1e-5)
    assert executions() == before + 7


def test_work_that_does_not_repeat_has_a_bound(limits):
    limits(pending_nodes=40)
    values = torch.randn(8)
    x, before = values.to("xla"), executions()
    for _ in range(50):
        x, values = (each.sin() + each for each in (x, values))
    assert executions() > before
    torch.testing.assert_close(x.cpu(), values)


def test_uploads_that_only_the_graph_keeps_have_a_bound(limits):
    limits(pending_bytes=1 << 12)
    data, total, before = torch.randn(100, 256), 0, executions()
    for row in data:
        total = total + row.to("xla").sin().abs()
    assert executions() > before
    torch.testing.assert_close(total.cpu(), data.sin().abs().sum(0))


def test_nothing_is_cut_while_a_function_is_traced(limits):
    from torch_xla.experimental.scan import scan

    def long(x):
        for _ in range(12):
            x = x.sin() + x
        return x

    limits(pending_nodes=4)
    values = torch.randn(3, 8)
    for wrapper in (torch.compile, torch_xla_triton.replay):
        torch.testing.assert_close(wrapper(long)(values.to("xla")).cpu(), long(values))
    carry, _ = scan(lambda h, x: (long(h + x), h), values[0].to("xla"), values[1:].to("xla"))
    torch.testing.assert_close(carry.cpu(), long(long(values[0] + values[1]) + values[2]))


def test_a_step_that_does_not_fit_is_undone_when_the_next_begins():
    training, reference = Training("xla"), Training("cpu")
    batch, large = torch.randn(5, 6), torch.randn(1 << 20, 6)
    for each in (training, reference):
        each.loss = lambda x, model=each.model: (x @ x.t()).tanh().mm(model(x)).square().mean()
    with pytest.raises(torch.OutOfMemoryError):
        for x in (batch, large, batch):
            training.plain(x.to("xla"))
    for x in (batch, batch):
        reference.plain(x)
    training.plain(batch.to("xla"))
    torch.testing.assert_close(training.results(), reference.results(), rtol=1e-3, atol=1e-5)


def test_a_step_does_not_run_while_the_next_is_traced(fresh_compiler):
    def fit(model, x):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    layer, small = nn.Linear(6, 3).to("xla"), torch.randn(5, 6).to("xla")
    optimizer, before = torch.optim.SGD(layer.parameters(), 0.1), layer.weight.detach().cpu()
    steps = [(lambda x: (x @ x.t()).tanh() @ layer(x), torch.randn(1 << 20, 6).to("xla"))]
    steps.append((torch.compile(layer), small))
    with pytest.raises(torch.OutOfMemoryError):
        for model, x in steps:
            fit(model, x)
    torch.testing.assert_close(layer.weight.detach().cpu(), before)
