"""Names the optional libraries before any test's imports can reach them, and shares a fixture."""

import importlib.util
import sys

import pytest

import torch_xla_triton

_PACKAGES = ("bitsandbytes", "cut_cross_entropy", "flash_attn", "mamba_ssm", "torchao")

torch_xla_triton.init(
    as_cuda=[
        name for name in _PACKAGES if name not in sys.modules and importlib.util.find_spec(name)
    ]
)


@pytest.fixture
def use_liger_in_llama(monkeypatch):
    """Liger replaces parts of Llama for the whole process. Other tests get them back."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama
    from transformers.models.llama import modeling_llama

    for owner, name in [
        (modeling_llama, "apply_rotary_pos_emb"),
        (modeling_llama, "LlamaMLP"),
        (modeling_llama, "LlamaRMSNorm"),
        (modeling_llama.LlamaForCausalLM, "forward"),
    ]:
        monkeypatch.setattr(owner, name, getattr(owner, name))
    return apply_liger_kernel_to_llama
