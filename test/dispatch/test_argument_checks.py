"""Calls that PyTorch rejects raise the same error on XLA, and those that CUDA takes still run."""

import pytest
import torch
import torch.nn.functional as F
import torch_xla


def maker(device):
    def make(*shape, dtype=torch.float32):
        return (torch.rand(shape) * 4).to(dtype).to(device)

    return make


def overlapping(function):
    return lambda new: function(new(6))


def assign(tensor, index, value):
    tensor[index] = value


long, half, double, byte = (
    {"dtype": x} for x in (torch.long, torch.half, torch.double, torch.uint8)
)
REJECTED = {
    "integers times a float": lambda new: new(3, **long).mul_(0.5),
    "integers divided in place": lambda new: new(3, **long).div_(2),
    "a sine in place": lambda new: new(3, **long).sin_(),
    "a list in place": lambda new: torch._foreach_mul_([new(3, **long)], 0.5),
    "an integer out": lambda new: torch.add(new(3), new(3), out=new(3, **long)),
    "a write that would grow": lambda new: new(3).add_(new(2, 3)),
    "mm": lambda new: new(2, 3) @ new(3, 2, **double),
    "bmm": lambda new: new(2, 2, 3, **half) @ new(2, 3, 2),
    "linear": lambda new: F.linear(new(2, 3), new(4, 3), new(4, **double)),
    "dot": lambda new: new(3) @ new(3, **long),
    "einsum": lambda new: torch.einsum("ij,jk", new(2, 3), new(3, 2, **double)),
    "cross": lambda new: torch.linalg.cross(new(3), new(3, **double)),
    "convolution": lambda new: F.conv2d(new(1, 4, 5, 5, **byte), new(2, 2, 3, 3), groups=2),
    "a convolution's bias": lambda new: F.conv1d(new(1, 2, 5), new(2, 2, 3), new(2, **double)),
    "layer_norm": lambda new: F.layer_norm(new(2, 3), [3], new(3, **double)),
    "batch_norm": lambda new: F.batch_norm(new(2, 3, **double), new(3), new(3)),
    "a fill that overflows": lambda new: new(3, **half).fill_(1e9),
    "a masked fill that overflows": lambda new: new(3, **half).masked_fill(new(3) > 1, -1e9),
    "full": lambda new: torch.full([3], 300, **byte, device=new().device),
    "padding that overflows": lambda new: F.pad(new(3, **half), (1, 1), value=1e9),
    "full_like": lambda new: torch.full_like(new(3, **half), 1e9),
    "a float alpha": lambda new: torch.add(new(3, **long), 1, alpha=0.5),
    "a negative power": lambda new: new(3, **long) ** -1,
    "bits of floats": lambda new: new(3) & new(3),
    "a difference of masks": lambda new: (new(3) > 1) - (new(3) > 1),
    "a mean of integers": lambda new: new(3, **long).mean(),
    "float indices": lambda new: F.embedding(new(3), new(5, 2)),
    "an expanded tensor": lambda new: new(1, 3).expand(2, 3).add_(1),
    "an expanded out": lambda new: torch.cat([new(1), new(1)], out=new(1).expand(2)),
    "a shifted copy": overlapping(lambda x: x[1:].copy_(x[:-1])),
    "a transposed operand": overlapping(lambda x: x[:4].view(2, 2).add_(x[:4].view(2, 2).t())),
    "one of its own elements": overlapping(lambda x: x.sub_(x[0])),
    "an out that grows": lambda new: torch.gather(new(5), 0, (x := new(3, **long))[1:], out=x[:1]),
    "slice_scatter": lambda new: new(4, 3).slice_scatter(new(1, 3), 0, 0, 2),
    "values for indices": lambda new: assign(new(5, 2), new(3, **long), new(2, 2)),
    "values for a mask": lambda new: assign(new(5), new(5) > -1, new(2)),
    "values of another dtype": lambda new: assign(new(5), new(2, **long), new(2, **double)),
}


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize("name", REJECTED)
def test_the_error_is_pytorchs(name):
    with pytest.raises(Exception) as expected:
        REJECTED[name](maker("cpu"))
    for _ in range(2):
        with pytest.raises(expected.type) as found:
            REJECTED[name](maker("xla"))
        assert str(found.value) == str(expected.value)


def test_a_call_that_passed_does_not_vouch_for_a_wrong_one():
    x = torch.arange(8.0).to("xla")
    x[:4].copy_(x[4:])
    filled = x.half().fill_(6e4)
    with pytest.raises(RuntimeError, match="single memory location"):
        x[:4].copy_(x[2:6])
    with pytest.raises(RuntimeError, match="overflow"):
        filled.fill_(7e4)
    torch_xla.sync()
    assert x.tolist() == [4, 5, 6, 7] * 2 and filled.tolist() == [6e4] * 8


def test_what_cuda_takes_still_runs():
    x = torch.tensor([[1.0, 2], [3, 4]]).to("xla")
    state = torch.get_rng_state()
    with torch.autocast("xla", torch.bfloat16):
        product = x.half() @ x
    results = [
        product,
        x.half().clamp(max=1e9),
        x.half().add(x.half(), alpha=1e5).isinf(),
        x.long().mul_(torch.tensor(2)),
        x * torch.tensor(0.5, dtype=torch.float64),
        (y := x.clone()).add_(y),
        x[:1].clone().expand(2, 2).zero_(),
        F.batch_norm(x.half(), x[0] * 0, x[0] * 0 + 1, x[0].half(), eps=0),
        x.clone().uniform_(1, 1),
        (x > 1).trace().bool(),
    ]
    torch_xla.sync()
    assert [each.flatten().tolist() for each in results] == [
        *([7, 10, 15, 22], [1, 2, 3, 4], [True] * 4, [2, 4, 6, 8], [0.5, 1, 1.5, 2]),
        *([2, 4, 6, 8], [0] * 4, [1, 4, 3, 8], [1] * 4, [True]),
    ]
    assert torch.equal(state, torch.get_rng_state())


def test_a_compiled_product_of_mixed_dtypes_raises(fresh_compiler):
    new = maker("xla")
    with pytest.raises(RuntimeError, match="same dtype"):
        torch.compile(lambda x, y: x @ y, backend="openxla")(new(2, 3), new(3, 2, **half))


def test_a_transposed_convolution_refuses_a_bias_of_another_dtype():
    new = maker("xla")
    with pytest.raises(RuntimeError, match="bias type"):
        F.conv_transpose1d(new(2, 4), new(2, 2, 4), new(4, **double), groups=2)


@pytest.mark.parametrize("name", ["native_batch_norm", "_native_batch_norm_legit"])
def test_statistics_that_are_too_short_are_refused(name):
    new = maker("xla")
    with pytest.raises(RuntimeError, match="running_mean should contain 300 elements not 3"):
        getattr(torch, name)(new(4, 300), None, None, new(3), new(3), True, 0.1, 1e-5)
