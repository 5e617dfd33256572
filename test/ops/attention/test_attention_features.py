"""What flash_attention takes beyond a boolean mask, against the definition in float64."""

import math

import pytest
import torch
import torch_xla
from attention_reference import TOLERANCES, relative_error
from support import assert_close, counter, executions

from torch_xla_triton.launch import device
from torch_xla_triton.ops import flash_attention
from torch_xla_triton.ops.attention import configs, decoding
from torch_xla_triton.ops.attention.function import attend


def by_definition(
    query,
    key,
    value,
    attn_mask=None,
    is_causal=False,
    sliding_window=None,
    softcap=None,
    sinks=None,
    sequence_ids=None,
    kept=1,
):
    group = query.shape[1] // key.shape[1]
    key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    scores = query @ key.mT / math.sqrt(query.shape[3])
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    behind = torch.arange(query.shape[2])[:, None] - torch.arange(key.shape[2])
    shown = (behind.abs() < (sliding_window or math.inf)) & ((behind >= 0) | (not is_causal))
    if sequence_ids is not None:
        shown = shown & (sequence_ids[:, None, :, None] == sequence_ids[:, None, None, :])
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        shown = shown & attn_mask
    elif attn_mask is not None:
        scores = scores + attn_mask
    terms = scores.exp() * shown
    total = terms.sum(3, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return (terms / total.clamp(min=1e-100) * kept) @ value


def tensors(queries, keys, batch=1, heads=2, key_heads=None, size=64, value_size=None):
    key_shape = batch, key_heads or heads, keys
    shapes = (batch, heads, queries, size), (*key_shape, size), (*key_shape, value_size or size)
    return dict(
        zip(("query", "key", "value"), (torch.randn(s).half() for s in shapes), strict=True)
    )


def check(arguments, *, constant=(), device="xla", reference=by_definition, **ours_only):
    """Compares the output, and the gradient of every float tensor that is not `constant`."""
    learned = [
        name
        for name, value in arguments.items()
        if torch.is_tensor(value) and value.is_floating_point() and name not in constant
    ]
    exact = arguments | {name: arguments[name].double() for name in constant}
    exact |= {name: arguments[name].double().requires_grad_() for name in learned}
    expected = reference(**exact)
    upstream = torch.randn(expected.shape).half()
    expected = [expected, *torch.autograd.grad(expected, [exact[n] for n in learned], upstream)]

    moved = {
        name: value.to(device).requires_grad_(name in learned) if torch.is_tensor(value) else value
        for name, value in arguments.items()
    }
    output = flash_attention(**moved, enable_gqa=True, **ours_only)
    actual = [
        output,
        *torch.autograd.grad(output, [moved[n] for n in learned], upstream.to(device)),
    ]
    torch_xla.sync()
    for name, result, wanted in zip(["output", *learned], actual, expected, strict=True):
        assert result.shape == wanted.shape
        assert relative_error(result.detach(), wanted.detach()) < 2 * TOLERANCES[torch.half], name


@pytest.mark.parametrize(("size", "value_size"), [(8, 8), (80, 80), (192, 128), (256, 256)])
def test_head_sizes(size, value_size):
    check(tensors(40, 40, heads=1, size=size, value_size=value_size) | {"is_causal": True})


@pytest.mark.parametrize("shape", [(2, 2, 30, 70), (1, 2, 30, 70), (2, 1, 1, 70), (30, 1)])
def test_a_bias_and_its_gradient(shape):
    arguments = tensors(30, 70, batch=2) | {"attn_mask": torch.randn(shape)}
    # A bias that is the same for every key has no gradient to compare.
    check(arguments, constant=["attn_mask"] * (shape[-1] == 1))


@pytest.mark.parametrize("rows", [1, 150])
@pytest.mark.parametrize("hidden", [-torch.inf, torch.finfo(torch.float32).min])
def test_float_masks(rows, hidden):
    mask = torch.randn(rows, 200).masked_fill(torch.rand(rows, 200) < 0.3, hidden)
    mask[:, 120:] = hidden
    check(tensors(150, 200, heads=1) | {"attn_mask": mask}, constant=["attn_mask"])


def test_a_row_of_the_lowest_float_attends_evenly_as_in_pytorch():
    query, key, value = (tensor.to("xla") for tensor in tensors(20, 20).values())
    mask = torch.full((20, 20), torch.finfo(torch.float32).min, device="xla")
    expected = value.cpu().double().mean(2, keepdim=True)
    output = flash_attention(query, key, value, mask)
    assert relative_error(output, expected.expand(output.shape)) < TOLERANCES[torch.half]


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("window", [1, 50])
def test_sliding_windows(window, is_causal):
    arguments = tensors(300, 300, heads=1) | {"sliding_window": window, "is_causal": is_causal}
    check(arguments, constant=["query", "key"] * (window == 1))


def test_soft_capping_comes_before_the_bias():
    arguments = tensors(40, 50, heads=4, key_heads=2)
    check(arguments | {"softcap": 1.5, "attn_mask": torch.randn(40, 50)}, heads_last=True)


def test_sinks_and_their_gradient():
    check(tensors(40, 40, batch=2, heads=3) | {"sinks": torch.randn(3) + 2, "is_causal": True})


@pytest.mark.parametrize("is_causal", [False, True])
def test_packed_sequences_read_nothing_on_the_host(clean_graph, is_causal):
    ids = torch.stack([torch.arange(200) // 70, 5 - torch.arange(200) // 130])
    before = executions()
    check(tensors(200, 200, batch=2, heads=1) | {"sequence_ids": ids, "is_causal": is_causal})
    assert executions() == before + 1


def dropout_mask(batch, heads, queries, keys, p):
    """With equal scores, and values that pick out each key, the output is the mask."""
    zeros = torch.zeros(batch, heads, queries, keys).half().to("xla")
    picks = torch.eye(keys).half().expand(batch, heads, -1, -1).to("xla")
    return flash_attention(zeros, picks, picks, dropout_p=p).cpu() * keys


def test_dropout_draws_independently():
    kept = dropout_mask(2, 2, 128, 128, 0.25).double()
    assert kept.unique().tolist() == pytest.approx([0, 4 / 3], abs=2e-3)
    centred = (kept > 0).double() - 0.75
    assert centred.mean().abs() < 0.01
    for dim in range(4):
        assert (centred * centred.roll(1, dim)).mean().abs() < 0.005
    assert not torch.equal(dropout_mask(2, 2, 128, 128, 0.25).double(), kept)


def test_dropout_has_the_same_mask_in_both_passes_and_follows_the_seed():
    arguments = tensors(70, 128, batch=2, key_heads=1) | {"is_causal": False}
    torch_xla.manual_seed(3)
    kept = (dropout_mask(2, 2, 70, 128, 0.3) > 0) / 0.7
    torch_xla.manual_seed(3)
    check(arguments, reference=lambda **given: by_definition(**given, kept=kept), dropout_p=0.3)


@pytest.mark.parametrize("queries", [1, 30])
@pytest.mark.parametrize("kind", ["padding", "table", "floats", "causal"])
def test_hidden_keys_may_hold_anything(queries, kind):
    query, key, value = tensors(queries, 40, heads=4, key_heads=2).values()
    used = queries if kind == "causal" else 2
    expected = by_definition(
        query.double(),
        key[:, :, :used].double(),
        value[:, :, :used].double(),
        None,
        kind == "causal",
    )
    key[:, :, used:], value[:, :, used:] = torch.nan, torch.inf
    shown = torch.arange(40) < used
    mask = {"padding": shown, "table": shown.repeat(queries, 1), "floats": shown.float().log()}
    mask = mask[kind].to("xla") if kind in mask else None
    moved = (tensor.to("xla") for tensor in (query, key, value))
    output = flash_attention(*moved, mask, is_causal=kind == "causal", enable_gqa=True)
    assert relative_error(output, expected) < TOLERANCES[torch.half]


@pytest.mark.parametrize("queries", [1, 5])
@pytest.mark.parametrize("extras", [False, True])
def test_a_few_queries_against_a_long_cache(monkeypatch, fresh_nodes, queries, extras):
    monkeypatch.setattr(decoding, "_MIN_SPLIT", 64)
    arguments = tensors(queries, 300, batch=2, heads=2, key_heads=1, size=96)
    if extras:
        mask = torch.rand(2, 1, queries, 300) < 0.7
        mask[..., 190:] = False
        arguments |= {"attn_mask": mask, "softcap": 2.0, "sinks": torch.randn(2) + 3}
    check(arguments, heads_last=extras)


@pytest.mark.parametrize(("queries", "size"), [(1, 16), (1, 64), (16, 64), (2, 256)])
def test_a_few_queries_against_a_short_cache(queries, size):
    mask = torch.rand(1, 1, queries, 270) < 0.7
    check(tensors(queries, 270, heads=4, key_heads=1, size=size) | {"attn_mask": mask})


@pytest.mark.parametrize("size", configs.HEAD_SIZES)
def test_everything_at_once_on_a_gpu_without_descriptors(monkeypatch, fresh_nodes, size):
    monkeypatch.setattr(configs, "_compute_capability", lambda: 86)
    options = {"attn_mask": torch.randn(40, 40), "softcap": 3.0, "sliding_window": 25}
    check(tensors(40, 40, heads=1, size=size) | options | {"sinks": torch.randn(1)})


@pytest.mark.parametrize(
    "size",
    [pytest.param(64, marks=pytest.mark.sweep), 128, pytest.param(256, marks=pytest.mark.sweep)],
)
@pytest.mark.parametrize(
    ("capability", "kib"), [(90, 227), pytest.param(86, 99, marks=pytest.mark.sweep)]
)
def test_the_largest_tiles_fit_shared_memory(monkeypatch, fresh_nodes, capability, kib, size):
    """Compiles the kernels for that GPU, and runs none."""
    needs = []
    monkeypatch.setattr(configs, "_compute_capability", lambda: capability)
    monkeypatch.setattr(device, "check_resources", lambda kernel: needs.append(kernel.shared_bytes))
    query = torch.randn(1, 2, 1024, size, device="xla").half().requires_grad_()
    bias = torch.randn(2, 1024, 1024, device="xla", requires_grad=True)
    options = {"is_causal": True, "scale": None, "enable_gqa": False, "heads_last": True}
    output = attend(query, query, query, mask=bias > 0, bias=bias, dropout_p=0.1, **options)
    torch.autograd.grad(output.sum(), [query, bias])
    assert len(needs) == 3 and max(needs) <= kib * 1024


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 96, 256])
def test_everything_at_once_on_long_sequences(size):
    ids = (torch.arange(1100) // 400).expand(2, -1)
    options = {"attn_mask": torch.randn(4, 1100, 1100), "softcap": 3.0, "sliding_window": 300}
    options |= {"sinks": torch.randn(4), "sequence_ids": ids, "is_causal": True}
    check(tensors(1100, 1100, batch=2, heads=4, key_heads=2, size=size) | options, heads_last=True)


@pytest.mark.hopper
@pytest.mark.parametrize("heads_last", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys", "size", "is_causal"),
    [(197, 256, 64, False), (384, 384, 128, True), (77, 512, 80, False), (128, 128, 8, True)],
)
def test_cudnn(fresh_nodes, heads_last, queries, keys, size, is_causal):
    before = counter("TritonCudnnAttentions")
    arguments = tensors(queries, keys, batch=2, heads=6, key_heads=2, size=size)
    check(arguments | {"is_causal": is_causal}, heads_last=heads_last)
    assert counter("TritonCudnnAttentions") == before + 1


@pytest.mark.hopper
def test_graphs_load_after_attention_over_an_uneven_number_of_keys():
    check(tensors(197, 197, batch=16, heads=6))
    for length in range(1, 20):  # Each is a new graph, and one lands on the thread that ran it.
        values = torch.randn(length)
        assert_close(values.to("xla").exp(), values.exp())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA build of torch and a GPU")
@pytest.mark.parametrize("queries", [2, 150])
def test_cuda_tensors(queries):
    options = {"attn_mask": torch.randn(queries, 150), "softcap": 3.0, "sinks": torch.randn(2)}
    check(tensors(queries, 150, size=80) | options, device="cuda", heads_last=True)
