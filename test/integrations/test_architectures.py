"""Stock models, forward and backward, give the CPU's results with no fallback to it."""

import pytest
from architectures import NAMES, TIMM, assert_same_pass, build, on_xla

QUICK = ("qwen3_moe", "t5", "resnet", "whisper", "convnext")


@pytest.mark.usefixtures("clean_graph", "full_precision")
@pytest.mark.parametrize(
    "name",
    [name if name in QUICK else pytest.param(name, marks=pytest.mark.sweep) for name in NAMES],
)
def test_a_training_pass(name):
    if name in TIMM:
        pytest.importorskip("timm")
    model, inputs = build(name)
    assert_same_pass(model, on_xla(model), inputs, tolerance=2e-3)
