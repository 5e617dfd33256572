"""flash_attention against float64 attention."""

import gc
import re

import pytest
import torch
import torch_xla
from attention_reference import TOLERANCES, check_attention, relative_error
from torch.nn.functional import scaled_dot_product_attention

from torch_xla_triton.ops import flash_attention
from torch_xla_triton.ops.attention import configs


def pending_shapes():
    """The shapes of all live tensors that a sync would compute. Slow if there are many."""
    gc.collect()
    report = torch_xla._XLAC._xla_tensors_report(1, "")
    return re.findall(r"^Tensor: id=\d+, shape=(\w+\[.*?\])", report, re.MULTILINE)


def random_mask(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(1)) > 0.5


@pytest.mark.parametrize(("query_length", "key_length"), [(150, 150), (70, 140), (140, 70)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_lengths(query_length, key_length, is_causal):
    check_attention(query_length, key_length, is_causal=is_causal)


def test_scale():
    check_attention(5, 37, scale=0.3)


def test_more_heads_than_run_concurrently():
    check_attention(20, 20, batch=3, heads=3, is_causal=True)


@pytest.mark.parametrize("heads_last", [False, True])
def test_grouped_queries(heads_last):
    check_attention(30, 40, batch=2, heads=4, key_heads=2, is_causal=True, heads_last=heads_last)


def test_bfloat16_with_large_heads():
    check_attention(150, 150, head_size=128, dtype=torch.bfloat16, is_causal=True)


def test_padding_that_leaves_some_queries_no_key():
    mask = torch.ones(2, 1, 1, 150, dtype=torch.bool)
    mask[0, ..., :135] = False
    mask[1, ..., 100:] = False
    check_attention(150, 150, batch=2, mask=mask, is_causal=True)


@pytest.mark.parametrize("shape", [(2, 2, 30, 70), (2, 30, 70), (30, 1)])
def test_masks_broadcast(shape):
    check_attention(30, 70, batch=2, heads=2, mask=random_mask(*shape))


def test_mask_that_hides_whole_tiles():
    sequence = torch.repeat_interleave(torch.tensor([70, 65, 75]))
    mask = sequence[:, None] == sequence[None, :]
    mask[64:128] = False
    check_attention(210, 210, mask=mask)


def test_autocast_casts_the_inputs():
    inputs = torch.randn(3, 1, 1, 20, 64)
    with torch.autocast("xla", torch.bfloat16):
        output = flash_attention(*inputs.to("xla"))
    assert output.dtype == torch.bfloat16
    expected = scaled_dot_product_attention(*inputs.double())
    assert relative_error(output, expected) < TOLERANCES[torch.bfloat16]


def test_torch_compile_captures_one_graph():
    compiled = torch.compile(flash_attention, backend="openxla", fullgraph=True)
    check_attention(70, 90, heads=2, key_heads=1, is_causal=True, attention=compiled)


@pytest.mark.parametrize("heads_last", [False, True])
def test_gpus_without_descriptors(monkeypatch, fresh_nodes, heads_last):
    monkeypatch.setattr(configs, "_compute_capability", lambda: 80)
    check_attention(70, 90, heads=2, key_heads=1, is_causal=True, heads_last=heads_last)


@pytest.mark.parametrize("is_causal", [False, True])
def test_the_tiles_of_long_sequences(monkeypatch, fresh_nodes, is_causal):
    monkeypatch.setattr(configs, "_MANY_KEYS", 64)
    check_attention(150, 200, head_size=128, mask=random_mask(1, 1, 1, 200), is_causal=is_causal)


def test_results_that_outlive_a_sync_are_computed_once(clean_graph):
    *inputs, upstream = (torch.randn(1, 2, 20, 64).half().to("xla") for _ in range(4))
    inputs = [tensor.requires_grad_() for tensor in inputs]
    output = flash_attention(*inputs)
    grads = torch.autograd.grad(output, inputs, upstream)
    assert pending_shapes() == ["f16[1,2,20,64]"] * (1 + len(grads))


@pytest.mark.gpu
def test_long_causal_sequence():
    check_attention(
        2048,
        2048,
        batch=2,
        heads=4,
        key_heads=2,
        head_size=128,
        dtype=torch.bfloat16,
        is_causal=True,
        heads_last=True,
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("length", "is_causal"), [(4100, False), (8200, True)])
def test_many_keys(length, is_causal):
    check_attention(length, length, head_size=128, is_causal=is_causal, heads_last=is_causal)


@pytest.mark.gpu
@pytest.mark.parametrize("mask_shape", [(2, 1, 1, 700), (2, 1, 500, 700)])
def test_masks_with_large_heads(mask_shape):
    check_attention(500, 700, batch=2, head_size=128, mask=random_mask(*mask_shape))
