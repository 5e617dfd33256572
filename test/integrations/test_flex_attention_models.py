"""transformers' `attn_implementation="flex_attention"`, against its eager attention on the CPU."""

import copy

import pytest
import torch
import transformers
from support import assert_close, counter

pytestmark = [pytest.mark.sweep, pytest.mark.usefixtures("fresh_compiler", "full_precision")]

SMALL = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 32, "vocab_size": 64}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
SMALL |= {"initializer_range": 0.2, "pad_token_id": 0, "eos_token_id": None, "bos_token_id": None}
CONFIGS = {
    "llama": {},
    "gemma2": {"sliding_window": 9, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16},
    "gpt_oss": {"sliding_window": 9, "num_local_experts": 2, "num_experts_per_tok": 1},
}


@pytest.fixture(autouse=True)
def stays_fused():
    before = counter("TritonAttentionFallbacks")
    yield
    assert counter("TritonAttentionFallbacks") == before


def models(name):
    config = transformers.AutoConfig.for_model(name, **SMALL, **CONFIGS[name])
    on_cpu, on_xla = (
        transformers.AutoModelForCausalLM.from_config(copy.copy(config), attn_implementation=way)
        for way in ("eager", "flex_attention")
    )
    on_xla.load_state_dict(on_cpu.state_dict())
    return on_cpu, on_xla.to("xla")


def left_padded(length):
    is_text = torch.arange(length) >= torch.tensor([[0], [3]])
    return {"input_ids": torch.randint(1, 64, (2, length)), "attention_mask": is_text.long()}


def moved(batch):
    return {name: tensor.to("xla") for name, tensor in batch.items()}


@pytest.mark.parametrize(
    ("name", "is_compiled", "lengths"),
    [("llama", False, (30, 37, 35)), ("gemma2", True, (30, 37, 35)), ("gpt_oss", False, (30,))],
)
def test_training(name, is_compiled, lengths):
    on_cpu, on_xla = models(name)
    forward = torch.compile(on_xla) if is_compiled else on_xla
    for length in lengths:
        batch = left_padded(length)
        batch["labels"] = batch["input_ids"].masked_fill(torch.arange(length) < 4, -100)
        losses = forward(**moved(batch), use_cache=False).loss, on_cpu(**batch).loss
        for loss in losses:
            loss.backward()
        assert_close(*losses, atol=1e-4, rtol=1e-4)
    for ours, own in zip(on_xla.parameters(), on_cpu.parameters(), strict=True):
        assert_close(ours.grad, own.grad, atol=1e-3, rtol=1e-3)


@pytest.mark.filterwarnings("ignore:generate\\(\\) of")
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generating(cache):
    on_cpu, on_xla = models("llama")
    batch = left_padded(20)
    options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    actual = on_xla.eval().generate(**moved(batch), **options, cache_implementation=cache)
    expected = on_cpu.eval().generate(**batch, **options)
    assert_close(torch.stack(actual.logits), torch.stack(expected.logits), atol=1e-3, rtol=1e-3)
