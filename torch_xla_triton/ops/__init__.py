"""Ready-made operations, written in Triton, for XLA and CUDA tensors."""

from torch_xla_triton.ops.attention.function import flash_attention
from torch_xla_triton.ops.attention.huggingface import use_flash_attention

__all__ = ["flash_attention", "use_flash_attention"]
