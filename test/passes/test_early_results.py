"""A step's loss can be read while its backward pass runs, and is what a later read gives."""

import copy
import threading

import pytest
import torch
import torch.nn.functional as F
import torch_xla
from support import affine, assert_close, over, xla

from torch_xla_triton import _C, replay
from torch_xla_triton.passes import early_results, pipeline

pytestmark = pytest.mark.usefixtures("fresh_compiler")
CLASSES = 7


class Slow(torch.autograd.Function):
    """Its backward pass launches a kernel. On a GPU, it also takes tens of milliseconds."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        if not grad.is_xla:
            return grad
        same = torch.empty_like(grad := grad.contiguous())
        over(affine, grad, grad, same, 1.0, 0.0)
        if _C.list_devices():
            large = grad.flatten()[0].float().expand(8192, 8192).sin()
            same = same + ((large @ large).sin() @ large).sin().max().floor().clamp(max=-2).add(2)
        return same


@pytest.fixture
def held(monkeypatch, on_gpu):
    """On the host back end, a kernel waits until this is set."""
    event = threading.Event()
    if not on_gpu:
        from torch_xla_triton.host import interpreter

        interpret = interpreter.interpret
        monkeypatch.setattr(
            interpreter, "interpret", lambda *args: (event.wait(20), interpret(*args))
        )
    yield event
    event.set()
    torch_xla.sync(wait=True)


@pytest.fixture
def sent(monkeypatch):
    """For each program that is compiled, how many results it sends early."""
    counts = []
    note = pipeline.Pass("note", lambda module: counts.append(len(early_results.positions(module))))
    monkeypatch.setattr(pipeline, "PASSES", [*pipeline.PASSES, note])
    return counts


def models(width, dtype=torch.float32, depth=10):
    layers = [m for _ in range(depth) for m in (torch.nn.Linear(width, width), torch.nn.Tanh())]
    model = torch.nn.Sequential(*layers, torch.nn.Linear(width, CLASSES)).to(dtype)
    return model, copy.deepcopy(model).to("xla")


def passes(model, x, labels, is_slow=False):
    logits = model(x)
    loss = F.cross_entropy(Slow.apply(logits) if is_slow else logits, labels)
    loss.backward()
    return loss.detach(), logits.detach().abs().mean()


def trainer(model, is_slow=False):
    optimizer = torch.optim.SGD(model.parameters(), 0.5)

    def step(x, labels):
        loss, _ = passes(model, x, labels, is_slow)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def batch(width, dtype=torch.float32):
    return torch.randn(6, width).to(dtype), torch.randint(CLASSES, (6,))


@pytest.mark.parametrize(
    ("wrap", "dtype"),
    [
        (lambda model: model, torch.float32),
        (lambda model: model, torch.float64),
        (torch.compile, torch.bfloat16),
    ],
    ids=["float32", "float64", "compiled"],
)
def test_losses_are_read_before_the_backward_pass_ends(held, wrap, dtype):
    on_cpu, model = models(8, dtype)
    forward, close = wrap(model), {"atol": 0.03, "rtol": 0.03} if dtype is torch.bfloat16 else {}
    before = _C.early_downloads()
    for _ in range(4):
        held.clear()
        # The host's plugin would wait for the graph to free an input, so they all stay.
        inputs = [*map(xla, plain := batch(8, dtype))]
        results = passes(forward, *inputs, is_slow=True)
        torch_xla.sync()
        early = [result.cpu() for result in results]
        held.set()
        torch_xla.sync(wait=True)
        assert [result.item() for result in results] == [result.item() for result in early]
        torch.testing.assert_close(early, [*passes(on_cpu, *plain)], **close)
        assert_close(model[0].weight.grad, on_cpu[0].weight.grad, **close)
        model.zero_grad(), on_cpu.zero_grad()
    assert _C.early_downloads() > before


@pytest.mark.parametrize("wrap", [lambda step: step, replay], ids=["plain", "replay"])
def test_each_of_many_steps_under_way_gives_its_own_loss(wrap, sent):
    on_cpu, model = models(9 + (wrap is replay))
    reference, step = trainer(on_cpu), wrap(trainer(model))
    batches = [batch(on_cpu[0].in_features) for _ in range(12)]
    losses = []
    for inputs in batches:
        losses.append(step(*map(xla, inputs)))
        torch_xla.sync()
    found = [loss.item() for loss in reversed(losses)][::-1]
    assert found == pytest.approx([reference(*inputs).item() for inputs in batches], rel=1e-4)
    assert max(sent) >= 1


def test_a_bad_label_raises_at_the_read_of_its_loss_and_of_the_next(sent):
    step = trainer(models(11)[1], is_slow=True)
    x, labels = batch(11)
    step(xla(x), xla(labels)).item()
    for given in labels + CLASSES, labels:
        with pytest.raises(RuntimeError, match="out of bounds"):
            step(xla(x), xla(given)).item()
    assert max(sent) == 1


def test_a_bad_label_in_an_unread_step_raises_at_the_next_loss():
    step = trainer(models(11)[1], is_slow=True)
    x, labels = batch(11)
    with pytest.raises(RuntimeError, match="out of bounds"):
        step(xla(x), xla(labels + CLASSES))
        step(xla(x), xla(labels)).item()


def test_nothing_is_sent_by_a_small_step_or_a_forward_pass(sent):
    x, labels = map(xla, batch(12))
    trainer(models(12, depth=2)[1])(x, labels).item()
    with torch.no_grad():
        F.cross_entropy(models(12, depth=30)[1](x), labels).item()
    assert sent and not any(sent)
