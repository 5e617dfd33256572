"""PyTorch's optimizers and clipping on XLA, against the same on the CPU."""

import copy
import functools

import pytest
import torch
import torch_xla
from support import assert_close, compilations, xla
from torch.optim import SGD, Adam, AdamW, RMSprop

from torch_xla_triton import replay

pytestmark = pytest.mark.usefixtures("clean_graph")

SHAPES = [(3, 4), (5,), (), (3, 4)]
OPTIMIZERS = {
    "sgd": SGD,
    "momentum": functools.partial(SGD, momentum=0.9, dampening=0.3, weight_decay=0.1),
    "nesterov": functools.partial(SGD, momentum=0.8, nesterov=True, maximize=True, fused=True),
    "adam": functools.partial(Adam, weight_decay=0.1, betas=(0.8, 0.9)),
    "amsgrad": functools.partial(Adam, amsgrad=True, maximize=True, betas=(0.5, 0.5), foreach=True),
    "adamw": AdamW,
    "fused": functools.partial(AdamW, fused=True, weight_decay=0.3),
    "another": RMSprop,
}


def parameters(device, dtype=torch.float32, shapes=SHAPES):
    generator = torch.Generator().manual_seed(0)
    values = (torch.randn(shape, generator=generator) for shape in shapes)
    return [torch.nn.Parameter(value.to(dtype).to(device)) for value in values]


def give_gradients(weights, seed):
    generator = torch.Generator().manual_seed(seed)
    for weight in weights:
        weight.grad = torch.randn(weight.shape, generator=generator).to(weight)


def train(optimizer, steps, skipped=()):
    weights = optimizer.param_groups[0]["params"]
    for step in steps:
        give_gradients(weights, step)
        if step in skipped:
            weights[1].grad = None
        optimizer.param_groups[0]["lr"] *= 0.9
        optimizer.step()
        torch_xla.sync()
    return weights


def assert_all_close(actual, expected, **tolerances):
    for tensor, wanted in zip(actual, expected, strict=True):
        assert_close(tensor, wanted, **tolerances)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_steps(name):
    skipped = () if name == "nesterov" else (0, 2)  # The CPU's fused SGD cannot skip at first.
    results = [
        train(OPTIMIZERS[name](parameters(device), lr=0.1), range(5), skipped)
        for device in ("xla", "cpu")
    ]
    assert_all_close(*results)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
def test_counts_of_any_dtype_advance(dtype):
    results = []
    for device in ("xla", "cpu"):
        optimizer = Adam(parameters(device), lr=0.1)
        train(optimizer, range(1))
        for state in optimizer.state.values():
            state["step"] = state["step"].to(dtype)
        results.append(train(optimizer, range(1, 4)))
        assert [state["step"].item() for state in optimizer.state.values()] == [4] * len(SHAPES)
    assert_all_close(*results)


def test_autograd_notices_a_step_before_the_backward_pass():
    weights = parameters("xla")
    loss = weights[0].square().sum()
    train(SGD(weights, lr=0.1), range(1))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("foreach", [False, True])
def test_capturable_with_a_rate_on_the_device(foreach):
    rate = torch.tensor(0.1).to("xla")
    optimizer = AdamW(parameters("xla"), lr=rate, capturable=True, foreach=foreach)
    assert_all_close(train(optimizer, range(4)), train(AdamW(parameters("cpu"), lr=0.1), range(4)))


@pytest.mark.parametrize("name", ["momentum", "adam", "fused"])
def test_only_the_first_step_compiles(name):
    optimizer = OPTIMIZERS[name](parameters("xla", shapes=[(7, 2), (6,)]), lr=1.0)
    train(optimizer, [0])
    before = compilations()
    optimizer.param_groups[0]["weight_decay"] = 0
    train(optimizer, range(1, 5))
    assert compilations() == before


@pytest.mark.parametrize("name", ["momentum", "adamw", "fused"])
def test_the_graph_does_not_grow_with_the_parameters(name):
    def operations(count):
        weights = parameters("xla", shapes=[(2,)] * count)
        optimizer = OPTIMIZERS[name](weights, lr=0.1)
        train(optimizer, [0])
        torch.nn.utils.clip_grad_norm_(weights, 0.5)
        optimizer.step()
        lines = torch_xla._XLAC._get_xla_tensors_text(weights).splitlines()
        return sum(" = " in line and "device_data" not in line for line in lines)

    assert operations(30) == operations(3) < 20


@pytest.mark.parametrize("name", ["momentum", "adamw", "fused"])
@pytest.mark.parametrize("devices", [("xla", "cpu"), ("cpu", "xla")])
def test_state_moves_between_devices(name, devices):
    first = OPTIMIZERS[name](parameters(devices[0]), lr=0.1)
    weights = [torch.nn.Parameter(w.detach().to(devices[1])) for w in train(first, range(2))]
    second = OPTIMIZERS[name](weights, lr=7.0)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    assert_all_close(train(second, range(2, 4)), train(first, range(2, 4)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_each_step_rounds_once(dtype):
    """The CPU's fused AdamW also works in float32 or wider."""
    actual = train(AdamW(parameters("xla", dtype), lr=0.1), range(3))
    expected = train(AdamW(parameters("cpu", dtype), lr=0.1, fused=True), range(3))
    assert_all_close(actual, expected, atol=0, rtol=1e-12 if dtype == torch.float64 else 2**-7)


def test_fused_adam_keeps_counting_when_a_scaler_joins():
    optimizer = OPTIMIZERS["fused"](parameters("xla"), lr=0.1)
    weights = train(optimizer, range(2))
    optimizer.grad_scale, optimizer.found_inf = xla(1.0), xla(1.0)
    give_gradients(weights, 9)
    optimizer.step()
    optimizer.found_inf = xla(0.0)
    train(optimizer, [2])
    del optimizer.grad_scale, optimizer.found_inf
    expected = train(OPTIMIZERS["fused"](parameters("cpu"), lr=0.1), range(4))
    assert_all_close(train(optimizer, [3]), expected)
    assert optimizer.state[weights[0]]["step"] == 4


def test_a_step_between_forward_and_backward_is_noticed():
    weights = parameters("xla")
    loss = (weights[0] * weights[3]).sum()
    give_gradients(weights, 0)
    SGD(weights, 0.1).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.sweep
def test_thousands_of_tensors_in_one_step():
    shapes = [(1,)] * 820
    results = [train(AdamW(parameters(d, shapes=shapes), lr=0.1), [0]) for d in ("xla", "cpu")]
    assert_close(*map(torch.cat, results))


@pytest.mark.parametrize("order", [2, 1.5, torch.inf])
@pytest.mark.parametrize("limit", [0.5, 100])
def test_clipping(order, limit):
    results = []
    for weights in parameters("xla"), parameters("cpu"):
        give_gradients(weights, 0)
        norm = torch.nn.utils.clip_grad_norm_(iter(weights), limit, order, foreach=True)
        results.append([norm, *(weight.grad for weight in weights)])
    assert_all_close(*results)


def test_clipping_can_refuse_an_infinite_norm():
    weights = parameters("xla")
    give_gradients(weights, 0)
    weights[1].grad /= 0
    with pytest.raises(RuntimeError, match="non-finite"):
        torch.nn.utils.clip_grad_norm_(weights, 1, error_if_nonfinite=True)


def sharing(kind, device):
    """Parameters whose memory overlaps, and the tensor that has all of it."""
    base = torch.linspace(1, 2, 9).view(3, 3).to(device)
    first = torch.nn.Parameter(base)
    views = {
        "transposed": lambda: [first, torch.nn.Parameter(base.t())],
        "twice": lambda: [first, *parameters(device), first],
        "overlapping": lambda: [torch.nn.Parameter(base.view(-1)[i : i + 4]) for i in (0, 4, 2, 5)],
    }
    return views[kind](), base


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize(
    ("kind", "name"), [("transposed", "sgd"), ("twice", "adam"), ("overlapping", "momentum")]
)
def test_parameters_that_share_memory_take_turns(kind, name):
    results = []
    for device, wrap in ("xla", replay), ("xla", lambda step: step), ("cpu", lambda step: step):
        weights, base = sharing(kind, device)
        give_gradients(weights, 0)
        step = wrap(OPTIMIZERS[name](weights, lr=0.1).step)
        for _ in range(4):
            step()
            torch_xla.sync()
        results.append([base.cpu(), *(weight.cpu() for weight in weights)])
    assert_all_close(results[0], results[2])
    assert_all_close(results[1], results[2])


def test_gradients_that_share_memory_are_clipped_in_turn():
    results = []
    for weights in parameters("xla"), parameters("cpu"):
        give_gradients(weights, 0)
        weights[3].grad = weights[0].grad
        norm = torch.nn.utils.clip_grad_norm_([*weights, weights[1]], 0.5, foreach=False)
        results.append([norm, *(weight.grad for weight in weights)])
    assert_all_close(*results)


EXTREMES = torch.tensor([0, 1, -1e-15, 1e15, -1e30, torch.inf, -torch.inf, torch.nan])


@pytest.mark.parametrize(
    "make",
    [
        *(OPTIMIZERS[name] for name in ("sgd", "momentum", "adam", "amsgrad", "adamw")),
        Adam,
        functools.partial(Adam, betas=(0.0, 0.0), eps=0),
        functools.partial(AdamW, weight_decay=0),
    ],
)
def test_infinities_and_extremes(make):
    results = []
    for device in "xla", "cpu":
        values, grads = torch.cartesian_prod(EXTREMES, EXTREMES).T.contiguous()
        weights = [torch.nn.Parameter(values.to(device)), *parameters(device, shapes=[(0, 2)])]
        optimizer = make(weights, lr=0.1)
        for grad in grads, torch.ones_like(grads):
            give_gradients(weights, 0)
            weights[0].grad = grad.to(device)
            optimizer.step()
            results.append(weights[0].detach().cpu().clone())
    assert_all_close(results[:2], results[2:], equal_nan=True)


@pytest.mark.parametrize("order", [2, 1, torch.inf, -torch.inf, -1])
def test_clipping_of_infinities_and_extremes(order):
    for value in EXTREMES:
        results = []
        for weights in parameters("xla"), parameters("cpu"):
            give_gradients(weights, 0)
            weights[1].grad = torch.tensor([1, 2, value, 3, 4]).to(weights[1])
            norm = torch.nn.utils.clip_grad_norm_(weights, 0.5, order)
            results.append([norm, *(weight.grad for weight in weights)])
        assert_all_close(*results, equal_nan=True)
