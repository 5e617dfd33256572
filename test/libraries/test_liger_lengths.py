"""A compiled model with Liger's kernels shares its graphs between lengths."""

import pytest
import torch
import torch_xla
from library_check import FLOAT32, TF32, assert_all_near
from liger_kernel.transformers import functional as liger
from support import compilations, counter
from torch.nn.functional import cross_entropy
from transformers.models.llama import modeling_llama

from torch_xla_triton.compile.buckets import steps

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def test_the_fused_loss_takes_padding_as_ignored_rows():
    @torch.compile(fullgraph=True)
    def step(tokens, table, weight):
        result = liger.liger_fused_linear_cross_entropy(
            *(table[tokens].flatten(0, 1), weight, tokens.flatten()),
            ignore_index=3,
            reduction="sum",
            return_token_accuracy=True,
        )
        return result.loss / 4, result.token_accuracy

    own = [torch.randn(8, 16, requires_grad=True) for _ in range(2)]
    ours = [each.detach().to("xla").requires_grad_() for each in own]
    padded = counter("TritonPaddedCalls")
    for length in (5, 7):
        tokens = torch.randint(8, (2, length))
        given = tokens.to("xla")
        torch._dynamo.mark_dynamic(given, 1)
        with steps.poisoned():
            loss, accuracy = step(given, *ours)
            actual = [loss, accuracy, *torch.autograd.grad(loss, ours)]
        torch_xla.sync()

        logits, targets = own[0][tokens].flatten(0, 1) @ own[1].T, tokens.flatten()
        loss = cross_entropy(logits, targets, ignore_index=3, reduction="sum") / 4
        accuracy = (logits.argmax(1) == targets)[targets != 3].float().mean()
        expected = [loss, accuracy, *torch.autograd.grad(loss, own)]
        assert_all_near("result", actual, expected, FLOAT32)
    assert counter("TritonPaddedCalls") >= padded + 2


@pytest.mark.sweep
def test_the_fused_loss_follows_autocast_and_needs_no_gradient():
    def loss(rows, weight, targets):
        with torch.no_grad(), torch.autocast("xla", torch.bfloat16):
            return liger.liger_fused_linear_cross_entropy(
                rows, weight, targets, softcap=3.0, accum_dtype=torch.float32
            )

    inputs = [x.to("xla") for x in (torch.randn(7, 16), torch.randn(8, 16), torch.arange(7))]
    expected = loss(*inputs)
    for each in inputs[::2]:
        torch._dynamo.mark_dynamic(each, 0)
    assert_all_near("loss", [torch.compile(loss, fullgraph=True)(*inputs)], [expected.cpu()], 1e-6)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_plain_loss_keeps_its_dtype(dtype):
    logits, targets = torch.randn(7, 8).to(dtype), torch.arange(7)
    inputs = [logits.to("xla").requires_grad_(), targets.to("xla")]
    for each in inputs:
        torch._dynamo.mark_dynamic(each, 0)
    with steps.poisoned():
        loss = torch.compile(lambda *args: liger.liger_cross_entropy(*args), fullgraph=True)(
            *inputs
        )
        actual = [loss, *torch.autograd.grad(loss, inputs[0])]
    loss = cross_entropy(logits.requires_grad_(), targets)
    expected = [loss, *torch.autograd.grad(loss, logits)]
    torch.testing.assert_close([each.cpu() for each in actual], expected)


@pytest.mark.sweep
@pytest.mark.parametrize("is_fused", [True, False])
def test_llama_settles(use_liger_in_llama, is_fused, monkeypatch):
    config = modeling_llama.LlamaConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.2,
        use_cache=False,
    )

    def loss_and_gradients(model, tokens):
        loss = model(tokens, labels=tokens).loss
        return [loss, *torch.autograd.grad(loss, list(model.parameters()))]

    batches = [torch.randint(config.vocab_size, (2, 3 + n)) for n in torch.randperm(30).tolist()]
    reference = modeling_llama.LlamaForCausalLM(config)
    expected = [loss_and_gradients(reference, tokens) for tokens in batches]

    monkeypatch.setattr(torch.nn.functional, "cross_entropy", cross_entropy)
    use_liger_in_llama(cross_entropy=not is_fused, fused_linear_cross_entropy=is_fused)
    model = modeling_llama.LlamaForCausalLM(config)
    model.load_state_dict(reference.state_dict())
    model = torch.compile(model.to("xla"))

    counts = []
    with steps.poisoned():
        for tokens, own in zip(batches, expected, strict=True):
            actual = loss_and_gradients(model, tokens.to("xla"))
            torch_xla.sync()
            assert_all_near("loss or gradient", actual, own, TF32)
            counts.append(compilations())
    assert counts[-1] - counts[2] <= 2
