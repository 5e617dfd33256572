"""A model's calls as functions of tensors whose shapes never change. See `graphs.Step`."""

from typing import Any, NamedTuple

import torch

from torch_xla_triton.integrations.transformers import releases
from torch_xla_triton.integrations.transformers.decoding import caches, choosing
from torch_xla_triton.integrations.transformers.decoding.masks import Masks
from torch_xla_triton.integrations.transformers.decoding.packing import Unfit, pack
from torch_xla_triton.nodes import loops

# Tokens for each run. Starting a graph takes the host as long as several tokens of a small model.
RUN = 8

Inputs = dict[str, Any]


class Names(NamedTuple):
    """Of the decoder's arguments."""

    ids: str
    mask: str
    positions: str

    @classmethod
    def of(cls, model: Any) -> "Names":
        side = "decoder_" if model.config.is_encoder_decoder else ""
        return cls(f"{side}input_ids", f"{side}attention_mask", f"{side}position_ids")


def cache_name(inputs: Inputs) -> str | None:
    return next((name for name in releases.CACHE_NAMES if name in inputs), None)


class Prompt(NamedTuple):
    """Where the true tokens are. Each tensor has one element."""

    # The slots that earlier calls have filled, or None if there are none.
    filled: torch.Tensor | None
    # The true tokens' last position, if the padding follows them. Else how much precedes them.
    last: torch.Tensor | None
    shift: torch.Tensor | None
    width: int
    # Whether the prompt has no padding of its own, and ours follows it.
    ends_padded: bool


class Cursor(NamedTuple):
    """What differs from one step to the next."""

    # [rows, 1]: the newest token, which the model has not seen. [..., rows, 1]: its position id.
    token: torch.Tensor
    position: torch.Tensor | None
    # [1]: its slot.
    slot: torch.Tensor
    # [rows]: the row of the cache that each beam continues.
    order: torch.Tensor | None = None


def _call(model: Any, inputs: Inputs, own: Any, rest: Any) -> tuple[Any, Any]:
    """The outputs, and the cache."""
    cache, name = caches.joined(own, rest), str(cache_name(inputs))
    outputs = model(**inputs | {name: cache})
    if not any(value is cache for value in outputs.values()):
        raise Unfit("it does not return the cache that it is given")
    return outputs, cache


def _call_on_slots(
    model: Any, inputs: Inputs, own: Any, rest: Any, filled: torch.Tensor
) -> tuple[Any, Any, Any]:
    """The outputs, and both parts of the cache."""
    before, masks = pack(own).layout, Masks()
    with caches.opened(own, filled[0], masks), masks.applied():
        outputs, cache = _call(model, inputs, own, rest)
    own, rest = caches.split(cache)
    if caches.attending(own) and not masks.has_covered_slots:
        raise Unfit("it builds its attention mask by itself")
    if pack(own).layout != before:
        raise Unfit("it changes the form of its cache in each step")
    return outputs, own, rest


def read_prompt(model: Any, inputs: Inputs, own: Any, rest: Any, at: Prompt) -> tuple[Any, ...]:
    """The [rows, vocabulary] logits of the last true token, and both parts of the cache."""
    last = at.last
    if last is not None and "logits_to_keep" in inputs:
        inputs, last = inputs | {"logits_to_keep": last}, None
    if at.filled is not None:
        outputs, own, rest = _call_on_slots(model, inputs, own, rest, at.filled)
    else:
        with caches.opened_empty(own), Masks(at.ends_padded).applied():
            outputs, cache = _call(model, inputs, own, rest)
        own, rest = caches.split(cache)
        caches.check_lengths(own, at.width)
        if cause := caches.obstacle(own):
            raise Unfit(cause)
    if at.shift is not None:
        slots = (torch.arange(at.width, device=at.shift.device) + at.shift) % at.width
        for layer in caches.attending(own):
            layer.keys = layer.keys.index_select(2, slots)
            layer.values = layer.values.index_select(2, slots)
    logits = outputs.logits
    if at.last is not None and logits.shape[1] != (1 if last is None else at.width):
        raise Unfit("it does not give logits for each token")
    return (logits if last is None else logits.index_select(1, last))[:, -1].float(), own, rest


def read_token(model: Any, inputs: Inputs, own: Any, rest: Any, at: Cursor) -> tuple[Any, ...]:
    """The logits, the decoder's cache, and any hidden states. The mask has ones in empty slots."""
    names = Names.of(model)
    inputs = inputs | {names.ids: at.token}
    if at.position is not None:
        inputs[names.positions] = at.position
    if (mask := inputs.get(names.mask)) is not None:
        is_empty = torch.arange(mask.shape[1], device=mask.device) > at.slot
        inputs[names.mask] = mask.masked_fill(is_empty, 0)
    if at.order is not None:
        own = caches.reordered(own, at.order)
    outputs, own, _ = _call_on_slots(model, inputs, own, rest, at.slot)
    states = {name: outputs.get(name) for name in ("hidden_states", "decoder_hidden_states")}
    return outputs.logits[:, -1].float(), own, states


def read_tokens(
    model: Any,
    inputs: Inputs,
    own: Any,
    rest: Any,
    at: tuple[Cursor, choosing.Text],
    plan: tuple[choosing.Rules, torch.Tensor],
) -> tuple[Any, ...]:
    """Takes `RUN` steps, and gives their tokens, the decoder's cache and the next `at`.

    The step that fills the last slot before the plan's end is repeated, which changes nothing. So
    no step has a position that the model may lack.
    """
    (rules, end), start = plan, pack((own, at))

    def step(tokens: torch.Tensor, *carried: torch.Tensor) -> list[torch.Tensor]:
        own, (cursor, text) = start.unpack(carried)
        logits, own, _ = read_token(model, inputs, own, pack(rest).unpack(), cursor)
        token, _ = choosing.choose(logits, text, rules)
        position = None if cursor.position is None else cursor.position + 1
        valid = token.clamp(min=0)
        moved = Cursor(valid, position, cursor.slot + 1), text.with_token(valid)
        pairs = zip(pack(moved).tensors, pack((cursor, text)).tensors, strict=True)
        chosen = [torch.where(cursor.slot + 1 < end, new, old) for new, old in pairs]
        return [torch.cat([tokens[:, 1:], token], 1), *pack(own).tensors, *chosen]

    tokens, *carried = loops.repeat(RUN, step, [at[0].token.repeat(1, RUN), *start.tensors])
    return tokens, *start.unpack(carried)


# Its Python runs once for all the steps, and on placeholders.
read_tokens.is_a_loop = True  # type: ignore[attr-defined]
