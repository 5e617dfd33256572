"""Trains transformers' Llama on XLA, with Triton kernels for attention and the optimizer.

The default is 8 layers in bf16 on batches of 2 x 4096 tokens. `--tiny` suits the host back end.
`--device cuda` or `cpu` trains the same model in plain PyTorch, to compare the losses.
"""

import argparse
import os
from collections.abc import Callable, Iterable

import torch
import triton
import triton.language as tl
from transformers import AutoModelForCausalLM, LlamaConfig

LEARNING_RATE, BETAS, EPSILON, WEIGHT_DECAY = 3e-4, (0.9, 0.95), 1e-8, 0.1


@triton.jit
def adamw_kernel(
    weight, gradient, mean, square, step, n, rate, beta1, beta2, epsilon, decay, BLOCK: tl.constexpr
):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < n
    g = tl.load(gradient + index, inside).to(tl.float32)
    m = beta1 * tl.load(mean + index, inside).to(tl.float32) + (1 - beta1) * g
    v = beta2 * tl.load(square + index, inside).to(tl.float32) + (1 - beta2) * g * g
    t = tl.load(step)
    direction = m / (1 - tl.exp(t * tl.log(beta1)))
    direction /= tl.sqrt(v / (1 - tl.exp(t * tl.log(beta2)))) + epsilon
    w = tl.load(weight + index, inside).to(tl.float32)
    tl.store(weight + index, w - rate * (direction + decay * w), inside)
    tl.store(mean + index, m, inside)
    tl.store(square + index, v, inside)


class TritonAdamW:
    """One pass over memory for each weight, in fp32, like PyTorch's fused AdamW on CUDA."""

    def __init__(self, weights: Iterable[torch.Tensor]) -> None:
        self.state = [(w, torch.zeros_like(w), torch.zeros_like(w)) for w in weights]
        self.steps = torch.zeros((), device=self.state[0][0].device)

    def tensors(self) -> list[torch.Tensor]:
        return [self.steps, *(tensor for group in self.state for tensor in group)]

    def step(self) -> None:
        self.steps += 1
        for weight, mean, square in self.state:
            n = weight.numel()
            settings = LEARNING_RATE, *BETAS, EPSILON, WEIGHT_DECAY
            adamw_kernel[(triton.cdiv(n, 2048),)](
                weight, weight.grad, mean, square, self.steps, n, *settings, BLOCK=2048, num_warps=8
            )


def make_model(tiny: bool = False) -> torch.nn.Module:
    layers, hidden, heads, vocabulary = (1, 64, 1, 256) if tiny else (8, 2048, 16, 32000)
    config = LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=hidden,
        intermediate_size=4 * hidden,
        num_attention_heads=heads,
        vocab_size=vocabulary,
        max_position_embeddings=4096,
        use_cache=False,
    )
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


def make_batches(count: int, vocabulary: int, length: int) -> list[torch.Tensor]:
    """Text with something to learn: a few tokens are common, and every other one follows a rule."""
    generator = torch.Generator().manual_seed(1)
    tokens = (vocabulary ** torch.rand(count, 2, length, generator=generator)).long() - 1
    tokens[..., 1::2] = (7 * tokens[..., ::2] + 3) % vocabulary
    return list(tokens)


def make_step(model: torch.nn.Module, device: str) -> Callable[[torch.Tensor], torch.Tensor]:
    """Moves `model` to `device`, and returns a function from a batch to its loss."""

    def step(tokens: torch.Tensor) -> torch.Tensor:
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        model.zero_grad()
        return loss.detach()

    if device == "xla":
        import torch_xla_triton

        # At these sizes cuBLAS is faster than XLA's own matrix kernels, and needs no tuning.
        os.environ["XLA_FLAGS"] = f"--xla_gpu_enable_triton_gemm=false {os.getenv('XLA_FLAGS', '')}"
        torch_xla_triton.init()
        torch_xla_triton.ops.use_flash_attention(model)
        # XLA would add up the embedding's gradient in bf16, which is slow and loses common tokens.
        table = model.get_input_embeddings()
        table.forward = lambda ids: torch.embedding(table.weight.float(), ids).bfloat16()
        optimizer = TritonAdamW(model.to(device).parameters())
        # Tracing a step takes longer than running it.
        step = torch_xla_triton.replay(step, state=optimizer.tensors())
    else:
        weights = model.to(device).parameters()
        optimizer = torch.optim.AdamW(
            weights, LEARNING_RATE, BETAS, EPSILON, WEIGHT_DECAY, fused=True
        )
    return lambda batch: step(batch.to(device, non_blocking=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="xla", type=str.lower, choices=["xla", "cuda", "cpu"])
    parser.add_argument("--steps", default=40, type=int)
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()

    model = make_model(options.tiny)
    batches = make_batches(options.steps, model.config.vocab_size, 32 if options.tiny else 4096)
    step = make_step(model, options.device)
    # Read at the end, so that the GPU never waits for Python.
    for number, loss in enumerate([step(batch) for batch in batches], start=1):
        print(f"step {number}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
