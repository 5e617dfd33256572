"""Makes transformers' `generate` run at fixed shapes on XLA. See Note [Generating]."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
import torch_xla

from torch_xla_triton.integrations.transformers import releases
from torch_xla_triton.integrations.transformers.decoding import encoder, loop, rules, support
from torch_xla_triton.integrations.transformers.decoding.packing import Unfit, read
from torch_xla_triton.integrations.transformers.decoding.survey import Survey
from torch_xla_triton.patching import Function, patch

_MIXIN = "transformers.generation.utils:GenerationMixin"
# The model that is generating, and its survey.
_current: ContextVar[tuple[Any, Survey] | None] = ContextVar("generating", default=None)


def decode(
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **model_kwargs: Any,
) -> Any:
    """For `generate(custom_generate=...)` of transformers: its fast path, with fewer precautions.

    Plain `generate()` runs at fixed shapes by itself, but slows down for hooks and for code that it
    does not know. This says that such code treats all tokens alike and follows the attention mask.
    A logits processor or stopping criterion of your own is given CPU tensors. A model that is not
    on XLA decodes as it always does.

    Example:
        After `init()` and `model.to("xla")`::

            inputs = tokenizer(prompts, padding=True, return_tensors="pt").to("xla")
            model.generate(**inputs, max_new_tokens=64, custom_generate=torch_xla_triton.decode)
    """
    search = model._beam_search if generation_config.num_beams > 1 else model._sample
    with _generating(model, is_vouched=True):
        return search(
            input_ids, logits_processor, stopping_criteria, generation_config, **model_kwargs
        )


def _is_on_xla(model: Any) -> bool:
    return getattr(getattr(model, "device", None), "type", None) == "xla"


@contextlib.contextmanager
def _generating(model: Any, is_vouched: bool) -> Iterator[Survey]:
    token = _current.set((model, survey := Survey(model, is_vouched)))
    try:
        yield survey
    finally:
        _current.reset(token)


def _survey_of(model: Any) -> Survey | None:
    current = _current.get()
    return current[1] if current is not None and current[0] is model else None


def _end_the_graph(*args: Any, **kwargs: Any) -> bool:
    """A stopping criterion that stops nothing. Each kind of search calls it once for each step."""
    torch_xla.sync(reset_scope=False)
    return False


def _ending_graphs(criteria: Any) -> Any:
    from transformers import StoppingCriteriaList

    return StoppingCriteriaList([*(criteria or ()), _end_the_graph])


@patch(_MIXIN, "generate")
def note_the_call(generate: Function) -> Function:
    """`generate` keeps its streamer and tokenizer from `decode`, and in other loops never syncs."""
    signature = inspect.signature(generate)

    @functools.wraps(generate)
    def wrapper(model: Any, *args: Any, **kwargs: Any) -> Any:
        if is_vouched := kwargs.get("custom_generate") is decode:
            del kwargs["custom_generate"]
        if not _is_on_xla(model) or kwargs.get("custom_generate") is not None:
            return generate(model, *args, **kwargs)
        releases.require("generate() on XLA")
        torch_xla.sync(reset_scope=False)
        with _generating(model, is_vouched) as survey:
            if not support.is_overridden(model, "_sample", "_beam_search"):
                return generate(model, *args, **kwargs)
            support.warn(model, str(survey.obstacle))
            call = signature.bind(model, *args, **kwargs)
            criteria = call.arguments.get("stopping_criteria")
            call.arguments["stopping_criteria"] = _ending_graphs(criteria)
            return generate(*call.args, **call.kwargs)

    return wrapper


@patch(_MIXIN, "_sample", "_beam_search", "_assisted_decoding")
def keep_the_shapes(search: Function) -> Function:
    """A search changes every shape with every token, and XLA would compile for each."""

    @functools.wraps(search)
    def wrapper(
        model: Any,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        *args: Any,
        **options: Any,
    ) -> Any:
        config, criteria = generation_config, stopping_criteria
        if _is_on_xla(model) and not args:
            releases.require("generate() on XLA")
            survey = _survey_of(model) or Survey(model, is_vouched=False)
            try:
                if cause := support.calls_obstacle(config, input_ids, options) or survey.obstacle:
                    raise Unfit(cause)
                options = loop.with_own_cache(model, survey, config, options)
            except Unfit as unfit:
                criteria = _ending_graphs(criteria)
                if not config.is_assistant:
                    support.warn(model, str(unfit))
            else:
                rest = logits_processor, criteria, config, options
                return loop.search(search, model, survey, input_ids, *rest)
        return search(model, input_ids, logits_processor, criteria, config, *args, **options)

    return wrapper


@patch(_MIXIN, "prepare_inputs_for_generation")
def leave_on_the_cpu(prepare: Function) -> Function:
    """It would upload the growing text and mask of a loop that runs on the CPU."""

    @functools.wraps(prepare)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(loop.preparing, "model", None) is self:
            self = support.Disguised(self, device=torch.device("cpu"))
        return prepare(self, *args, **kwargs)

    return wrapper


def _padding_for_the_encoder(prepare: Function) -> Function:
    @functools.wraps(prepare)
    def wrapper(model: Any, *args: Any, **kwargs: Any) -> Any:
        if (survey := _survey_of(model)) is not None and survey.may_pad:
            model = encoder.with_padded_encoder(model, survey)
        return prepare(model, *args, **kwargs)

    return wrapper


def _counting_on_the_cpu(prepare: Function) -> Function:
    def on_the_cpu(value: Any) -> Any:
        if isinstance(value, dict):
            return loop.with_text_on_the_cpu(value)
        return rules.on_the_cpu(value) if hasattr(value, "_pad_token_tensor") else value

    @functools.wraps(prepare)
    def wrapper(model: Any, inputs_tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if _survey_of(model) is None or inputs_tensor.device.type != "xla":
            return prepare(model, inputs_tensor, *args, **kwargs)
        if inputs_tensor.is_floating_point():  # Only their sizes count.
            inputs = torch.empty((), device="cpu").expand(inputs_tensor.shape)
        else:
            inputs = read(inputs_tensor)
        kwargs = {name: on_the_cpu(value) for name, value in kwargs.items()}
        return prepare(model, inputs, *map(on_the_cpu, args), **kwargs).to(inputs_tensor.device)

    return wrapper


@patch("transformers.generation.utils", "GenerationMixin")
def prepare_without_compiling(mixin: Any) -> Any:
    """`generate` would compile a prompt's mask, positions and encoder for each size."""
    if not releases.is_at_least(releases.OLDEST):
        return mixin
    kind = "text_" if releases.is_at_least("5.18") else ""
    for name, wrap in (
        (f"_prepare_{kind}encoder_decoder_kwargs_for_generation", _padding_for_the_encoder),
        ("_prepare_attention_mask_for_generation", _counting_on_the_cpu),
        ("_prepare_position_ids_for_generation", _counting_on_the_cpu),
    ):
        if hasattr(mixin, name):
            setattr(mixin, name, wrap(getattr(mixin, name)))
        else:
            warnings.warn(
                f"torch_xla_triton cannot patch GenerationMixin.{name}, which this version of"
                " transformers lacks. On XLA, generate() will compile for each size of prompt.",
                stacklevel=1,
            )
    return mixin
