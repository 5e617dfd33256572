"""Losses and metrics outside a compiled function stop compiling, and give the CPU's results."""

import copy

import pytest
import torch
import torch.nn.functional as F
import torch_xla
from support import compilations, counter
from torch import nn

from torch_xla_triton.compile.buckets import steps
from torch_xla_triton.runtime import varying_parts
from torch_xla_triton.xla.padding import families

pytestmark = pytest.mark.usefixtures("clean_graph", "fresh_compiler", "full_precision")
# The first ones may compile. None is a capacity, and all fit one.
EARLY, LATE = (9, 21, 13, 27, 18, 11), (23, 14, 29, 10, 23)


@pytest.fixture(autouse=True)
def _as_in_a_new_process(monkeypatch):
    monkeypatch.setattr(families, "_families", {})
    monkeypatch.setattr(varying_parts, "_padded_shapes", set())
    monkeypatch.setattr(varying_parts, "_rewritten", {})
    # As for a real model's logits, which are too large for the host.
    monkeypatch.setattr(varying_parts, "_BYTES_PER_RUN", 1 << 30)
    with steps.poisoned():
        yield


def shifted_loss(logits, ids):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def read_at_the_end(logits, ids, update):
    loss = shifted_loss(logits, ids)
    update(loss)
    return loss.item()


def metrics_before_the_update(logits, ids, update):
    loss, mask = shifted_loss(logits, ids), ids[:, 1:] > 2
    with torch.no_grad():
        scaled = logits[:, :-1].clone().div_(0.7)
        logs = scaled.log_softmax(-1)
        entropy = (-(logs.exp() * logs).sum(-1) * mask).sum() / mask.sum()
        found = [entropy.item(), ((logs.argmax(-1) == ids[:, 1:]) & mask).sum().item()]
    update(loss)
    return found


def with_a_sync(logits, ids, update):
    losses = -logits.log_softmax(-1).gather(-1, ids[..., None])
    torch_xla.sync()
    update(losses.mean())
    torch_xla.sync()
    return losses.detach().square().mean().item()


def trained(model, forward, device, step, lengths):
    optimizer, found = torch.optim.SGD(model.parameters(), 0.5), []

    def update(loss):
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    for length in lengths:
        ids = torch.randint(11, (3, length), generator=torch.Generator().manual_seed(length))
        # The host does not know these values, so the device checks them.
        labels = ids.float().to(device).long()
        found.append(step(forward(ids.to(device)), labels, update))
    return found, [each.detach().cpu() for each in model.parameters()]


def models(width):
    torch.manual_seed(0)
    on_cpu = nn.Sequential(nn.Embedding(11, width), nn.Tanh(), nn.Linear(width, 11))
    on_xla = copy.deepcopy(on_cpu).to("xla")
    return (on_cpu, on_cpu, "cpu"), (on_xla, torch.compile(on_xla), "xla")


@pytest.mark.parametrize("step", [read_at_the_end, metrics_before_the_update, with_a_sync])
def test_new_lengths_compile_nothing(step):
    theirs, ours = models(5)
    for lengths in (EARLY, LATE):
        before = compilations(), counter("TritonPaddedGraphs")
        found, expected = trained(*ours, step, lengths), trained(*theirs, step, lengths)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert compilations() == before[0] and counter("TritonPaddedGraphs") >= before[1] + len(LATE)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.uint8, torch.bool])
def test_a_result_that_keeps_its_padding_is_a_tensor_like_any_other(dtype):
    compiled, kept = torch.compile(lambda x: x.abs() * 2), []

    def work(function, x):
        result = (function(x).sqrt().floor() + 1).to(dtype)
        return result, result[1:], result.clone()

    for length in EARLY:
        x = torch.randint(-9, 9, (length, 3)).float()
        kept.append((work(compiled, x.to("xla")), work(lambda x: x.abs() * 2, x)))
        torch_xla.sync()
    for ours, theirs in kept[-2:]:
        for result, *_ in (ours, theirs):
            result[2] = 0
        torch_xla.sync()
        torch.testing.assert_close([each.cpu() for each in ours], list(theirs))


def test_a_bad_label_is_still_reported():
    _, (_, forward, _) = models(6)
    for length in (*EARLY, 15):
        ids = torch.randint(11, (3, length))
        labels = ids.index_fill(1, torch.tensor([4]), 11) if length == 15 else ids
        unknown = labels.float().to("xla").long()
        loss, before = shifted_loss(forward(ids.to("xla")), unknown), compilations()
        if length != 15:
            assert loss.isfinite().item()
    with pytest.raises(RuntimeError, match="11"):
        loss.isfinite().item()
    assert compilations() == before
