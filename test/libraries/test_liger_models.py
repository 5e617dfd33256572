"""Liger takes the paths that it takes on CUDA, and patches a whole model."""

import pytest
import torch
import torch_xla
import triton
from library_check import TF32, assert_all_near
from liger_kernel.transformers import functional as liger
from transformers.models.llama import modeling_llama

NORMS = {
    "rms_norm": lambda x, weight: liger.liger_rms_norm(x, weight, 1e-6),
    "layer_norm": lambda x, weight: liger.liger_layer_norm(x, weight, weight, 1e-6),
    "fused_add_rms_norm": lambda x, weight: liger.liger_fused_add_rms_norm(x, x, weight, 1e-6)[0],
}


@pytest.fixture
def grids(monkeypatch):
    """The grid of each kernel that is launched, by its name."""
    seen = {}
    run = triton.JITFunction.run

    def record(kernel, *args, grid, **kwargs):
        seen[kernel.__name__] = grid
        return run(kernel, *args, grid=grid, **kwargs)

    monkeypatch.setattr(triton.JITFunction, "run", record)
    return seen


@pytest.mark.parametrize("name", NORMS)
def test_backward_takes_a_block_for_each_multiprocessor(grids, name):
    x, weight = (torch.randn(shape).to("xla").requires_grad_() for shape in [(10, 20), (20,)])
    torch.autograd.grad(NORMS[name](x, weight).sum(), [x, weight])
    blocks = torch.cuda.get_device_properties(x.device).multi_processor_count
    assert grids[f"_{name}_backward_kernel"] == (blocks,)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_llama_with_ligers_defaults(compiled, grids, use_liger_in_llama, fresh_compiler):
    config = modeling_llama.LlamaConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.2,
        use_cache=False,
    )
    tokens = torch.randint(config.vocab_size, (2, 5))

    def loss_and_gradients(model, tokens):
        loss = model(tokens, labels=tokens).loss
        return [loss, *torch.autograd.grad(loss, list(model.parameters()))]

    reference = modeling_llama.LlamaForCausalLM(config)
    expected = loss_and_gradients(reference, tokens)

    use_liger_in_llama()
    model = modeling_llama.LlamaForCausalLM(config)
    model.load_state_dict(reference.state_dict())
    model = torch.compile(model.to("xla"), disable=not compiled)
    actual = loss_and_gradients(model, tokens.to("xla"))
    torch_xla.sync()

    assert_all_near("loss or gradient", actual, expected, TF32)
    assert {"_triton_rope", "_swiglu_backward_kernel", "liger_cross_entropy_kernel"} <= set(grids)
    assert any("rms_norm" in name for name in grids)
