"""From a step's logits to its token inside a graph: transformers' common processors, and a draw.

Their numbers and tokens are tensors here, so that other ones compile nothing.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from torch_xla_triton.integrations.transformers.decoding import padding
from torch_xla_triton.integrations.transformers.decoding.packing import read, upload, upload_numbers
from torch_xla_triton.nodes import as_node

_NEVER = 1 << 40
_PENALTY = "RepetitionPenaltyLogitsProcessor"
_TEMPERATURE, _TOP_P = "TemperatureLogitsWarper", "TopPLogitsWarper"
# These run as they are, in this order. Each is given with the name of its number.
_AS_THEY_ARE = {
    **{_PENALTY: "penalty", "InfNanRemoveLogitsProcessor": None, _TEMPERATURE: "temperature"},
    **{"TopKLogitsWarper": None, _TOP_P: "top_p", "MinPLogitsWarper": "min_p"},
    "LogitNormalization": None,
}
# These branch on the text's length. Each gives its tokens, the range of lengths at which it acts,
# and whether it forces those tokens or forbids them.
_BY_LENGTH: dict[str, Callable[[Any], tuple[Any, int, int, bool]]] = {
    "MinLengthLogitsProcessor": lambda p: (p.eos_token_id, 0, p.min_length, False),
    "MinNewTokensLengthLogitsProcessor": lambda p: (
        *(p.eos_token_id, 0, p.prompt_length_to_skip + p.min_new_tokens, False),
    ),
    "SuppressTokensLogitsProcessor": lambda p: (p.suppress_tokens, 0, _NEVER, False),
    "SuppressTokensAtBeginLogitsProcessor": lambda p: (
        *(p.begin_suppress_tokens, p.begin_index, p.begin_index + 1, False),
    ),
    "ForcedBOSTokenLogitsProcessor": lambda p: (p.bos_token_id, 1, 2, True),
    "ForcedEOSTokenLogitsProcessor": lambda p: (
        *(p.eos_token_id, p.max_length - 1, p.max_length, True),
    ),
}
_has_used_top_p: weakref.WeakSet[Any] = weakref.WeakSet()


class _Processor(NamedTuple):
    kind: type
    attributes: tuple[tuple[str, Any], ...]


class _ByLength(NamedTuple):
    tokens: torch.Tensor
    lengths: torch.Tensor
    forces: bool


class Rules(NamedTuple):
    processors: tuple[_Processor | _ByLength, ...]
    samples: bool


class Text(NamedTuple):
    """What the processors know of the tokens so far."""

    length: torch.Tensor
    # [rows, width]: the tokens that a repetition penalty counts, padded with one of them.
    history: torch.Tensor | None

    def with_token(self, token: torch.Tensor) -> "Text":
        if (history := self.history) is not None:
            places = torch.arange(history.shape[1], device=history.device)
            history = torch.where(places == self.length, token, history)
        return Text(self.length + 1, history)


def choose(logits: torch.Tensor, text: Text, rules: Rules) -> tuple[torch.Tensor, torch.Tensor]:
    """The [rows, 1] tokens, and the scores. A row that cannot be sampled from gets -1."""
    scores, vocabulary = logits, torch.arange(logits.shape[1], device=logits.device)
    for rule in rules.processors:
        if isinstance(rule, _Processor):
            processor: Any = object.__new__(rule.kind)
            processor.__dict__.update(rule.attributes)
            scores = processor(text.history, scores)
            continue
        acts = (rule.lengths[0] <= text.length) & (text.length < rule.lengths[1])
        is_listed = (vocabulary[:, None] == rule.tokens).any(1)
        if rule.forces:
            scores = scores.masked_fill(acts, -torch.inf)
        scores = scores.masked_fill(acts & is_listed, 0.0 if rule.forces else -torch.inf)
    if not rules.samples:
        return scores.argmax(-1, keepdim=True), scores
    # With Gumbel noise, the largest score is a sample of their softmax.
    token = (scores - torch.empty_like(scores).exponential_().log()).argmax(-1, keepdim=True)
    return token.masked_fill(~scores.amax(-1, keepdim=True).isfinite(), -1), scores


choose_at_once = as_node(choose)


def _name(processor: Any) -> str | None:
    kind = type(processor)
    return kind.__name__ if kind.__module__ == "transformers.generation.logits_process" else None


class Chooser:
    """The processors of one call of `generate`."""

    def __init__(self, model: Any, processors: Sequence[Any], samples: bool) -> None:
        self._device = model.device
        # For each row, how many tokens a repetition penalty passes over. None if there is none.
        self._ignored: torch.Tensor | None = None
        processors = _with_neutral_ones(model, processors) if samples else processors
        self.rules = Rules(tuple(map(self._rule, processors)), samples)

    @staticmethod
    def takes(processors: Sequence[Any], prompt_length: int) -> bool:
        penalties = [_ignored_by(p) for p in processors if _name(p) == _PENALTY]
        return (
            all(_name(each) in (*_AS_THEY_ARE, *_BY_LENGTH) for each in processors)
            and len(penalties) <= 1
            and all(ignored.max() < prompt_length for ignored in penalties)
        )

    def _rule(self, processor: Any) -> _Processor | _ByLength:
        name = str(_name(processor))
        if name in _BY_LENGTH:
            tokens, first, end, forces = _BY_LENGTH[name](processor)
            tokens = read(tokens) if isinstance(tokens, torch.Tensor) else tokens
            # An id that is no token keeps the list from being empty.
            listed = [-1, *torch.as_tensor(tokens, device="cpu").long().flatten().tolist()]
            lengths = upload_numbers(self._device, first, end)
            return _ByLength(upload_numbers(self._device, *listed), lengths, forces)
        attributes = dict(vars(processor))
        if number := _AS_THEY_ARE[name]:
            value = torch.tensor([attributes[number]], dtype=torch.float32, device="cpu")
            attributes[number] = upload(value, self._device)
        if name == _PENALTY:
            self._ignored, attributes["prompt_ignore_length"] = _ignored_by(processor), None
        return _Processor(type(processor), tuple(attributes.items()))

    def text(self, tokens: torch.Tensor, rows: int, width: int) -> Text:
        """`tokens` are on the CPU, and no longer than `width`."""
        (batch, length), history = tokens.shape, None
        if self._ignored is not None:
            places = torch.arange(width, device="cpu")
            counts = (self._ignored[:, None] <= places) & (places < length)
            history = torch.where(counts, padding.with_length(tokens, width), tokens[:, -1:])
            history = upload(padding.with_rows(history.long(), batch, rows), self._device)
        return Text(upload_numbers(self._device, length), history)


def _ignored_by(penalty: Any) -> torch.Tensor:
    length = penalty.prompt_ignore_length
    if isinstance(length, torch.Tensor):
        return read(length)
    return torch.tensor([length or 0], device="cpu")


def _with_neutral_ones(model: Any, processors: Sequence[Any]) -> list[Any]:
    """transformers leaves out a temperature or a top-p of 1, which would make another graph.

    A top-p has to sort, so it is added only for a model that has used one.
    """
    import transformers

    result, order = list(processors), list(_AS_THEY_ARE)
    if _TOP_P in map(_name, result):
        _has_used_top_p.add(model)
    for name in (_TEMPERATURE, _TOP_P)[: 1 + (model in _has_used_top_p)]:
        if name not in map(_name, result):
            neutral, later = getattr(transformers, name)(1.0), order[order.index(name) :]
            if name == _TOP_P:
                neutral.top_p = 2.0  # With 1, it would remove tokens whose probability rounds to 0.
            place = next((i for i, p in enumerate(result) if _name(p) in later), len(result))
            result.insert(place, neutral)
    return result
