"""Runs transformers' search on the CPU, with a stand-in for the model. See Note [Generating]."""

import contextlib
import threading
from typing import Any

import torch
import torch_xla
from torch.overrides import _pop_mode_temporarily

from torch_xla_triton.integrations.transformers import releases
from torch_xla_triton.integrations.transformers.decoding import (
    caches,
    choosing,
    padding,
    rules,
    steps,
    support,
)
from torch_xla_triton.integrations.transformers.decoding.packing import Unfit, read, upload
from torch_xla_triton.integrations.transformers.decoding.stepper import TOKEN_TYPES, Stepper
from torch_xla_triton.integrations.transformers.decoding.survey import Survey
from torch_xla_triton.patching import Function
from torch_xla_triton.xla import graphs

_CPU = torch.device("cpu")
_ON_THE_CPU = (
    *("input_ids", "attention_mask", "position_ids", *TOKEN_TYPES),
    *("decoder_input_ids", "decoder_attention_mask", "decoder_position_ids"),
)
# `model` is the one whose inputs this thread is preparing on the CPU.
preparing = threading.local()


def with_text_on_the_cpu(inputs: steps.Inputs) -> steps.Inputs:
    moved = (name for name in _ON_THE_CPU if isinstance(inputs.get(name), torch.Tensor))
    return inputs | {name: read(inputs[name]) for name in moved if not inputs[name].is_cpu}


class _Outputs(dict[str, Any]):
    def __getattr__(self, name: str) -> Any:
        return self.get(name)


class _StandIn:
    """The model, as transformers' loop sees it. It also does the work of the logits processors."""

    def __init__(self, model: Any, survey: Survey, config: Any, device: torch.device) -> None:
        self._model, self._survey, self._config, self._device = model, survey, config, device
        self._stepper: Stepper | None = None
        self._text = torch.empty(0, device="cpu")
        self._is_first = True
        self.processors: list[Any] = []
        self.chooser: choosing.Chooser | None = None
        self.may_run_ahead = self.is_drawing = False
        # The token that the loop gives a finished row.
        self.pad: int | None = None
        # What the chooser has made of the last call.
        self._chosen: rules.Chosen | None = None
        # For the outputs, on `device`.
        names = ("scores", "logits") if config.return_dict_in_generate else ()
        self.kept: dict[str, list[torch.Tensor]] = {
            name: [] for name in names if getattr(config, f"output_{name}")
        }

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._model)

    def _valid_auto_compile_criteria(self, *_: Any) -> bool:
        return False

    def _optimize_model_for_decode(self) -> contextlib.AbstractContextManager[None]:
        """It would make experts copy their weights for each token."""
        return contextlib.nullcontext()

    def _prefill(self, tokens: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        self._stepper = Stepper(
            self._model, self._survey, self._config.max_length - tokens.shape[1]
        )
        return type(self._model)._prefill(self, tokens, *args, **kwargs)

    def prepare_inputs_for_generation(self, tokens: torch.Tensor, **kwargs: Any) -> steps.Inputs:
        self._text, preparing.model = tokens, self._model
        try:
            with contextlib.suppress(RuntimeError):
                return self._model.prepare_inputs_for_generation(tokens, **kwargs)
        finally:
            preparing.model = None
        # It computes with the tokens on the device, as prompt tuning does.
        tokens, kwargs = upload(tokens, self._model.device), self._uploaded(kwargs)
        return self._model.prepare_inputs_for_generation(tokens, **kwargs)

    def _uploaded(self, inputs: steps.Inputs) -> steps.Inputs:
        return {name: upload(value, self._model.device) for name, value in inputs.items()}

    def __call__(self, **inputs: Any) -> _Outputs:
        with _pop_mode_temporarily() if self.is_drawing else contextlib.nullcontext():
            logits, outputs = self._forward(with_text_on_the_cpu(inputs))
            batch = len(self._text)
            if logits is not None and (self.chooser is None or "logits" in self.kept):
                outputs["logits"] = logits.cpu()[:batch, None]
                self._keep("logits", outputs["logits"][:, 0])
            else:
                outputs["logits"] = torch.empty(batch, 1, 0, device="cpu")
            if logits is not None and self.chooser is not None:
                width = padding.bucket(self._text.shape[1], 256)
                text = self.chooser.text(self._text, len(logits), width)
                tokens, scores = choosing.choose_at_once(logits, text, self.chooser.rules)
                if "scores" in self.kept:
                    self._keep("scores", scores.cpu()[:batch])
                del scores
                self._chosen = rules.Chosen(tokens.cpu()[:batch, 0])
        return outputs

    def _keep(self, name: str, tensor: torch.Tensor) -> None:
        if name in self.kept:
            self.kept[name].append(upload(tensor.clone(), self._device))

    def _forward(self, inputs: steps.Inputs) -> tuple[torch.Tensor | None, _Outputs]:
        """The [rows, vocabulary] logits, or None if the tokens are chosen already."""
        stepper, name, cause = self._stepper, str(steps.cache_name(inputs)), None
        is_first, self._is_first = self._is_first, False
        try:
            if stepper is not None and is_first:
                return stepper.read_prompt(inputs), _Outputs({name: stepper.shadow})
            if stepper is not None:
                stepper.accept(inputs)
                if self.may_run_ahead and self.chooser is not None:
                    tokens = stepper.read_ahead(self.chooser, self._text, self.pad)
                    if tokens is not None:
                        self._chosen = rules.Chosen(tokens)
                        return None, _Outputs({name: stepper.shadow})
                logits, states = stepper.read_token()
                return logits, _Outputs(states | {name: stepper.shadow})
        except Unfit as unfit:
            # A prompt that cannot be padded compiles once. The later steps may still fit.
            if stepper is not None and not is_first:
                cause, self._stepper = str(unfit), None
                if stepper.shadow is not None:
                    cache = stepper.give_back()
                    inputs = {n: cache if v is stepper.shadow else v for n, v in inputs.items()}
                stepper.close()
        outputs = _Outputs(self._model(**self._uploaded(inputs)))
        logits = outputs.pop("logits")[:, -1].to(torch.float32, copy=True)
        torch_xla.sync(reset_scope=False)
        if cause:
            support.warn(self._model, cause)
        return logits, outputs

    def process(self, tokens: torch.Tensor, scores: torch.Tensor) -> Any:
        if self.chooser is not None:
            return self._chosen
        for processor in self.processors:
            scores = processor(tokens, scores)
        self._keep("scores", scores)
        return scores

    def finish(self, result: Any, wants_cache: bool, hides_cache: bool) -> Any:
        """Moves the loop's result to the caller's device."""
        stepper, self._stepper = self._stepper, None
        shadow = cache = None if stepper is None else stepper.shadow
        if stepper is not None and shadow is not None and wants_cache:
            cache = stepper.give_back()
        if stepper is not None:
            stepper.close()
        if isinstance(result, torch.Tensor):
            return result.to(self._device)
        fields: dict[str, Any] = {}
        for name, value in result.items():
            if name in self.kept:
                fields[name] = tuple(self.kept[name])
            elif isinstance(value, torch.Tensor):
                fields[name] = value.to(self._device)
            elif not (hides_cache and name in releases.CACHE_NAMES):
                fields[name] = cache if value is shadow else value
        return type(result)(**fields)


def search(
    loop: Function,
    model: Any,
    survey: Survey,
    tokens: torch.Tensor,
    processors: Any,
    criteria: Any,
    config: Any,
    options: dict[str, Any],
) -> Any:
    """`loop` is transformers' `_sample` or `_beam_search`, and the rest are its arguments."""
    device, config = tokens.device, rules.on_the_cpu(config)
    stand_in = _StandIn(model, survey, config, device)
    name = str(steps.cache_name(options))
    wants_cache = config.use_cache and (
        config.return_dict_in_generate or hasattr(options[name], "_is_user_defined")
    )
    users_device, scores = _CPU if survey.is_vouched else device, stand_in.kept.get("scores", ())
    criteria = type(criteria)(rules.for_the_cpu(c, device, users_device, scores) for c in criteria)
    if config.num_beams == 1 and choosing.Chooser.takes(processors, tokens.shape[1]):
        stand_in.chooser = choosing.Chooser(model, processors, bool(config.do_sample))
        config.do_sample = False
        # A run caches a finished row's own tokens, where the loop would cache padding.
        is_cache_exact = not wants_cache or len(tokens) == 1
        wants_states = stand_in.kept or options.get("output_hidden_states")
        stand_in.may_run_ahead = is_cache_exact and not wants_states
        if len(tokens) > 1 and any(hasattr(each, "eos_token_id") for each in criteria):
            stand_in.pad = int(config._pad_token_tensor)
    else:
        stand_in.processors = [rules.for_the_cpu(p, device, users_device, ()) for p in processors]
    stand_in.is_drawing = bool(config.do_sample)
    # Chunks only save memory, which attention without a matrix of scores does not need.
    config.prefill_chunk_size = None

    if device.type != "xla":
        options = {
            n: v if n in _ON_THE_CPU else upload(v, model.device) for n, v in options.items()
        }
    # `generate` hands its tokenizer to every search, and these would pass it on to the model.
    options = with_text_on_the_cpu({n: v for n, v in options.items() if n != "tokenizer"})
    drawing = rules.DrawingAsOn(model.device) if stand_in.is_drawing else contextlib.nullcontext()
    with graphs.default_device(model.device), drawing:
        result = loop(stand_in, read(tokens), stand_in.process, criteria, config, **options)
    return stand_in.finish(result, wants_cache, hides_cache=not config.use_cache)


def with_own_cache(
    model: Any, survey: Survey, config: Any, options: dict[str, Any]
) -> dict[str, Any]:
    """Gives the model a dynamic cache where the caller cannot tell it from another or none."""
    name = steps.cache_name(options) or releases.cache_argument(model.forward)
    cache = options.get(str(name))
    if name is None:
        raise Unfit("it takes no cache")
    if not config.use_cache:
        is_told = cache is not None or survey.ropes or survey.watcher or survey.has_users_code
        # Layers that are checkpointed drop their cache.
        is_checkpointed = model.training and model.is_gradient_checkpointing
        if is_told or is_checkpointed or options.get("output_hidden_states"):
            raise Unfit("use_cache is False")
        return options | {name: caches.new_cache(model, has_windows=False), "use_cache": True}
    is_seen = config.return_dict_in_generate or hasattr(cache, "_is_user_defined")
    if config.cache_implementation not in (None, "dynamic", "quantized") and not is_seen:
        return options | {name: caches.new_cache(model, has_windows=True)}
    if cause := caches.obstacle(cache):
        raise Unfit(cause)
    return options
