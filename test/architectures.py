"""Tiny versions of common architectures, and one training pass of each against the CPU."""

import copy

import torch
import torch_xla
import torch_xla.debug.metrics as metrics
import transformers
from torch.utils._pytree import tree_map_only

TEXT = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = TEXT | {"num_key_value_heads": 2, "head_dim": 8}
LAYERS = {key: TEXT[key] for key in TEXT if key.startswith(("hidden", "inter", "num"))}
IMAGE = LAYERS | {"image_size": 32, "patch_size": 8}
SEQ2SEQ = {
    **{key: TEXT[key] for key in TEXT if key.endswith(("_id", "vocab_size"))},
    **{
        f"{side}_{name}": n
        for side in ("encoder", "decoder")
        for name, n in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 48))
    },
    "d_model": 32,
    "decoder_start_token_id": 1,
}
WAVES = TEXT | {
    "conv_dim": (16, 16),
    "conv_kernel": (5, 3),
    "conv_stride": (3, 2),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
    "apply_spec_augment": False,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}


def tokens():
    ids = torch.randint(3, 96, (2, 12))
    mask = torch.arange(12) < torch.tensor([[12], [9]])
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def images():
    return {"pixel_values": torch.randn(4, 3, 32, 32), "labels": torch.tensor([0, 1, 1, 0])}


def pairs():
    ids = torch.cat([torch.randint(3, 96, (4, 7)), torch.full((4, 1), 2)], 1)
    return {"input_ids": ids, "pixel_values": torch.randn(4, 3, 32, 32), "return_loss": True}


def spectra():
    return {"input_features": torch.randn(2, 8, 20), "labels": torch.randint(3, 96, (2, 6))}


def waves():
    return {"input_values": torch.randn(2, 200), "labels": torch.tensor([0, 1])}


def segments():
    return {"pixel_values": torch.randn(2, 3, 32, 32), "labels": torch.randint(2, (2, 32, 32))}


# name -> (the transformers class, its settings, its inputs)
TRANSFORMERS = {
    "llama": ("LlamaForCausalLM", GROUPED, tokens),
    "mistral": ("MistralForCausalLM", GROUPED | {"sliding_window": 5}, tokens),
    "qwen2": ("Qwen2ForCausalLM", GROUPED | {"tie_word_embeddings": True}, tokens),
    "qwen3_moe": ("Qwen3MoeForCausalLM", GROUPED | EXPERTS | {"num_experts": 4}, tokens),
    "mixtral": ("MixtralForCausalLM", GROUPED | {"num_local_experts": 4}, tokens),
    "gpt_oss": (
        "GptOssForCausalLM",
        GROUPED | {"num_local_experts": 4, "sliding_window": 5},
        tokens,
    ),
    "deepseek_v3": (
        "DeepseekV3ForCausalLM",
        TEXT
        | EXPERTS
        | {
            "num_key_value_heads": 4,
            "n_routed_experts": 4,
            "n_group": 2,
            "topk_group": 1,
            "first_k_dense_replace": 1,
        }
        | {
            "q_lora_rank": 16,
            "kv_lora_rank": 16,
            "qk_rope_head_dim": 8,
            "qk_nope_head_dim": 8,
            "v_head_dim": 8,
        },
        tokens,
    ),
    "gemma2": ("Gemma2ForCausalLM", GROUPED | {"sliding_window": 5}, tokens),
    "gemma3": ("Gemma3ForCausalLM", GROUPED | {"sliding_window": 5}, tokens),
    "phi3": ("Phi3ForCausalLM", TEXT, tokens),
    "gpt2": ("GPT2LMHeadModel", TEXT, tokens),
    "gpt_neox": ("GPTNeoXForCausalLM", TEXT, tokens),
    "opt": ("OPTForCausalLM", TEXT | {"ffn_dim": 48, "word_embed_proj_dim": 32}, tokens),
    "bloom": ("BloomForCausalLM", TEXT, tokens),
    "falcon": ("FalconForCausalLM", TEXT, tokens),
    "mamba": ("MambaForCausalLM", TEXT | {"state_size": 4}, tokens),
    "bert": ("BertForMaskedLM", TEXT, tokens),
    "roberta": ("RobertaForMaskedLM", TEXT, tokens),
    "deberta_v2": (
        "DebertaV2ForMaskedLM",
        TEXT | {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]},
        tokens,
    ),
    "modernbert": (
        "ModernBertForMaskedLM",
        TEXT | {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2},
        tokens,
    ),
    "t5": (
        "T5ForConditionalGeneration",
        TEXT | {"d_kv": 8, "d_ff": 48, "num_decoder_layers": 1, "decoder_start_token_id": 0},
        tokens,
    ),
    "bart": ("BartForConditionalGeneration", SEQ2SEQ, tokens),
    "vit": ("ViTForImageClassification", IMAGE, images),
    "dinov2": ("Dinov2ForImageClassification", IMAGE | {"image_size": 48}, images),
    "swin": (
        "SwinForImageClassification",
        {"image_size": 32, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4},
        images,
    ),
    "resnet": (
        "ResNetForImageClassification",
        {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]},
        images,
    ),
    "segformer": (
        "SegformerForSemanticSegmentation",
        {
            "depths": [1] * 4,
            "hidden_sizes": [8] * 4,
            "num_attention_heads": [1] * 4,
            "decoder_hidden_size": 8,
        },
        segments,
    ),
    "clip": (
        "CLIPModel",
        {"text_config": TEXT, "vision_config": IMAGE, "projection_dim": 16},
        pairs,
    ),
    "whisper": (
        "WhisperForConditionalGeneration",
        SEQ2SEQ | {"num_mel_bins": 8, "max_source_positions": 10},
        spectra,
    ),
    "wav2vec2": ("Wav2Vec2ForSequenceClassification", WAVES, waves),
    "hubert": ("HubertForSequenceClassification", WAVES, waves),
}
# name -> (the timm model, its settings)
TIMM = {
    "efficientnet": ("test_efficientnet", {}),
    "convnext": ("test_convnext", {}),
    "mobilenet_v3": ("mobilenetv3_small_050", {}),
    "nfnet": ("test_nfnet", {}),
    "regnet": ("regnety_002", {}),
}
NAMES = [*TRANSFORMERS, *TIMM]


class Classifier(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, pixel_values, labels):
        return {"loss": torch.nn.functional.cross_entropy(self.model(pixel_values), labels)}


def build(name, **overrides):
    """The model on the CPU, and its inputs. Only batch normalization is in training mode."""
    torch.manual_seed(0)
    if name in TIMM:
        import timm

        family, settings = TIMM[name]
        model = Classifier(timm.create_model(family, num_classes=2, **settings))
        inputs = images() | {"pixel_values": torch.randn(4, 3, 64, 64)}
    else:
        class_name, settings, make_inputs = TRANSFORMERS[name]
        kind = getattr(transformers, class_name)
        model, inputs = kind(kind.config_class(**settings | overrides)), make_inputs()
    for module in model.eval().modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.training = True
    return model, inputs


def gradients(model, inputs, device, forward=None):
    loss = (forward or model)(**tree_map_only(torch.Tensor, lambda t: t.to(device), inputs))["loss"]
    loss.backward()
    torch_xla.sync()
    grads = [p.grad.cpu().flatten() for p in model.parameters() if p.grad is not None]
    return loss.item(), torch.cat(grads).double()


def assert_same_pass(reference, model, inputs, tolerance, forward=None):
    """`model` is on XLA. Reading a value on the host is no fallback: CUDA does that too."""
    expected_loss, expected = gradients(reference, inputs, "cpu")
    metrics.clear_counters()
    loss, actual = gradients(model, inputs, "xla", forward)
    fallbacks = set(metrics.executed_fallback_ops()) - {"aten::_local_scalar_dense"}
    assert not fallbacks, fallbacks
    assert abs(loss / expected_loss - 1) < tolerance
    assert (actual - expected).norm() / expected.norm() < tolerance


def on_xla(model):
    return copy.deepcopy(model).to("xla")
