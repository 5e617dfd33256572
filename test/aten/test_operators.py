"""Operators that torch_xla gets wrong, refuses or leaves to the CPU, against the CPU's own."""

import pytest
import torch
import torch_xla
import torch_xla.debug.metrics as metrics
from support import affine, assert_close, assert_equal, over
from torch.nn import functional as F
from torch.nn.utils import rnn


def written(x, view):
    x = x.clone()
    view(x).mul_(3)
    return x


def other(x, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(x.device)


IMAGE, VOLUME = (2, 4, 7, 6), (1, 2, 5, 6, 5)
# name -> (a function, the shape of its argument)
CASES = {
    "slice from before the start": (lambda x: x[-4095:], (16,)),
    "slice to before the start": (lambda x: torch.cat([x[:, :-99], x[:, -99:2]], 1), (3, 4)),
    "write to such a slice": (lambda x: written(x, lambda x: x[-99:2]), (5,)),
    "as_strided of a slice": (lambda x: x[4:].as_strided((2, 2), (2, 1)), (12,)),
    "as_strided of a row": (lambda x: x[1].as_strided((3, 2), (1, 1)), (3, 4)),
    "write to as_strided": (
        lambda x: written(x, lambda x: x.as_strided((2, 2), (4, 1), 5)),
        (3, 4),
    ),
    "diagonal": (lambda x: x.diagonal(), (2, 3, 4)),
    "diagonal above": (lambda x: x.diagonal(1, 3, 0), (4, 2, 5, 3)),
    "diagonal below": (lambda x: x.diagonal(-2, 1, 2), (2, 5, 3)),
    "write to a diagonal": (lambda x: written(x, torch.diagonal), (3, 4, 2)),
    "unfold": (lambda x: x.unfold(1, 3, 2), (2, 8, 3)),
    "elu": (F.elu, (20,)),
    "celu": (lambda x: F.celu(x, 0.5), (20,)),
    "selu": (F.selu, (20,)),
    "elu in place": (lambda x: F.elu(x.clone(), inplace=True), (20,)),
    "amax and amin of everything": (lambda x: torch.stack([x.amax(), x.amin()]), (3, 4)),
    "an empty list of dimensions": (lambda x: x.sum(()) + x.mean((), True) * x.var(()), (3, 4)),
    "a tie for the maximum": (lambda x: (x - x.detach() + x.detach().sign()).amax(), (3, 4)),
    "logit outside its range": (lambda x: x.logit(0.1), (20,)),
    "least norm": (
        lambda x: x.norm(-torch.inf) + torch.linalg.vector_norm(x, -torch.inf, 1),
        (3, 4),
    ),
    "counting norm": (lambda x: x * torch.linalg.vector_norm(x.relu().detach(), 0), (9,)),
    "pdist": (lambda x: F.pdist(x, 1.5), (4, 3)),
    "reflection that crops": (lambda x: F.pad(x, (-1, 2, 1, -2), mode="reflect"), IMAGE),
    "replication that crops": (lambda x: F.pad(x, (2, -3), mode="replicate"), (2, 3, 7)),
    "loss of one sample": (lambda x: F.cross_entropy(x, torch.tensor(2).to(x.device)), (5,)),
    "nearest": (lambda x: F.interpolate(x, scale_factor=1.7), IMAGE),
    "bilinear": (lambda x: F.interpolate(x, scale_factor=1.7, mode="bilinear"), IMAGE),
    "bicubic": (lambda x: F.interpolate(x, (5, 9), mode="bicubic"), IMAGE),
    "linear": (lambda x: F.interpolate(x, 11, mode="linear"), (2, 3, 7)),
    "grid_sample": (lambda x: F.grid_sample(x, other(x, 2, 3, 3, 2), align_corners=True), IMAGE),
    "pixel_shuffle": (lambda x: F.pixel_shuffle(x, 2), IMAGE),
    "adaptive pooling": (lambda x: F.adaptive_avg_pool2d(x, (3, 4)), IMAGE),
    "pooling with a divisor": (lambda x: F.avg_pool2d(x, 3, 2, 1, True, False, 2), IMAGE),
    "pooling to the ceiling": (lambda x: F.avg_pool3d(x, 3, 2, 1, True), VOLUME),
    "layer_norm far from zero": (lambda x: F.layer_norm(x + 1000, (6,)), (3, 6)),
    "batch_norm far from zero": (
        lambda x: F.batch_norm(x + 1000, None, None, training=True),
        IMAGE,
    ),
    "weight_norm": (lambda x: torch._weight_norm(x, other(x, 3, 1), 0), (3, 4)),
    "addmm with factors": (lambda x: torch.addmm(x, x, x.t(), beta=0.5, alpha=2), (3, 3)),
    "exp2": (torch.exp2, (5,)),
    "polar": (lambda x: torch.view_as_real(torch.polar(x.detach(), other(x, 5))) * x[0], (5,)),
    "logaddexp": (lambda x: torch.logaddexp(x, other(x, 5)), (5,)),
    "dilated pooling": (lambda x: F.max_pool3d(x, 2, 1, 0, (1, 2, 1)), VOLUME),
    "cdist of unlike batches": (lambda x: torch.cdist(x, other(x, 3, 5, 4), 1), (2, 1, 3, 4)),
    "nuclear norms": (lambda x: torch.linalg.matrix_norm(x, "nuc"), (2, 3, 3)),
}


@pytest.mark.usefixtures("clean_graph", "full_precision")
@pytest.mark.parametrize("name", CASES)
def test_value_and_gradient(name):
    function, shape = CASES[name]
    on_cpu = torch.randn(shape, requires_grad=True)
    expected = function(on_cpu)
    upstream = torch.randn(expected.shape)
    expected.backward(upstream)

    metrics.clear_counters()
    on_xla = on_cpu.detach().to("xla").requires_grad_()
    actual = function(on_xla)
    actual.backward(upstream.to("xla"))
    torch_xla.sync()
    assert_close(actual, expected, atol=1e-3, rtol=1e-3)
    assert_close(on_xla.grad, on_cpu.grad, atol=2e-3, rtol=1e-3)
    assert not metrics.executed_fallback_ops()


def test_repaired_operators_can_wait_for_a_kernel():
    """On the host back end, that needs the GIL."""
    values = torch.randn(6)
    for change in (
        lambda x: x.index_put_((x > 0,), torch.zeros_like(x[0])),
        lambda x: x.copy_(x.sigmoid().bernoulli(generator=torch.Generator().manual_seed(0))),
    ):
        x = values.to("xla")
        over(affine, x, x, x, 2, 0)
        assert_equal(change(x), change(2 * values))


@pytest.mark.usefixtures("clean_graph", "full_precision")
def test_a_recurrent_layer_takes_a_packed_sequence():
    layer, padded = torch.nn.LSTM(3, 2), torch.randn(3, 2, 3)

    def run(device):
        layer.to(device).zero_grad()
        packed = rnn.pack_padded_sequence(padded.to(device), [2, 3], enforce_sorted=False)
        output, _ = rnn.pad_packed_sequence(layer(packed)[0])
        output.square().sum().backward()
        return torch.cat([output.flatten(), layer.weight_ih_l0.grad.flatten()])

    expected = run("cpu")
    assert_close(run("xla"), expected)


def test_count_nonzero_is_an_integer():
    counts = torch.count_nonzero(torch.tensor([[0.0, 2.0], [0.5, 3.0]]).to("xla"), 1)
    assert (counts.dtype, counts.tolist()) == (torch.int64, [1, 2])


@pytest.mark.parametrize("limits", [(0, 7), (2, 5), (0, 0)])
@pytest.mark.parametrize("dtype", [torch.int32, torch.float32])
def test_histc_stays_on_the_device(dtype, limits):
    values = torch.randint(-1, 9, (200,))
    metrics.clear_counters()
    counts = torch.histc(values.to(dtype).to("xla"), 8, *limits)
    assert counts.dtype == dtype and not metrics.executed_fallback_ops()
    assert_equal(counts, torch.histc(values.double(), 8, *limits))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_numbers_in_float8(dtype):
    x = torch.randn(3).to(dtype).to("xla")
    for filled in torch.full_like(x, 2.5), x.new_full((3,), 2.5), x.clone().fill_(2.5):
        assert (filled.dtype, filled.float().tolist()) == (dtype, [2.5] * 3)
    assert F.pad(x, (1, 0), value=2.5).float().tolist() == [2.5, *x.float().tolist()]


@pytest.mark.parametrize("look_up", [F.embedding, lambda ids, table: table[ids]])
def test_the_gradient_of_a_common_row_in_bfloat16(look_up):
    table = torch.randn(4, 8).bfloat16().to("xla").requires_grad_()
    look_up(torch.full((1024,), 2).to("xla"), table).sum().backward()
    assert table.grad[:, 0].tolist() == [0, 0, 1024, 0]


@pytest.mark.parametrize(
    "reduce", [torch.mean, torch.var, lambda x: x.cumsum(0), lambda x: x.softmax(0)]
)
def test_reductions_of_bfloat16_round_once(reduce):
    x = (torch.rand(1283) + 1).bfloat16()
    actual = reduce(x.to("xla"))
    assert actual.dtype == torch.bfloat16
    assert_close(actual.float(), reduce(x.double()), rtol=2**-8, atol=0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: F.conv2d(x, x[:3, :, :1, :1], w),
        lambda x, w: F.conv_transpose1d(x.flatten(2), x[:3, :, 0, :1], w),
        lambda x, w: F.nll_loss(x * w[:, None, None], x[:, 0].long()),
        lambda x, w: w * w.scatter_reduce(0, x.flatten().long(), x.flatten(), "sum"),
    ],
    ids=["convolution", "transposed", "loss of pixels", "scatter_reduce"],
)
def test_gradients_that_add_up_thousands_of_bfloat16(function):
    x, weight = (torch.rand(4, 3, 31, 29) + 1).bfloat16(), torch.randn(3).bfloat16()
    actual, expected = weight.to("xla").requires_grad_(), weight.double().requires_grad_()
    function(x.to("xla"), actual).sum().backward()
    function(x.double(), expected).sum().backward()
    assert_close(actual.grad.float(), expected.grad, rtol=0.02, atol=0)


def with_gradient(function, x):
    result = function(x.requires_grad_())
    return result, *torch.autograd.grad(result, x, x.detach().flip(0))


@pytest.mark.parametrize(
    "function", [F.gelu, lambda x: F.gelu(x, approximate="tanh"), F.silu, F.mish, F.softplus]
)
def test_activations_of_bfloat16_round_once(function):
    x = torch.randn(500).bfloat16()
    actual, expected = with_gradient(function, x.to("xla")), with_gradient(function, x.double())
    for tensor, reference in zip(actual, expected, strict=True):
        assert tensor.dtype == torch.bfloat16
        assert_close(tensor.float(), reference, rtol=2**-8, atol=1e-5)


@pytest.mark.parametrize("function", [F.hardtanh, F.relu6, F.hardsigmoid, F.hardswish])
def test_gradients_at_corners(function):
    x = torch.tensor([-3, -1, 0, 1, 3, 6, *torch.randn(6)])
    assert_close(with_gradient(function, x.to("xla"))[1], with_gradient(function, x)[1])


@pytest.mark.parametrize("shape", [(8, 3, 5, 5), (40, 3)])
def test_batch_norm_of_halves_far_from_zero(shape):
    reference, norm = (torch.nn.BatchNorm1d(3) for _ in "ab")
    for layer in reference, norm:
        torch.manual_seed(1)
        layer.weight.data, layer.bias.data = torch.randn(2, 3)
    x, upstream = (torch.randn(shape) + 500).half().flatten(min(2, len(shape) - 1)), torch.randn(3)
    results = []
    for layer, tensor in (reference, x.float()), (norm.to("xla"), x.to("xla")):
        output = layer(tensor.requires_grad_())
        (output.transpose(1, -1).sin() * upstream.to(tensor.device)).sum().backward()
        results.append([output, tensor.grad, layer.running_mean, layer.running_var])
    for expected, actual in zip(*results, strict=True):
        assert_close(actual, expected, rtol=5e-3, atol=5e-3)


def test_batch_norm_keeps_its_running_statistics():
    reference, norm = torch.nn.BatchNorm1d(3), torch.nn.BatchNorm1d(3).to("xla")
    for training in True, True, False:
        x = torch.randn(6, 3)
        assert_close(norm.train(training)(x.to("xla")), reference.train(training)(x))
        torch_xla.sync()
    assert_close(norm.running_var, reference.running_var)


@pytest.mark.parametrize(
    "view", [lambda w: w.squeeze(1), lambda w: w.unbind()[1], lambda w: F.linear(w, w[:, 0])]
)
def test_views_in_inference_mode_of_a_tensor_made_outside_it(view):
    w = torch.randn(2, 1, 3)
    on_xla = torch.nn.Parameter(w.to("xla"))
    with torch.inference_mode():
        actual, expected = view(on_xla), view(w)
    assert actual.is_inference() == expected.is_inference()
    assert_close(actual, expected, atol=1e-2, rtol=1e-2)


def test_a_mask_of_another_shape_is_refused():
    x, mask = torch.randn(4, 3).to("xla"), torch.tensor([True, False]).to("xla")
    with pytest.raises(IndexError, match="shape of the mask"):
        x[mask]
    with pytest.raises(IndexError, match="shape of the mask"):
        x[:, mask] = x[:, :1]


def test_max_pooling_under_torch_func():
    gradient = torch.func.grad(lambda x: F.max_pool2d(x, 2).sin().sum())
    x = torch.randn(IMAGE)
    assert_close(gradient(x.to("xla")), gradient(x))
