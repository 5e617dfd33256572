"""A graph reuses a buffer only if nothing else can read it."""

import copy
import io
import pickle
import threading

import pytest
import support
import torch
import torch_xla

import torch_xla_triton
from torch_xla_triton.xla import xlac


def computed(cpu):
    tensor = cpu.to("xla")
    torch_xla.sync()
    return tensor


def address(tensor):
    torch_xla.sync(wait=True)
    return xlac.BINDINGS._unsafe_buffer_pointer(tensor)


def read_at_once(tensor):
    tensor.cpu()
    return tensor


def saved_once(tensor):
    torch.save(tensor, io.BytesIO())
    return tensor


COPIES = {
    "clone": torch.clone,
    "clone, read": lambda x: read_at_once(x.clone()),
    "deepcopy, saved": lambda x: saved_once(copy.deepcopy(x)),
    "to": lambda x: x.to(copy=True),
    "to its device": lambda x: x.to(x.device, x.dtype, copy=True),
    "tensor": lambda x: torch.tensor(x),
    "asarray": lambda x: torch.asarray(x, copy=True),
    "copy_": lambda x: torch.empty_like(x).copy_(x),
    "copy_, read": lambda x: read_at_once(torch.empty_like(x).copy_(x)),
    "cat of one": lambda x: torch.cat([x]),
    "repeat once": lambda x: x.repeat(1, 1),
    "no padding": lambda x: torch.nn.functional.pad(x, (0, 0)),
    "alias_copy": torch.alias_copy,
    "detach_copy": torch.detach_copy,
    "expand_copy": lambda x: torch.expand_copy(x, x.shape),
    "view_copy": lambda x: torch.view_copy(x, x.shape),
    "roll by none": lambda x: x.roll(0, 0),
    "flip of none": lambda x: x.flip(()),
    "power of one": lambda x: x**1,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
}


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("syncs_between", [False, True])
@pytest.mark.parametrize("make_copy", COPIES.values(), ids=COPIES)
def test_a_copy_and_its_source_survive_each_others_updates(make_copy, syncs_between):
    values = torch.randn(4, 8)
    for updated in (0, 1):
        source = computed(values)
        pair = [source, make_copy(source)]
        if syncs_between:
            torch_xla.sync()
        for _ in range(2):
            pair[updated].mul_(2)
            torch_xla.sync()
        torch.testing.assert_close(pair[updated].cpu(), values * 4)
        torch.testing.assert_close(pair[1 - updated].cpu(), values)


def test_the_best_weights_survive_more_training():
    model = torch.nn.Linear(8, 8).to("xla")
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)

    def step():
        model(torch.randn(4, 8).to("xla")).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync()

    step()
    best, file = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"])), io.BytesIO()
    torch.save(best, file)
    step()
    file.seek(0)
    torch.testing.assert_close(best, torch.load(file), check_device=False)
    assert not torch.equal(best[0]["weight"], model.weight)


def test_a_pending_operator_of_another_thread_keeps_its_input():
    values = torch.randn(16)
    x, results, has_traced, may_read = computed(values), [], threading.Event(), threading.Event()

    def reader():
        torch_xla.sync()
        pending = x + 1
        has_traced.set()
        may_read.wait()
        results.append(pending.cpu())

    thread = threading.Thread(target=reader)
    thread.start()
    has_traced.wait()
    x.mul_(3)
    torch_xla.sync()
    may_read.set()
    thread.join()
    torch.testing.assert_close(results, [values + 1])


def test_replay_leaves_copies_alone():
    values = torch.randn(4, 8)
    x = computed(values)
    step = torch_xla_triton.replay(lambda: x.mul_(2).sum())
    copies = []
    for _ in range(5):
        step()
        copies.append(x.to(copy=True))
    torch.testing.assert_close([c.cpu() for c in copies], [values * 2**i for i in range(1, 6)])


HOLDERS = {
    "nothing": lambda x: None,
    "detach": torch.detach,
    "data": lambda x: x.data,
    "parameter": torch.nn.Parameter,
    "a view that was read": lambda x: read_at_once(x.t()),
}
UPDATES = {
    "operator": lambda x: x.mul_(2),
    "through data": lambda x: x.data.mul_(2),
    "launch": lambda x: support.add[(1,)](x, x, x, x.numel(), 64),
}


@pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)
@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_an_update_in_place_keeps_its_buffer(hold, update):
    values = torch.randn(4, 8)
    x = computed(values) + 0
    before, held = address(x), hold(x)
    for _ in range(3):
        update(x)
        assert address(x) == before
    torch.testing.assert_close(x.cpu(), values * 8)
    del held


def test_training_keeps_its_buffers():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)).to("xla")
    optimizer, x = torch.optim.AdamW(model.parameters()), torch.randn(4, 8).to("xla")
    aliases = model.state_dict()

    def step():
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    for run in (step, torch_xla_triton.replay(step)):
        for _ in range(3):
            run()
        before = set(map(address, model.parameters()))
        for _ in range(3):
            loss = run()
            assert set(map(address, model.parameters())) == before
    assert loss.isfinite()
    torch.testing.assert_close(aliases, model.state_dict())
