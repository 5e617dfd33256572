"""Models with random weights, and batches that they can learn from."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch.nn.attention.flex_attention import create_block_mask

from benchmarks import models

# Tensors, and perhaps a BlockMask.
Batch = dict[str, Any]
_DOCUMENT = 1000


class Workload(NamedTuple):
    # A class of models.py or transformers, by name, and the settings that differ from its defaults.
    model: str
    settings: dict[str, Any]
    make_batch: Callable[[Any, int, int], Batch]
    batch_size: int
    length: int
    # Float32 weights under bf16 autocast, or else bf16 weights.
    autocast: bool
    has_dropout: bool = False
    # Whether torchao converts its linear layers.
    float8: bool = False

    @property
    def model_class(self) -> Any:
        return getattr(models if hasattr(models, self.model) else transformers, self.model)

    def but(self, batch_size: int, **settings: Any) -> "Workload":
        return self._replace(batch_size=batch_size, settings=self.settings | settings)

    def build(self) -> Any:
        kind = self.model_class
        torch.manual_seed(0)
        model = kind(kind.config_class(**self.settings)).train()
        # Cast afterwards, since the CPU draws bf16 numbers ten times slower.
        for parameter in [] if self.autocast else model.parameters():
            parameter.data = parameter.data.bfloat16()
        if self.float8:
            from torchao.float8 import convert_to_float8_training

            convert_to_float8_training(model)
        return model

    def batches(self, config: Any, count: int) -> list[Batch]:
        torch.manual_seed(1)
        return [self.make_batch(config, self.batch_size, self.length) for _ in range(count)]


def _text(config: Any, batch_size: int, length: int) -> Batch:
    """A few tokens are common, and every other one follows a rule."""
    tokens = (config.vocab_size ** torch.rand(batch_size, length)).long() - 1
    tokens[:, 1::2] = (7 * tokens[:, ::2] + 3) % config.vocab_size
    return {"input_ids": tokens, "labels": tokens.clone()}


def _masked_text(config: Any, batch_size: int, length: int) -> Batch:
    tokens = _text(config, batch_size, length)["input_ids"]
    is_text = torch.arange(length) < torch.randint(length // 2, length + 1, (batch_size, 1))
    is_hidden = is_text & (torch.rand(tokens.shape) < 0.15)
    return {
        "input_ids": tokens.masked_fill(is_hidden, 103) * is_text,
        "attention_mask": is_text.long(),
        "labels": tokens.masked_fill(~is_hidden, -100),
    }


def _images(config: Any, batch_size: int, side: int) -> Batch:
    labels = (config.num_labels ** torch.rand(batch_size)).long() - 1
    return {"pixel_values": torch.randn(batch_size, 3, side, side), "labels": labels}


def _noised(*shape: int) -> Batch:
    """Each example is one number throughout, so its noise can be learned."""
    each = shape[0], *[1] * (len(shape) - 1)
    clean, times, noise = torch.randn(each), torch.rand(each), torch.randn(shape)
    return {"noisy": clean.lerp(noise, times), "times": times.flatten(), "noise": noise}


def _latents(config: Any, batch_size: int, side: int) -> Batch:
    return _noised(batch_size, config.channels, side, side)


def _patches(config: Any, batch_size: int, length: int) -> Batch:
    return _noised(batch_size, length, config.channels)


def _causal_in_document(b: Any, h: Any, query: Any, key: Any) -> torch.Tensor:
    return (query >= key) & (query // _DOCUMENT == key // _DOCUMENT)


def _documents(config: Any, batch_size: int, length: int) -> Batch:
    mask = create_block_mask(_causal_in_document, None, None, length, length, "cpu")
    return _patches(config, batch_size, length) | {"mask": mask}


def _ragged_text(config: Any, batch_size: int, median: int) -> Batch:
    """Log-normal lengths, padded to the batch's longest as transformers' collators do."""
    lengths = (median * (0.5 * torch.randn(batch_size, 1)).exp()).long().clamp(2, 4 * median)
    longest = int(lengths.max())
    is_text = torch.arange(longest) < lengths
    tokens = _text(config, batch_size, 4 * median)["input_ids"][:, :longest]
    return {"input_ids": tokens * is_text, "attention_mask": is_text.long()}


def _classified_text(config: Any, batch_size: int, median: int) -> Batch:
    """A fifth are of one class. Learning that share goes alike under any masks of dropout."""
    labels = (torch.rand(batch_size) < 0.2).long()
    return _ragged_text(config, batch_size, median) | {"labels": labels}


def _continued_text(config: Any, batch_size: int, median: int) -> Batch:
    batch = _ragged_text(config, batch_size, median)
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def _prompt(config: Any, batch_size: int, length: int) -> Batch:
    tokens = _text(config, batch_size, length)["input_ids"]
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}


def _speech(config: Any, batch_size: int, frames: int) -> Batch:
    return {"input_features": torch.randn(batch_size, config.num_mel_bins, frames).bfloat16()}


def _decoder(layers: int, hidden: int, mlp: int, heads: int, key_heads: int) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "max_position_embeddings": 4096,
        "vocab_size": 32000,
        "use_cache": False,
    }


_QWEN = _decoder(12, 896, 4864, 14, 2) | {"vocab_size": 151936, "tie_word_embeddings": True}
_EXPERTS = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 512}
_MOE = _decoder(2, 1024, 2048, 8, 4) | _EXPERTS | {"head_dim": 128}
_CLASSES = {"num_labels": 1000}
_SMALL_LLAMA = _decoder(30, 576, 1536, 9, 3) | {"vocab_size": 49152, "tie_word_embeddings": True}
_WIDE = Workload("LlamaForCausalLM", _decoder(3, 4096, 14336, 32, 8), _text, 2, 4096, False)

TRAINING = {
    "llama": Workload("LlamaForCausalLM", _decoder(8, 2048, 8192, 16, 16), _text, 2, 4096, False),
    "qwen": Workload("Qwen2ForCausalLM", _QWEN, _text, 4, 2048, False),
    "moe": Workload("Qwen3MoeForCausalLM", _MOE, _text, 2, 2048, False),
    "gpt2": Workload("GPT2LMHeadModel", {"use_cache": False}, _text, 8, 1024, True, True),
    "bert": Workload("BertForMaskedLM", {}, _masked_text, 32, 512, True, True),
    "vit": Workload("ViTForImageClassification", _CLASSES, _images, 64, 224, True),
    "resnet": Workload("ResNetForImageClassification", _CLASSES, _images, 128, 224, True),
    "dit": Workload("DiT", {}, _patches, 64, 256, True),
    "convnext": Workload("ConvNextForImageClassification", _CLASSES, _images, 64, 224, True),
    "unet": Workload("UNet", {}, _latents, 16, 64, True),
    "flex": Workload("DiT", {"blocks": 4}, _documents, 2, 4096, True),
    "wide": _WIDE,
    "wide8": _WIDE._replace(float8=True),
    "deep": Workload(
        "LlamaForCausalLM", _SMALL_LLAMA | {"vocab_size": 32000}, _text, 8, 1024, False
    ),
}
# Dropout's masks differ between contestants, and a deep ResNet's first gradient is mostly rounding.
# That would hide many faults, so these shallow copies with no dropout are checked too.
SHALLOW = {
    name: workload._replace(has_dropout=False)
    for name, workload in {
        "gpt2": TRAINING["gpt2"].but(2, n_layer=2, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0),
        "bert": TRAINING["bert"].but(
            8, num_hidden_layers=2, hidden_dropout_prob=0, attention_probs_dropout_prob=0
        ),
        "resnet": TRAINING["resnet"].but(16, depths=[1, 1], hidden_sizes=[256, 512]),
    }.items()
}
_SMALL_BERT = {"num_hidden_layers": 6, "hidden_size": 384, "intermediate_size": 1536}
_CACHED = {"use_cache": True}
# Their lengths are medians. "embed" only runs forward, in fp16, and "requests" generates.
JOBS = {
    "classify": Workload("BertForSequenceClassification", {}, _classified_text, 32, 64, True, True),
    "sft": Workload("LlamaForCausalLM", _SMALL_LLAMA, _continued_text, 8, 300, False),
    "embed": Workload("BertModel", _SMALL_BERT, _ragged_text, 32, 48, False),
    "requests": Workload("LlamaForCausalLM", _SMALL_LLAMA | _CACHED, _ragged_text, 1, 100, False),
}
_LLAMA = Workload(
    "LlamaForCausalLM", _decoder(16, 2048, 8192, 32, 8) | _CACHED, _prompt, 1, 128, False
)
_T5 = {"decoder_start_token_id": 0}
DECODING = {
    "single": _LLAMA,
    "batched": _LLAMA.but(16),
    "t5": Workload("T5ForConditionalGeneration", _T5, _prompt, 1, 128, False),
    "whisper": Workload("WhisperForConditionalGeneration", {}, _speech, 1, 3000, False),
}
