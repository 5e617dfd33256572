"""`flash_attention` as an attention implementation of Hugging Face transformers.

transformers builds a mask once a step and hands it to each layer. Ours is None if nothing is hidden
beyond the layer's own causality, 2-D if padding is too, and otherwise the 4-D booleans of "sdpa".
"""

import inspect
from typing import Any, TypeVar

import torch

from torch_xla_triton.ops.attention.function import flash_attention

# transformers takes any name with "flash" in it for the flash-attn package.
_IMPLEMENTATION = "torch_xla_triton"
_HIDES_NOTHING = "_torch_xla_triton_hides_nothing"
_UNSUPPORTED_OPTIONS = {
    "softcap": "soft-capping",
    "s_aux": "attention sinks",
    "position_bias": "a position bias",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
    "cu_seq_lens_q": "cumulative lengths; mark packed sequences with position_ids alone",
    "cache": "a paged cache",
}

Model = TypeVar("Model", bound=torch.nn.Module)


def use_flash_attention(model: Model) -> Model:
    """Makes a transformers model compute attention with `flash_attention`, and returns it.

    Padding, sliding windows, packed sequences and caches are honoured. What the kernels lack, such
    as dropout, soft-capping or attention sinks, raises when the model runs.
    `model.set_attn_implementation("sdpa")` switches back.

    Example:
        Before or after the model is moved to XLA::

            model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
            torch_xla_triton.ops.use_flash_attention(model).to("xla")
    """
    from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

    parts: list[Any] = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
    if not parts:
        raise TypeError(f"{type(model).__name__} is not a transformers model, and contains none")
    for part in parts:
        if not (part._supports_sdpa and part._can_set_attn_implementation()):
            raise NotImplementedError(
                f"{type(part).__name__} cannot use flash_attention: it does not support "
                "scaled_dot_product_attention through transformers' AttentionInterface"
            )

    AttentionInterface.register(_IMPLEMENTATION, _attend)
    AttentionMaskInterface.register(_IMPLEMENTATION, _build_mask)
    for part in parts:
        part.set_attn_implementation(_IMPLEMENTATION)
        if _is_decoder_stack(part) and _prepare_inputs not in part._forward_pre_hooks.values():
            part.register_forward_pre_hook(_prepare_inputs, with_kwargs=True)
    return model


def _is_decoder_stack(part: Any) -> bool:
    leading = list(inspect.signature(part.forward).parameters)[:2]
    return part.get_decoder() is part and leading == ["input_ids", "attention_mask"]


def _prepare_inputs(
    decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """Keeps transformers from reading positions on the host when they cannot be packed.

    Given no mask and no cache, it looks for packed sequences, even in positions that it has just
    made itself. Any mask stops that, so this supplies one of all ones, tagged for `_build_mask`.
    """
    if decoder.config._attn_implementation != _IMPLEMENTATION:
        return None
    if len(args) > 1:
        names = inspect.signature(decoder.forward).parameters
        args, kwargs = (), {**dict(zip(names, args, strict=False)), **kwargs}
    if kwargs.get("attention_mask") is not None or kwargs.get("past_key_values") is not None:
        return None
    if kwargs.get("position_ids") is not None:
        _refuse_packing_with_cache(decoder, kwargs["position_ids"], kwargs.get("use_cache"))
        return None
    tokens = args[0] if args else kwargs.get("input_ids")
    if tokens is None:
        tokens = kwargs.get("inputs_embeds")
    if tokens is None:
        return None
    mask = torch.ones(tokens.shape[:2], dtype=torch.bool, device=tokens.device)
    setattr(mask, _HIDES_NOTHING, True)
    return args, {**kwargs, "attention_mask": mask}


def _refuse_packing_with_cache(
    decoder: Any, position_ids: torch.Tensor, use_cache: bool | None
) -> None:
    """Once a model has made itself a cache, transformers lets packed sequences see each other."""
    from transformers.masking_utils import find_packed_sequence_indices

    if use_cache is None:
        use_cache = getattr(decoder.config, "use_cache", False)
    if not use_cache or (decoder.training and decoder.is_gradient_checkpointing):
        return
    if position_ids.ndim == 2 and find_packed_sequence_indices(position_ids) is not None:
        raise ValueError("position_ids that may mark packed sequences need use_cache=False")


def _build_mask(
    *,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int = 0,
    attention_mask: torch.Tensor | None = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    **pattern: Any,
) -> torch.Tensor | None:
    """Decides from shapes alone, where the mask of "sdpa" reads the padding on the host."""
    from transformers.masking_utils import sdpa_mask

    padding = None if getattr(attention_mask, _HIDES_NOTHING, False) else attention_mask
    plain_keys = (
        kv_offset == 0
        and (local_size is None or max(q_length, kv_length) <= local_size)
        and (padding is None or padding.shape[-1] == kv_length)
    )
    # transformers allows a skip only if it has laid no other pattern over the basic one.
    if plain_keys and allow_is_bidirectional_skip:
        return None if padding is None else padding[:, None, None, :]
    aligned = isinstance(q_offset, int) and q_offset == 0 and q_length == kv_length
    if plain_keys and allow_is_causal_skip and aligned:
        return padding
    return sdpa_mask(
        q_length=q_length,
        kv_length=kv_length,
        q_offset=q_offset,
        kv_offset=kv_offset,
        attention_mask=padding,
        allow_is_causal_skip=False,
        **pattern,
    )


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    for option, feature in _UNSUPPORTED_OPTIONS.items():
        if options.get(option) is not None:
            raise NotImplementedError(f"flash_attention does not support {feature} ({option})")
    if options.get("output_attentions"):
        raise NotImplementedError("flash_attention has no weights to return for output_attentions")

    query_length, key_length = query.shape[2], key.shape[2]
    if attention_mask is not None and attention_mask.ndim != 2:
        is_causal = False  # The mask holds the whole pattern.
    else:
        if is_causal is None:
            is_causal = getattr(module, "is_causal", True)
        is_causal = is_causal and query_length > 1
        if is_causal and query_length != key_length:
            raise NotImplementedError("flash_attention needs a 4-D mask to follow cached keys")
        if sliding_window is not None and sliding_window < key_length:
            raise NotImplementedError("flash_attention needs a 4-D mask for a sliding window")
        if attention_mask is not None:
            attention_mask = attention_mask[:, None, None, :]

    output = flash_attention(
        query,
        key,
        value,
        attention_mask,
        dropout,
        bool(is_causal),
        scale=scaling,
        enable_gqa=True,
        heads_last=True,
    )
    return output.transpose(1, 2), None
