"""Operators lay their results out as they do on other devices, or a launch refuses them."""

import pytest
import torch
from operator_layouts import layouts_of
from support import assert_close, assert_equal, copy, over, xla
from torch.nn import functional

WEIGHT = torch.randn(4, 3, 3, 3)


def channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    "function",
    [
        lambda t: t.mT.sin() + t.mT,
        lambda t: t.mT.contiguous() * t.mT,
        lambda t: t.permute(2, 0, 3, 1)[1:, :, ::2].half(),
        lambda t: t.mT.sum(1),
        lambda t: t.mT.softmax(-1),
        lambda t: t.mT[[1, 0]],
        lambda t: t.mT.cpu().to(t.device),
        lambda t: torch.zeros_like(t[:1].expand(2, -1, -1, -1).mT),
        lambda t: torch.add(t.mT, 1, out=t.new_empty(0)),
        lambda t: torch.add(t.mT, 1, out=t.new_empty(t.mT.shape)),
        lambda t: torch.einsum("abcd,ebcf->fdae", t, t),
        lambda t: torch.stack([t[0].permute(2, 0, 1)] * 2),
        lambda t: torch.stack([t[0].permute(2, 0, 1)] * 2, -1),
        lambda t: torch.cat([channels_last(t)] * 2, 1),
        lambda t: functional.max_pool2d(channels_last(t), 2),
        lambda t: functional.conv2d(channels_last(t), WEIGHT.to(t.device)).relu(),
        lambda t: functional.interpolate(channels_last(t), scale_factor=2),
        lambda t: t.clone().resize_(2, 5),
        lambda t: t.clone().squeeze_().transpose_(0, 2).unsqueeze_(1),
        lambda t: torch.view_as_real(torch.view_as_complex(t[..., :2]).mT * 2j),
        lambda t: torch.as_strided_scatter(t.mT * 1, t[0, 0, 0], (6,), (2,), 3),
    ],
)
@pytest.mark.usefixtures("full_precision")
def test_like_the_cpu(function):
    x = torch.randn(2, 3, 4, 6)
    actual, expected = function(xla(x)), function(x)
    assert (actual.stride(), actual.storage_offset()) == (
        expected.stride(),
        expected.storage_offset(),
    )
    assert_close(actual, expected, atol=1e-4, rtol=1e-3)


def test_data_that_is_assigned_keeps_its_place():
    flat, parameter = xla(torch.randn(20)), torch.nn.Parameter(torch.zeros(3, 4, device="xla"))
    parameter.data = flat[8:].view(4, 3).t()
    assert (parameter.stride(), parameter.storage_offset()) == ((1, 3), 8)
    parameter.square().sum().backward()
    assert parameter.grad.stride() == (1, 3)
    assert_close(parameter.grad, 2 * flat.cpu()[8:].view(4, 3).t())


def test_a_model_made_channels_last():
    model = torch.nn.Conv2d(3, 4, 3).to("xla", memory_format=torch.channels_last)
    assert model.weight.stride() == (27, 1, 9, 3)
    assert model(xla(torch.randn(2, 3, 5, 5))).is_contiguous(memory_format=torch.channels_last)


def test_a_launch_refuses_a_layout_that_is_not_known():
    x = torch.randn(3, 4) > 0
    unknown, out = (
        xla(x).nonzero() + 1,
        torch.empty(2 * int(x.sum()), dtype=torch.int64, device="xla"),
    )
    with pytest.raises(NotImplementedError, match="'copy': argument 'x' comes from nonzero"):
        over(copy, out, unknown, out)
    over(copy, out, unknown.contiguous(), out)
    assert_equal(out, (x.nonzero() + 1).flatten())


def test_a_view_beyond_its_storage_is_refused():
    with pytest.raises(RuntimeError, match="out of bounds for storage of size 32"):
        xla(torch.randn(8))[4:].as_strided((5,), (1,))


@pytest.mark.gpu
@pytest.mark.sweep
@pytest.mark.parametrize("part", range(16))
def test_pytorchs_own_samples_against_cuda(part):
    from torch.testing._internal.common_methods_invocations import op_db

    wrong = []
    for operator in op_db[part::16]:
        if operator.name.startswith(("jiterator", "sparse", "to_sparse", "_segment")):
            continue
        ours, theirs = (layouts_of(operator, device) for device in ("xla", "cuda"))
        for case in ours.keys() & theirs.keys():
            pairs = zip(ours[case]["results"], theirs[case]["results"], strict=True)
            if any(a is not None and len(a) == len(b) and a != b for a, b in pairs):
                wrong.append((operator.full_name, case))
    assert not wrong


def windows_then_write(t):
    t = t.mT * 1
    t.unfold(1, 2, 1)[:, 0].mul_(3)
    return t.as_strided((3, 2), (5, 2), 1).sin()


def write_in_gaps(t):
    out = t.new_empty_strided((4, 6), (1, 8))
    out.copy_(t)[1:, ::2] *= t[:3, :3]
    return out.cos()


@pytest.mark.parametrize(
    "function",
    [windows_then_write, write_in_gaps, lambda t: (t.t() * t.t()).diagonal(1).exp()],
)
def test_gradients_through_views_and_writes(function):
    x = torch.randn(4, 6)
    expected, actual = (t.requires_grad_() for t in (x.clone(), xla(x)))
    for tensor in expected, actual:
        function(tensor).square().sum().backward()
    assert_close(actual.grad, expected.grad, atol=1e-4, rtol=1e-4)


FOR_THE_CPU = {
    "empty_like": lambda x: torch.empty_like(x, device="cpu").copy_(x),
    "ones_like": lambda x: torch.ones_like(x, device="cpu"),
    "full_like": lambda x: torch.full_like(x, 3, dtype=torch.int32, device="cpu"),
    "randn_like": lambda x: torch.randn_like(x, device="cpu"),
    "randint_like": lambda x: torch.randint_like(x, torch.tensor(9), device="cpu"),
    "new_full": lambda x: x.new_full((2, 3), 2, device="cpu"),
    "new_empty_strided": lambda x: x.new_empty_strided((3, 2), (1, 3), device="cpu").fill_(2),
    "linspace": lambda x: torch.linspace(x[0, 0], x[1, 1], 5),
    "logspace": lambda x: torch.logspace(x[0, 0], 2, 5, device="cpu"),
}


@pytest.mark.parametrize("name", FOR_THE_CPU)
@pytest.mark.parametrize("view", [lambda x: x, torch.t, lambda x: x.t()[::2]])
def test_a_tensor_for_another_device_is_a_real_one(name, view):
    x, results = torch.randn(3, 4), []
    for device in ("cpu", "xla"):
        torch.manual_seed(1)
        results.append(FOR_THE_CPU[name](view(x.to(device))))
    # NumPy reads the memory itself, which a wrapper lacks.
    torch.testing.assert_close(torch.from_numpy(results[1].numpy()), results[0], check_stride=True)
