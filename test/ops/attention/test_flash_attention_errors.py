"""What flash_attention refuses."""

import pytest
import torch

from torch_xla_triton.ops import flash_attention
from torch_xla_triton.ops.attention import configs


def tensor(*shape, dtype=torch.float16, device="xla"):
    return torch.randn(shape or (1, 4, 8, 64)).to(dtype).to(device)


@pytest.mark.parametrize(
    ("query", "key", "value", "message"),
    [
        ((4, 8, 64), (4, 8, 64), (4, 8, 64), "batch, heads, length"),
        ((1, 4, 8, 264), (1, 4, 8, 264), (1, 4, 8, 264), "at most 256"),
        ((1, 4, 8, 64), (1, 4, 8, 128), (1, 4, 8, 128), "the first two equal"),
        ((1, 4, 8, 64), (1, 4, 8, 64), (1, 4, 9, 64), "one value a key"),
        ((2, 4, 8, 64), (1, 4, 8, 64), (1, 4, 8, 64), "one batch size"),
        ((1, 4, 8, 64), (1, 4, 0, 64), (1, 4, 0, 64), "not be empty"),
        ((1, 4, 8, 64), (1, 3, 8, 64), (1, 3, 8, 64), "whole number of query heads"),
    ],
)
def test_shapes(query, key, value, message):
    with pytest.raises(ValueError, match=message):
        flash_attention(tensor(*query), tensor(*key), tensor(*value), enable_gqa=True)


def test_grouped_queries_must_be_asked_for():
    with pytest.raises(ValueError, match="enable_gqa=True"):
        flash_attention(tensor(), tensor(1, 2, 8, 64), tensor(1, 2, 8, 64))


@pytest.mark.parametrize(
    "dtypes", [[torch.float32] * 3, [torch.float16, torch.bfloat16, torch.float16]]
)
def test_dtypes(dtypes):
    with pytest.raises(TypeError, match="all float16 or all bfloat16"):
        flash_attention(*(tensor(dtype=dtype) for dtype in dtypes))


def test_cpu_tensors():
    with pytest.raises(ValueError, match="one XLA or CUDA device"):
        flash_attention(*[tensor(device="cpu")] * 3)


@pytest.mark.parametrize("p", [-0.1, 1.0])
def test_dropout(p):
    with pytest.raises(ValueError, match="at least 0 and below 1"):
        flash_attention(*[tensor()] * 3, dropout_p=p)


@pytest.mark.parametrize("name", ["scale", "sliding_window", "softcap"])
@pytest.mark.parametrize("number", [0.0, -1.0])
def test_numbers(name, number):
    with pytest.raises(ValueError, match=f"{name} must be positive"):
        flash_attention(*[tensor()] * 3, **{name: number})


def test_integer_mask():
    with pytest.raises(TypeError, match="must be boolean or floating-point"):
        flash_attention(*[tensor()] * 3, attn_mask=tensor(8, 8, dtype=torch.int32))


def test_sinks_and_sequence_ids_of_the_wrong_shape():
    with pytest.raises(ValueError, match="sinks must be 4 floats"):
        flash_attention(*[tensor()] * 3, sinks=tensor(3))
    with pytest.raises(ValueError, match=r"sequence_ids must be integers \[1, 8\]"):
        flash_attention(*[tensor()] * 3, sequence_ids=tensor(8, dtype=torch.int32))


def test_second_derivative():
    query = tensor().requires_grad_()
    output = flash_attention(query, tensor(), tensor())
    (grad,) = torch.autograd.grad(output.sum(), query, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        grad.sum().backward()


def test_mask_that_does_not_broadcast():
    with pytest.raises(ValueError, match="does not broadcast"):
        flash_attention(*[tensor()] * 3, attn_mask=tensor(8, 7, dtype=torch.bool))


def test_mask_on_another_device():
    with pytest.raises(ValueError, match="attn_mask is on cpu"):
        flash_attention(*[tensor()] * 3, attn_mask=tensor(8, 8, dtype=torch.bool, device="cpu"))


def test_gpu_before_ampere(monkeypatch, fresh_nodes):
    monkeypatch.setattr(configs, "_compute_capability", lambda: 75)
    with pytest.raises(RuntimeError, match=r"8\.0 or later, not 7\.5"):
        flash_attention(*[tensor()] * 3)
