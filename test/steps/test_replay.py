"""`replay` gives what calling the step every time gives."""

import pytest
import torch
import torch_xla
from support import affine, assert_close, assert_equal, compilations, counter, over, xla

from torch_xla_triton import replay

pytestmark = [
    pytest.mark.usefixtures("clean_graph"),
    pytest.mark.filterwarnings("ignore:.*appends to a list"),
]


def test_training_with_buffers_and_a_rate_that_changes_between_calls():
    def train(device, wrap):
        torch.manual_seed(1)
        model = torch.nn.Linear(4, 3)
        model.register_buffer("seen", torch.zeros(4))
        model.to(device)
        rate, traces = torch.tensor(0.5).to(device), []

        def step(x, targets):
            traces.append(None)
            model.seen += x.sum(0)
            loss = (model(x) * 0.5 - targets["y"]).square().mean()
            loss.backward()
            with torch.no_grad():
                for weight in model.parameters():
                    weight -= rate * weight.grad
            model.zero_grad()
            return {"loss": loss, "name": "a step"}

        run = wrap(step)
        results = []
        for number in range(7):
            x, y = torch.randn(8, 4), torch.randn(8, 3)
            results.append(run(x.to(device), targets={"y": y.to(device)}))
            if number == 4:
                rate /= 4
        assert results[-1]["name"] == "a step"
        return [result["loss"] for result in results] + list(model.state_dict().values()), len(
            traces
        )

    replays = counter("TritonReplays")
    actual, traces = train("xla", replay)
    for tensor, expected in zip(actual, train("cpu", lambda step: step)[0], strict=True):
        assert_close(tensor, expected, atol=5e-3, rtol=5e-3)
    assert (traces, counter("TritonReplays") - replays) == (2, 5)


def test_a_kernel_updates_state_in_its_own_buffer_and_an_argument():
    x = torch.randn(9)
    total = xla(x)

    def step(batch):
        over(affine, total, total, total, 1, 1.5)
        over(affine, batch, batch, batch, 2.0, 0)

    run, addresses = replay(step), set()
    for size in 3, 3, 3, 4, 3, 4, 4:
        batch = xla(values := torch.randn(size))
        run(batch)
        assert_equal(batch, 2 * values)
        addresses.add(torch_xla._XLAC._unsafe_buffer_pointer(total))
    assert_close(total, x + 7 * 1.5)
    assert len(addresses) == 1


def test_a_python_value_that_keeps_changing_keeps_being_traced():
    shifts = iter([2.0, 3.0, 4.0, 5.0, 6.0])

    def step(x):
        shift, out = next(shifts), torch.empty_like(x)
        over(affine, x, x, out, 1, shift)
        return out + shift

    run = replay(step)
    assert [run(xla([1.0] * 13))[0].item() for _ in range(5)] == [5, 7, 9, 11, 13]


def test_random_numbers_are_new_in_every_replay():
    run = replay(lambda x: torch.rand_like(x))
    draws = [run(torch.zeros(8, device="xla")).tolist() for _ in range(3)]
    settled = compilations(), counter("TritonReplays")
    draws += [run(torch.zeros(8, device="xla")).tolist() for _ in range(3)]
    assert len(set(map(tuple, draws))) == 6
    assert (compilations(), counter("TritonReplays") - 3) == settled


def test_steps_that_cannot_be_replayed_leave_the_state_alone():
    x = torch.randn(5)
    total = xla(x)
    for step, error, message in [
        (lambda: total.add_(1).sum().item(), RuntimeError, "(?i)unexpected execution"),
        (lambda: None, ValueError, "must update or return tensors"),
    ]:
        with pytest.raises(error, match=message):
            replay(step)()
        assert_equal(total, x)
    with pytest.raises(ValueError, match="share memory"):
        replay(torch.add)(total[:4], total[1:])
