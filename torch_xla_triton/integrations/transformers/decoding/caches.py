"""transformers' dynamic cache, made to keep its shapes.

Between steps it is *at rest*: a cache of transformers' own classes, whose keys and values have a
fixed number of slots, and whose layers count nothing. A layer with a sliding window has all the
slots too. For one call of the model it is *opened*, which tells it how many slots are filled.
"""

import contextlib
import copy
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from torch_xla_triton.integrations.transformers.decoding import padding
from torch_xla_triton.integrations.transformers.decoding.masks import Masks
from torch_xla_triton.integrations.transformers.decoding.packing import Packed, Unfit, pack
from torch_xla_triton.nodes import as_node

NO_WINDOW = 1 << 40
_LAYERS = (
    *("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer", "LinearAttentionLayer"),
    *("LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer"),
)
_OVERRIDDEN = ("update", "get_seq_length", "get_mask_sizes")


def obstacle(cache: Any) -> str | None:
    from transformers import DynamicCache, EncoderDecoderCache, cache_utils

    if type(cache) is EncoderDecoderCache:
        return obstacle(cache.self_attention_cache) or obstacle(cache.cross_attention_cache)
    if type(cache) is not DynamicCache:
        return "it keeps no cache" if cache is None else f"its cache is a {type(cache).__name__}"
    if cache.offloading:
        return "its cache is offloaded"
    for layer in cache.layers:
        name = type(layer).__name__
        if name not in _LAYERS or type(layer) is not getattr(cache_utils, name):
            return f"its cache has a {name}"
        if getattr(layer, "record_past", False):
            return "its cache records its past"
    return None


def new_cache(model: Any, has_windows: bool) -> Any:
    from transformers import DynamicCache, EncoderDecoderCache

    config = model.config.get_text_config(decoder=True)
    cache = DynamicCache(config=config)
    for layer in [] if has_windows else _windowed(cache):
        layer.sliding_window = NO_WINDOW
    if model.config.is_encoder_decoder:
        return EncoderDecoderCache(cache, DynamicCache(config=config))
    return cache


def own_part(cache: Any) -> Any:
    return getattr(cache, "self_attention_cache", cache)


def attending(cache: Any) -> list[Any]:
    """The layers that hold keys and values."""
    layers = ((layer, getattr(layer, "keys", None)) for layer in cache.layers)
    return [layer for layer, keys in layers if keys is not None and keys.dim() > 1]


def _windowed(cache: Any) -> list[Any]:
    return [layer for layer in cache.layers if hasattr(layer, "sliding_window")]


def _counts(layer: Any) -> list[str]:
    return [name for name in vars(layer) if name.startswith("cumulative_length")]


def is_recurrent(cache: Any) -> bool:
    return any(hasattr(layer, "conv_states") for layer in own_part(cache).layers)


def has_states(cache: Any) -> bool:
    """Whether it holds anything of an earlier call but the decoder's own keys and values."""
    layers, cross = own_part(cache).layers, getattr(cache, "cross_attention_cache", None)
    flags = (flag for layer in layers for flag in getattr(layer, "has_previous_state", {}).values())
    return any(flags) or bool(cross is not None and attending(cross))


def length_of(cache: Any) -> int:
    own = own_part(cache)
    if layers := attending(own):
        return layers[0].get_seq_length()
    counts = (vars(layer)[name] for layer in own.layers for name in _counts(layer))
    return int(next(counts, 0))


def split(cache: Any) -> tuple[Any, Any]:
    """Copies of the decoder's own part, at rest, and of the rest, which steps do not change."""
    own, rest = copy.copy(own_part(cache)), None
    vars(own).pop("_is_user_defined", None)
    own.layers = list(map(copy.copy, own.layers))
    if own_part(cache) is not cache:
        rest = copy.copy(cache)
        vars(rest).pop("_is_user_defined", None)
        rest.self_attention_cache = None
    for layer in own.layers:
        vars(layer).update(dict.fromkeys(_counts(layer), 0))
    for layer in _windowed(own):
        layer._sliding_window_tensor = torch.tensor(layer.sliding_window, device="cpu")
    return own, rest


def joined(own: Any, rest: Any) -> Any:
    if rest is not None:
        rest.self_attention_cache = own
    return own if rest is None else rest


def check_lengths(cache: Any, length: int) -> None:
    for layer in attending(cache):
        shapes = {tensor.shape[2:-1] for tensor in (layer.keys, layer.values)}
        if shapes != {(length,)}:
            raise Unfit("it does not cache one key and one value for each token")


def taken(cache: Any, rows: int, slots: int) -> tuple[Any, Any]:
    """`split`, for transformers' own cache. Only the keys and values get more rows."""
    if cause := obstacle(cache):
        raise Unfit(cause)
    (own, rest), length = split(cache), length_of(cache)
    for layer in attending(own):
        dropped = max(0, length - getattr(layer, "sliding_window", NO_WINDOW) + 1)
        for name in "keys", "values":
            tensor = getattr(layer, name)
            if tensor.shape[2:-1] != (length - dropped,):
                raise Unfit("it does not cache one key and one value for each token")
            tensor = F.pad(tensor, (0, 0, dropped, 0)) if dropped else tensor
            sizes = rows, tensor.shape[1], slots
            # A copy, since steps give its buffer up.
            setattr(layer, name, padding.with_sizes(tensor, sizes, tensor.device).clone())
    return own, rest


def give_back(own: Any, rest: Any, cache: Any, batch: int, length: int, source: int | None) -> None:
    """Makes transformers' `cache` what its own calls would have left. `source` is an encoder's."""
    for layer in attending(own):
        dropped = max(0, length - getattr(layer, "sliding_window", NO_WINDOW) + 1)
        layer.keys, layer.values = (
            tensor[:batch, :, dropped:length].clone()
            if dropped
            else padding.trimmed(tensor, (batch, tensor.shape[1], length))
            for tensor in (layer.keys, layer.values)
        )
    target = own_part(cache)
    for index, layer in enumerate(own.layers):
        for states in (getattr(layer, name, {}) for name in ("conv_states", "recurrent_states")):
            held = {key: state for key, state in states.items() if state is not None}
            states.update({key: padding.trimmed(state, (batch,)) for key, state in held.items()})
        for name in _counts(layer):
            is_tensor = isinstance(getattr(target.layers[index], name), torch.Tensor)
            device = getattr(layer, "device", None) or "cpu"
            setattr(layer, name, torch.tensor(length, device=device) if is_tensor else length)
    vars(target).update(vars(own))
    if rest is not None:
        for layer in attending(rest.cross_attention_cache):
            sizes = batch, layer.keys.shape[1], source or layer.keys.shape[2]
            layer.keys, layer.values = (
                padding.trimmed(tensor, sizes) for tensor in (layer.keys, layer.values)
            )
        vars(cache.cross_attention_cache).update(vars(rest.cross_attention_cache))
        cache.is_updated = rest.is_updated


@as_node
def _with_slots(tensors: Sequence[torch.Tensor], slots: int) -> list[torch.Tensor]:
    return [F.pad(tensor, (0, 0, 0, slots - tensor.shape[2])) for tensor in tensors]


def with_slots(packed: Packed, slots: int) -> Packed:
    layers = attending(cache := packed.unpack())
    if not layers or layers[0].keys.shape[2] == slots:
        return packed
    grown = iter(_with_slots([t for layer in layers for t in (layer.keys, layer.values)], slots))
    for layer in layers:
        layer.keys, layer.values = next(grown), next(grown)
    return pack(cache)


def reordered(cache: Any, order: torch.Tensor) -> Any:
    packed = pack(cache)
    return packed.unpack(t.index_select(0, order) if t.dim() else t for t in packed.tensors)


@contextlib.contextmanager
def opened_empty(cache: Any) -> Iterator[None]:
    """For a first call, whose keys are all kept."""
    windows = [(layer, layer.sliding_window) for layer in _windowed(cache)]
    for layer, _ in windows:
        layer.sliding_window = NO_WINDOW
    _count_in_tensors(cache, torch.zeros((), dtype=torch.long, device="cpu"))
    yield
    for layer, window in windows:
        layer.sliding_window = window


@contextlib.contextmanager
def opened(cache: Any, filled: torch.Tensor, masks: Masks) -> Iterator[None]:
    """`filled` is a scalar."""
    layers = attending(cache)
    _count_in_tensors(cache, filled)
    for layer in cache.layers if layers else ():
        if hasattr(layer, "get_mask_sizes"):
            layer.get_seq_length = filled.clone
            layer.get_mask_sizes = functools.partial(_sizes, layer, layers[0].keys.shape[2], masks)
    for layer in layers:
        layer.update = functools.partial(_write, layer, filled)
    try:
        yield
    finally:
        for layer in cache.layers:
            for name in _OVERRIDDEN:
                vars(layer).pop(name, None)


def _count_in_tensors(cache: Any, filled: torch.Tensor) -> None:
    for layer in cache.layers:
        if "cumulative_length_linear" in vars(layer):
            layer.cumulative_length_linear = filled.clone()


def _sizes(layer: Any, slots: int, masks: Masks, *_: Any) -> tuple[int, int]:
    masks.window = getattr(layer, "sliding_window", NO_WINDOW)
    return slots, 0


def _write(
    layer: Any, filled: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    count = keys.shape[2]
    slots = torch.arange(count, device=keys.device) + filled
    layer.keys = layer.keys.index_copy(2, slots, keys.to(layer.keys.dtype))
    layer.values = layer.values.index_copy(2, slots, values.to(layer.values.dtype))
    layer.get_seq_length = lambda: filled + count
    return layer.keys, layer.values
