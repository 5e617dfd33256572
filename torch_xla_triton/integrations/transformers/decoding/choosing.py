"""From a step's logits to its token: logits processors, and then the largest or a sample."""

import copy
from collections.abc import Hashable, Sequence
from typing import Any

import torch
import torch_xla

from torch_xla_triton.tensors import storage
from torch_xla_triton.xla import random_state

# These can run in a graph: they read nothing on the host, and padding the history with one of its
# own tokens does not change their result.
_RUN_AS_THEY_ARE = (
    *("TemperatureLogitsWarper", "TopKLogitsWarper", "TopPLogitsWarper", "MinPLogitsWarper"),
    *("InfNanRemoveLogitsProcessor", "LogitNormalization", "RepetitionPenaltyLogitsProcessor"),
)
_FORBID_ENDING = ("MinLengthLogitsProcessor", "MinNewTokensLengthLogitsProcessor")


def _stock_name(processor: Any) -> str | None:
    kind = type(processor)
    return kind.__name__ if kind.__module__.startswith("transformers.") else None


def fit_the_graph(processors: Sequence[Any]) -> bool:
    """If not, all processors run on the CPU, where a growing history causes no compilation."""
    return all(
        _stock_name(processor) in (*_RUN_AS_THEY_ARE, *_FORBID_ENDING)
        and not getattr(processor, "prompt_ignore_length", None)
        for processor in processors
    )


def with_tensors_on_the_cpu(rule: Any) -> Any:
    """Copies a logits processor or stopping criterion of transformers. A user's own is kept."""
    if _stock_name(rule) is None:
        return rule
    moved = copy.copy(rule)
    for name, value in vars(rule).items():
        if isinstance(value, torch.Tensor) and storage.is_on_xla(value):
            setattr(moved, name, value.cpu())
    return moved


def choose_on_the_cpu(scores: torch.Tensor, samples: bool) -> torch.Tensor:
    if not samples:
        return scores.argmax(-1, keepdim=True)
    generator = random_state.cpu_generator(torch_xla.device())
    return scores.softmax(-1).multinomial(1, generator=generator)


class InGraph:
    """Chooses the next token inside the graph, for processors that `fit_the_graph`."""

    def __init__(self, processors: Sequence[Any], samples: bool, prompt_length: int) -> None:
        self._samples = samples
        # A processor, or the tokens that end a text and how many new tokens must come first.
        self._rules: list[Any] = []
        for processor in processors:
            if _stock_name(processor) in _FORBID_ENDING:
                length = getattr(processor, "min_length", None)
                if length is None:
                    length = processor.prompt_length_to_skip + processor.min_new_tokens
                ends = tuple(processor.eos_token_id.flatten().tolist())
                self._rules.append((ends, length - prompt_length))
            else:
                self._rules.append(processor)

    @property
    def key(self) -> Hashable:
        described = (r if type(r) is tuple else (type(r), repr(vars(r))) for r in self._rules)
        return self._samples, *described

    def __call__(
        self, logits: torch.Tensor, history: torch.Tensor, generated: torch.Tensor
    ) -> torch.Tensor:
        scores, tokens = logits, torch.arange(logits.shape[1], device=logits.device)
        for rule in self._rules:
            if type(rule) is not tuple:
                scores = rule(history, scores)
                continue
            for end in rule[0]:
                scores = scores.masked_fill((tokens == end) & (generated < rule[1]), -torch.inf)
        if self._samples:
            # With Gumbel noise, the largest score is a sample of their softmax.
            scores = scores - torch.empty_like(scores, dtype=torch.float32).exponential_().log()
        return scores.argmax(-1, keepdim=True)
