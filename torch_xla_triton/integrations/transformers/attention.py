"""`flash_attention` as an attention implementation of Hugging Face transformers.

transformers builds a mask once a step and hands it to each layer. Ours is the smallest of these:

    None                        nothing is hidden beyond the layer's own causality
    [batch, length] booleans    padding is hidden too
    [batch, length] integers    the ids of packed sequences
    [batch, 1, length]          either of those, under the model's sliding window
    four dimensions             the whole pattern, as for "sdpa"
"""

import inspect
import threading
import warnings
from typing import Any, TypeVar

import torch

from torch_xla_triton.integrations.transformers import releases
from torch_xla_triton.ops.attention.function import attend

# transformers takes any name with "flash" in it for the flash-attn package.
_IMPLEMENTATION = "torch_xla_triton"
_UNSUPPORTED_OPTIONS = {
    "indices": "sparse attention",
    "block_indices": "sparse attention",
    "cache": "a paged cache",
    "sinks": "a sink for each query",
}

Model = TypeVar("Model", bound=torch.nn.Module)

# `note` tells `_build_mask` of a mask that `_prepare_inputs` made: its shape, and the sequence ids
# or None. An attribute of the mask would be lost in a model's `view`, or under Dynamo.
_supplied = threading.local()


def use_flash_attention(model: Model) -> Model:
    """Makes a transformers model compute attention with `flash_attention`, and returns it.

    Padding, sliding windows, packed sequences, caches, dropout, position biases, soft-capping and
    sinks are honoured, and no mask is read on the host. What the kernels lack, such as a paged
    cache, raises when the model runs.
    `model.set_attn_implementation("sdpa")` switches back.

    Example:
        Before or after the model is moved to XLA::

            model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
            torch_xla_triton.ops.use_flash_attention(model).to("xla")
    """
    releases.require("use_flash_attention")
    from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

    parts: list[Any] = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
    if not parts:
        raise TypeError(f"{type(model).__name__} is not a transformers model, and contains none")
    for part in parts:
        is_fusable = part._supports_sdpa or (
            part._supports_flash_attn and part._supports_attention_backend
        )
        if not (is_fusable and part._can_set_attn_implementation()):
            raise NotImplementedError(
                f"{type(part).__name__} cannot use flash_attention: it does not support "
                "scaled_dot_product_attention through transformers' AttentionInterface"
            )

    AttentionInterface.register(_IMPLEMENTATION, _attend)
    AttentionMaskInterface.register(_IMPLEMENTATION, _build_mask)
    for part in parts:
        part.set_attn_implementation(_IMPLEMENTATION)
        if part.config._attn_implementation != _IMPLEMENTATION:
            raise NotImplementedError(
                f"{type(part).__name__} cannot use flash_attention: its set_attn_implementation "
                f"has kept {part.config._attn_implementation!r}"
            )
        if _is_decoder_stack(part) and _prepare_inputs not in part._forward_pre_hooks.values():
            part.register_forward_pre_hook(_prepare_inputs, with_kwargs=True)
            part.register_forward_hook(_forget_inputs, always_call=True)
    return model


def _is_decoder_stack(part: Any) -> bool:
    first, *rest = inspect.signature(part.forward).parameters
    if part.get_decoder() is not part or not {"attention_mask", "position_ids"} <= set(rest):
        return False
    causalities = [module.is_causal for module in part.modules() if hasattr(module, "is_causal")]
    if causalities and not any(causalities):
        return False  # An encoder. Whether it takes packed sequences depends on the release.
    if first == "input_ids" and releases.cache_argument(part.forward):
        return True
    if "use_cache" in rest:
        warnings.warn(
            f"use_flash_attention cannot find the tokens and the cache among the arguments of "
            f"{type(part).__name__}.forward. Given no attention_mask, the model may read its "
            "positions on the host, and build a whole mask for packed sequences.",
            stacklevel=3,
        )
    return False


def _prepare_inputs(
    decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """Keeps transformers from reading positions on the host.

    Given no mask and no cache, it looks for packed sequences, even in positions that it has just
    made itself. Any mask stops that, so this supplies one of all ones, and tells `_build_mask`
    of the sequences.
    """
    if decoder.config._attn_implementation != _IMPLEMENTATION:
        return None
    if len(args) > 1:
        names = inspect.signature(decoder.forward).parameters
        args, kwargs = (), {**dict(zip(names, args, strict=False)), **kwargs}
    if any(kwargs.get(name) is not None for name in ("attention_mask", *releases.CACHE_NAMES)):
        return None
    tokens = args[0] if args else kwargs.get("input_ids")
    if tokens is None:
        tokens = kwargs.get("inputs_embeds")
    if tokens is None:
        return None
    ids, positions = None, kwargs.get("position_ids")
    if positions is not None and kwargs.get("cu_seq_lens_q") is None:
        if positions.ndim != 2:
            return None
        if _makes_a_cache(decoder, kwargs.get("use_cache")):
            _refuse_packing(positions)
            return None
        if _is_chunked(decoder.config):
            return None  # From 5.23, transformers starts new chunks with each sequence.
        is_start = torch.diff(positions, prepend=positions[:, :1]) != 1
        ids = is_start.cumsum(1).int().expand(tokens.shape[:2])
    mask = torch.ones(tokens.shape[:2], dtype=torch.bool, device=tokens.device)
    _supplied.note = mask.shape, ids
    return args, {**kwargs, "attention_mask": mask}


def _forget_inputs(*_: Any) -> None:
    _supplied.note = None


def _makes_a_cache(decoder: Any, use_cache: bool | None) -> bool:
    if use_cache is None:
        use_cache = getattr(decoder.config, "use_cache", False)
    # Checkpointing switches the cache off, but from 5.24 only while there are gradients.
    checkpoints = decoder.training and getattr(decoder, "gradient_checkpointing", False)
    if checkpoints and not torch.is_grad_enabled():
        checkpoints = not releases.is_at_least("5.24")
    return bool(use_cache) and not checkpoints


def _refuse_packing(position_ids: torch.Tensor) -> None:
    """Once a model has made itself a cache, transformers lets packed sequences see each other."""
    from transformers.masking_utils import find_packed_sequence_indices

    if find_packed_sequence_indices(position_ids) is not None:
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
    # Given only for a mask that is not causal.
    allow_is_bidirectional_skip: bool | None = None,
    **pattern: Any,
) -> torch.Tensor | None:
    """Chooses the mask from shapes alone. That of "sdpa" would read the padding on the host."""
    from transformers.masking_utils import sdpa_mask

    padding, ids, note = attention_mask, None, getattr(_supplied, "note", None)
    is_causal = allow_is_bidirectional_skip is None
    if is_causal and note is not None and padding is not None and padding.shape == note[0]:
        padding, ids = None, note[1]
    is_local = local_size is not None and max(q_length, kv_length) > local_size
    plain_keys = kv_offset == 0 and (padding is None or padding.shape[-1] == kv_length)
    # transformers allows a skip only if it has laid no other pattern over the basic one.
    if plain_keys and allow_is_bidirectional_skip and not is_local:
        return None if padding is None else padding[:, None, None, :]
    aligned = isinstance(q_offset, int) and q_offset == 0 and q_length == kv_length
    if plain_keys and allow_is_causal_skip and aligned:
        if not is_local:
            return padding if ids is None else ids
        if attention_mask is not None and local_size == _window(pattern.get("config")):
            return (attention_mask if ids is None else ids)[:, None]
    mask = sdpa_mask(
        q_length=q_length,
        kv_length=kv_length,
        q_offset=q_offset,
        kv_offset=kv_offset,
        attention_mask=padding,
        allow_is_causal_skip=False,
        **pattern,
    )
    return mask if ids is None else mask & (ids[:, None, :, None] == ids[:, None, None, :])


def _window(config: Any) -> int | None:
    """None if the model also has chunked layers, whose masks look like those of a window."""
    return None if _is_chunked(config) else getattr(config, "sliding_window", None)


def _is_chunked(config: Any) -> bool:
    return getattr(config, "attention_chunk_size", None) is not None


def _ids_from_lengths(query: torch.Tensor, key: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """`ends` is flash-attn's `cu_seq_lens_q`, which counts through the whole batch."""
    batch, _, length, _ = query.shape
    if key.shape[2] != length:
        raise NotImplementedError("flash_attention takes cu_seq_lens_q only without a cache")
    positions = torch.arange(batch * length, device=query.device).view(batch, length, 1)
    return (positions >= ends.to(query.device)).sum(2)


def _attend(
    module: Any,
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

    mask, bias, ids, window = attention_mask, options.get("position_bias"), None, None
    query_length, key_length = query.shape[2], key.shape[2]
    if mask is not None and mask.ndim == 4:
        is_causal = False
        if mask.is_floating_point():
            mask, bias = None, mask if bias is None else mask + bias
    else:
        if is_causal is None:
            is_causal = getattr(module, "is_causal", True)
        # `_build_mask` gives fewer than four dimensions only for a causal mask.
        is_causal = (is_causal or mask is not None) and query_length > 1
        if is_causal and query_length != key_length:
            raise NotImplementedError("flash_attention needs a 4-D mask to follow cached keys")
        if mask is not None and mask.ndim == 3:
            mask, window = mask[:, 0], _window(module.config)
        elif sliding_window is not None and sliding_window < key_length:
            raise NotImplementedError("flash_attention needs a 4-D mask for a sliding window")
        if mask is not None:
            mask, ids = (mask[:, None, None], None) if mask.dtype == torch.bool else (None, mask)
    if options.get("cu_seq_lens_q") is not None:
        ids = _ids_from_lengths(query, key, options["cu_seq_lens_q"])

    output = attend(
        *(query, key, value),
        mask=mask,
        bias=bias,
        dropout_p=dropout,
        is_causal=bool(is_causal),
        scale=scaling,
        enable_gqa=True,
        heads_last=True,
        sliding_window=window,
        softcap=options.get("softcap"),
        sinks=options.get("s_aux"),
        sequence_ids=ids,
    )
    return output.transpose(1, 2), None
