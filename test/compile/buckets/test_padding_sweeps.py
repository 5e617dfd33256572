"""Padding never shows: PyTorch's operators and whole architectures, with poisoned padding."""

import architectures
import pytest
import torch
from compile.buckets import padded_calls, padding_sweep

# One of each family of rules. All of them run with --sweeps.
SAMPLE = (
    *("baddbmm", "cat", "gather", "index_put", "nn.functional.avg_pool2d"),
    *("nn.functional.nll_loss", "nn.functional.pad.reflect", "reshape", "topk", "var_mean"),
)
# Their images must have the size that they were configured for.
FIXED_SIDES = ("vit", "swin", "clip", "dinov2", "whisper")


@pytest.mark.parametrize("name", SAMPLE)
def test_a_sample_of_operators(name):
    assert list(padding_sweep.check(name, 1)) == ["padded"]


@pytest.mark.sweep
@pytest.mark.parametrize("name", padding_sweep.NAMES)
def test_every_operator(name):
    assert [each for each in padding_sweep.check(name, 4) if each.startswith("WRONG")] == []


@pytest.mark.sweep
@pytest.mark.parametrize("name", architectures.NAMES)
def test_every_architecture(name):
    if name in architectures.TIMM:
        pytest.importorskip("timm")
    reference, inputs = architectures.build(name)
    model = architectures.on_xla(reference)
    compiled = torch.compile(model)

    def changing(tensor):
        is_fixed = name in FIXED_SIDES and tensor.is_floating_point()
        return [0] if is_fixed else [0, 2, 3] if tensor.dim() == 4 else range(tensor.dim())

    def forward(**inputs):
        return compiled(**padded_calls.with_changing_sizes(inputs, changing))

    with padded_calls.padding_at_once():
        architectures.assert_same_pass(reference, model, inputs, 1e-3, forward)
    assert padded_calls.count("TritonPaddedCalls"), padded_calls.without_a_rule()
