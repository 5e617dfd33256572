"""nn.RNN, nn.GRU and nn.LSTM on XLA, against the same modules on the CPU."""

import copy
import io

import pytest
import torch
import torch_xla
import torch_xla.debug.metrics as metrics
from torch import nn
from torch.nn.utils import rnn
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_xla_triton.compile.buckets import steps
from torch_xla_triton.xla import xlac


def on(device, values):
    def move(tensor):
        return tensor.detach().to(device).requires_grad_(tensor.is_floating_point())

    return tree_map_only(torch.Tensor, move, values)


def weighted_sum(results):
    generator = torch.Generator().manual_seed(1)
    return sum(
        (each * torch.randn(each.shape, generator=generator).to(each.device)).sum()
        for each in tree_leaves(results)
    )


def results_and_gradients(layer, inputs, call):
    results = call(layer, *inputs)
    sources = [*tree_leaves(inputs), *layer.parameters()]
    return [*tree_leaves(results), *torch.autograd.grad(weighted_sum(results), sources)]


def compare(layer, *inputs, call=nn.Module.__call__, on_xla=None, tolerance=1e-4):
    expected = results_and_gradients(layer, on("cpu", inputs), call)
    found = results_and_gradients(copy.deepcopy(layer).to("xla"), on("xla", inputs), on_xla or call)
    torch_xla.sync()
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours.cpu().to(theirs), theirs, atol=tolerance, rtol=tolerance)
    return found


def packed(lengths, **options):
    def call(layer, padded, *state):
        batch = rnn.pack_padded_sequence(padded, lengths, layer.batch_first, enforce_sorted=False)
        output, last = layer(batch, *state)
        return rnn.pad_packed_sequence(output, layer.batch_first, **options)[0], last

    return call


def compilations():
    return (metrics.metric_data("CompileTime") or [0])[0]


def test_the_modules_are_pytorchs_own():
    assert nn.GRU is nn.modules.rnn.GRU
    output, _ = nn.GRU(3, 2)(rnn.pack_sequence([torch.randn(2, 3), torch.randn(1, 3)]))
    assert output.data.shape == (3, 2)


def test_stacked_bidirectional_lstm_with_projections():
    layer = nn.LSTM(3, 5, 2, batch_first=True, bidirectional=True, proj_size=2)
    found = compare(layer, torch.randn(3, 6, 3), (torch.randn(4, 3, 2), torch.randn(4, 3, 5)))
    assert found[0].stride() == (4, 12, 1)


@pytest.mark.parametrize(
    ("kind", "options", "shape"),
    [
        (nn.GRU, {"num_layers": 2}, (5, 2, 3)),
        (nn.LSTM, {"bias": False}, (1, 3)),
        (nn.RNN, {"bidirectional": True, "dtype": torch.float64}, (4, 2, 3)),
        (nn.RNN, {"nonlinearity": "relu"}, (4, 2, 3)),
    ],
)
def test_each_kind(kind, options, shape):
    compare(kind(3, 4, **options), torch.randn(shape, dtype=options.get("dtype")))


def test_packed_sequences_ignore_their_padding():
    padded = torch.randn(3, 6, 3)
    padded[0, 2:] = torch.nan
    layer = nn.GRU(3, 4, batch_first=True, bidirectional=True)
    call = packed([2, 5, 3], padding_value=-1, total_length=7)
    compare(layer, padded, torch.randn(2, 3, 4), call=call)


def test_packed_data_can_be_changed_and_hooked():
    def call(layer, padded):
        batch = rnn.pack_padded_sequence(padded, [4, 2])
        batch.data.register_hook(lambda grad: grad.mul_(3))
        batch.data.data.mul_(2)
        output, _ = layer(batch)
        return output.data, rnn.pad_packed_sequence(output._replace(data=output.data.sin()))[0]

    compare(nn.LSTM(3, 2), torch.randn(4, 2, 3), call=call)


def test_other_lengths_in_a_packed_batch_compile_nothing(clean_graph):
    layer = nn.LSTM(3, 2).to("xla")
    counts = []
    for lengths in [5, 2, 3], [1, 5, 1], [4, 4, 5]:
        with torch.autocast("xla", torch.bfloat16):
            packed(lengths)(layer, torch.randn(5, 3, 3).to("xla"))[0].sum().backward()
        torch_xla.sync(wait=True)
        layer.zero_grad()
        counts.append(compilations())
    assert counts[2] == counts[0]


@pytest.mark.parametrize("is_packed", [False, True])
def test_the_graph_does_not_grow_with_the_length(is_packed):
    layer = nn.LSTM(3, 2).to("xla")

    def size(length):
        call = packed([length, length // 2]) if is_packed else nn.Module.__call__
        found = results_and_gradients(layer, on("xla", [torch.randn(length, 2, 3)]), call)
        return xlac.BINDINGS._get_xla_tensors_hlo(found).count("\n")

    assert size(128) < 1.1 * size(4)


def test_dropout_comes_between_the_layers():
    compare(nn.RNN(3, 4, 2, dropout=1.0), torch.randn(4, 2, 3))
    layer, sequence = nn.RNN(3, 16, 2, dropout=0.5).to("xla"), torch.randn(4, 2, 3).to("xla")
    found = [*layer(sequence), *layer(sequence), *layer.eval()(sequence), *layer(sequence)]
    torch_xla.sync()
    first, first_state, second, _, plain, plain_state, again, _ = (x.cpu() for x in found)
    assert first.all() and not first.equal(second) and plain.equal(again)
    assert first_state[0].equal(plain_state[0])


def test_autocast():
    def call(layer, sequence):
        with torch.autocast("xla", torch.float16):
            return layer(sequence)

    found = compare(nn.LSTM(3, 4), torch.randn(9, 2, 3), on_xla=call, tolerance=1e-2)
    assert [each.dtype for each in found[:4]] == [torch.float16] * 3 + [torch.float32]


def test_second_derivatives_and_torch_func():
    def call(layer, sequence):
        [slope] = torch.autograd.grad(
            layer(sequence)[0].square().sum(), sequence, create_graph=True
        )
        return slope, torch.func.grad(lambda x: layer(x)[0].sum())(sequence.detach()).detach()

    compare(nn.GRU(2, 2), torch.randn(2, 1, 2), call=call)


def test_inference_mode_and_saving():
    layer, sequence = nn.GRU(3, 4), torch.randn(3, 2, 3)
    with torch.inference_mode():
        batch = rnn.pack_padded_sequence(sequence.to("xla"), [3, 2])
        found, _ = copy.deepcopy(layer).to("xla")(batch)
    torch.save(found.data, saved := io.BytesIO())
    expected, _ = layer(rnn.pack_padded_sequence(sequence, [3, 2]))
    torch.testing.assert_close(torch.load(io.BytesIO(saved.getvalue()), "cpu"), expected.data)


def test_bad_arguments_raise():
    layer, sequence = nn.LSTM(3, 4).to("xla"), torch.randn(3, 2, 3).to("xla")
    with pytest.raises(RuntimeError, match="sorted in decreasing order"):
        rnn.pack_padded_sequence(sequence, [2, 3])
    with pytest.raises(RuntimeError, match="larger than 0"):
        layer(sequence[:0])
    with pytest.raises(RuntimeError, match="dtype"):
        layer(sequence, (torch.zeros(1, 2, 4, device="xla", dtype=torch.float64),) * 2)


def test_compiled_lengths_share_a_bucket(fresh_compiler):
    layer = nn.LSTM(3, 4, batch_first=True, bidirectional=True)
    moved = copy.deepcopy(layer).to("xla")

    def call(layer, sequence):
        layer.flatten_parameters()
        return layer(sequence)

    compiled = torch.compile(call, backend="openxla", fullgraph=True, dynamic=True)
    padded_calls = []
    with steps.poisoned():
        for length in 9, 11, 10, 13:
            inputs = [torch.randn(2, length, 3)]
            found = results_and_gradients(moved, on("xla", inputs), compiled)
            torch_xla.sync()
            expected = results_and_gradients(layer, on("cpu", inputs), call)
            torch.testing.assert_close([x.cpu() for x in found], expected, atol=1e-4, rtol=1e-4)
            padded_calls.append(metrics.counter_value("TritonPaddedCalls") or 0)
    assert padded_calls[-1] - padded_calls[1] >= 2


def test_packing_is_a_graph_break(fresh_compiler):
    call = packed([2, 3])
    compare(nn.RNN(3, 2), torch.randn(3, 2, 3), call=call, on_xla=torch.compile(call))
