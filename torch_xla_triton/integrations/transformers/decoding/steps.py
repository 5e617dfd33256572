"""A model's two steps as functions of tensors whose shapes never change.

The prompt is padded at its end to a bucket's length. Causality hides that padding from the prompt,
and each new token then takes the next slot of it, so the model sees what it would without it.
"""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from torch_xla_triton.integrations.transformers.decoding.choosing import InGraph
from torch_xla_triton.nodes import loops

_SMALLEST_BUCKET = 32
# Tokens for each graph. Starting one takes the host as long as several tokens of a small model.
RUN = 8


def bucket(length: int) -> int:
    """32, 48, 64, 96, 128 and so on."""
    power = max(_SMALLEST_BUCKET, 1 << (length - 1).bit_length())
    return power * 3 // 4 if power > _SMALLEST_BUCKET and length <= power * 3 // 4 else power


class State(NamedTuple):
    """What one step hands to the next."""

    # [batch, 1]: the newest token, which the model has not seen, and its position id.
    token: torch.Tensor
    position: torch.Tensor
    # [1]: the slot of the cache for that token, and how many tokens have been generated.
    slot: torch.Tensor
    generated: torch.Tensor
    # [batch, slots]: the tokens so far, padded with the first.
    history: torch.Tensor
    # Each layer's keys and then its values: [batch, heads, slots, size].
    cache: Sequence[torch.Tensor]


def read_prompt(
    model: Any,
    choose: InGraph | None,
    history: torch.Tensor,
    mask: torch.Tensor | None,
    positions: torch.Tensor,
    length: torch.Tensor,
) -> tuple[torch.Tensor | None, State]:
    """`positions` is as long as the padded prompt. The logits are returned if `choose` is None."""
    from transformers import DynamicCache

    width, slots, cache, last = positions.shape[1], history.shape[1], DynamicCache(), length - 1
    inputs = history[:, :width], None if mask is None else mask[:, :width], positions
    logits = _logits(model, *inputs, cache, last)
    tensors = [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
    if not tensors or any(t is None or t.dim() != 4 or t.shape[2] != width for t in tensors):
        raise NotImplementedError(
            f"decode: {type(model).__name__} does not cache one key and one value for each token."
        )
    padded = [F.pad(tensor, (0, 0, 0, slots - width)) for tensor in tensors]
    state = State(history[:, :1], positions[:, last], last, length * 0, history, padded)
    return _advance(state, logits, choose)


def read_token(
    model: Any, choose: InGraph | None, state: State, mask: torch.Tensor
) -> tuple[torch.Tensor | None, State]:
    from transformers import Cache, StaticLayer

    layers = []
    for keys, values in zip(state.cache[::2], state.cache[1::2], strict=True):
        # A layer with a sliding window gets the full length too. The mask applies the window.
        layer = StaticLayer(keys.shape[2])
        layer.lazy_initialization(keys, values)
        layer.keys, layer.values = keys.clone(), values.clone()
        layer.cumulative_length = state.slot[0].clone()
        # Otherwise the model gets a 4-D mask, from which ALiBi cannot count positions.
        layer.is_compileable = False
        layers.append(layer)
    logits = _logits(model, state.token, mask, state.position, Cache(layers=layers), None)
    cache = [tensor for layer in layers for tensor in (layer.keys, layer.values)]
    return _advance(state._replace(cache=cache), logits, choose)


def read_tokens(
    model: Any, choose: InGraph | None, state: State, mask: torch.Tensor
) -> tuple[torch.Tensor, State]:
    """Takes `RUN` steps, and returns their tokens. Any past the end of the cache are invalid."""

    def step(tokens: torch.Tensor, *carried: torch.Tensor) -> list[torch.Tensor]:
        _, after = read_token(model, choose, tree_unflatten(carried, structure), mask)
        return [torch.cat([tokens[:, 1:], after.token], 1), *tree_leaves(after)]

    tensors, structure = tree_flatten(state)
    tokens, *tensors = loops.repeat(RUN, step, [state.token.repeat(1, RUN), *tensors])
    return tokens, tree_unflatten(tensors, structure)


def _advance(
    state: State, logits: torch.Tensor, choose: InGraph | None
) -> tuple[torch.Tensor | None, State]:
    token, history, slot = state.token, state.history, state.slot + 1
    if choose is not None:
        token = choose(logits, history, state.generated)
        slots = torch.arange(history.shape[1], device=history.device)
        history = torch.where(slots == slot, token, history)
    after = State(token, state.position + 1, slot, state.generated + 1, history, state.cache)
    return logits if choose is None else None, after


def _logits(
    model: Any,
    tokens: torch.Tensor,
    mask: torch.Tensor | None,
    positions: torch.Tensor,
    cache: Any,
    wanted: torch.Tensor | None,
) -> torch.Tensor:
    """The [batch, vocabulary] logits at position `wanted`, or at the last one if that is None."""
    names, options = inspect.signature(model.forward).parameters, {}
    is_padded = mask is not None
    if mask is None:
        # Given no mask, some models look for padding among the tokens, on the host.
        mask = torch.ones_like(tokens)
    if "position_ids" in names:
        options["position_ids"] = positions
    if wanted is not None and "logits_to_keep" in names:
        options["logits_to_keep"], wanted = wanted, None
    with _attention_without_reads(is_padded):
        inputs = model.prepare_inputs_for_generation(
            tokens,
            attention_mask=mask,
            past_key_values=cache,
            use_cache=True,
            is_first_iteration=not cache.layers,
            **options,
        )
        logits = model(**inputs, return_dict=True).logits
    return (logits if wanted is None else logits[:, wanted])[:, -1].float()


@contextlib.contextmanager
def _attention_without_reads(is_padded: bool) -> Iterator[None]:
    """transformers' "sdpa" reads masks on the host, and given a mask it copies shared key heads."""
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS as masks
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as attentions

    build_mask, attend = masks["sdpa"], attentions["sdpa"]

    def mask_from_shapes(*args: Any, **options: Any) -> Any:
        change = {"allow_is_causal_skip": False} if is_padded else {"attention_mask": None}
        return build_mask(*args, **options | change)

    def attend_in_groups(module: Any, *tensors: Any, **options: Any) -> Any:
        query, key, value, *rest = tensors
        mask = rest[0] if rest else options.get("attention_mask")
        if mask is None or options.get("position_bias") is not None:
            return attend(module, *tensors, **options)
        dropout, scale = options.get("dropout", 0.0), options.get("scaling")
        output = F.scaled_dot_product_attention(
            query, key, value, mask, dropout, scale=scale, enable_gqa=True
        )
        return output.transpose(1, 2).contiguous(), None

    masks["sdpa"], attentions["sdpa"] = mask_from_shapes, attend_in_groups
    try:
        yield
    finally:
        masks["sdpa"], attentions["sdpa"] = build_mask, attend
