"""transformers' `generate` keeps its streamer and tokenizer from a `custom_generate` function.

Without one it changes every shape with every token, and XLA compiles for each. Nor does it sync, so
each token's graph would hold all the tokens before it.
"""

import functools
import inspect
import warnings
from typing import Any

import torch_xla

from torch_xla_triton.integrations.transformers.decoding.loop import decode
from torch_xla_triton.patching import Function, patch


@functools.cache
def _advise() -> None:
    warnings.warn(
        "generate() compiles for every token on XLA. For one compilation, pass it"
        " custom_generate=torch_xla_triton.decode.",
        stacklevel=3,
    )


def _end_the_graph(*args: Any, **kwargs: Any) -> bool:
    """A stopping criterion that stops nothing. Each kind of search calls it once for each step."""
    torch_xla.sync(reset_scope=False)
    return False


@patch("transformers.generation.utils:GenerationMixin", "generate")
def complete_the_arguments(generate: Function) -> Function:
    """`generate` keeps its streamer and stop strings from `decode`, and without it never syncs."""
    signature = inspect.signature(generate)

    @functools.wraps(generate)
    def wrapper(model: Any, *args: Any, **kwargs: Any) -> Any:
        custom, is_on_xla = kwargs.get("custom_generate"), model.device.type == "xla"
        if custom is decode and not is_on_xla:
            return generate(model, *args, **{**kwargs, "custom_generate": None})
        if not is_on_xla or custom not in (None, decode):
            return generate(model, *args, **kwargs)

        call = signature.bind(model, *args, **kwargs)
        named = call.arguments
        if custom is None:
            _advise()
            _add_criterion(named, _end_the_graph)
        elif named.get("assistant_model") is not None:
            raise NotImplementedError("torch_xla_triton.decode does not take assistant_model.")
        else:
            named["custom_generate"] = functools.partial(decode, streamer=named.get("streamer"))
            _add_stop_strings(model, named)
        return generate(*call.args, **call.kwargs)

    return wrapper


def _add_criterion(named: dict[str, Any], criterion: Function) -> None:
    from transformers import StoppingCriteriaList

    given = named.get("stopping_criteria") or ()
    named["stopping_criteria"] = StoppingCriteriaList([*given, criterion])


def _add_stop_strings(model: Any, named: dict[str, Any]) -> None:
    from transformers import StopStringCriteria

    options = named.get("kwargs", {})
    config = named.get("generation_config") or model.generation_config
    strings, tokenizer = options.get("stop_strings", config.stop_strings), options.get("tokenizer")
    if strings is not None and tokenizer is not None:
        _add_criterion(named, StopStringCriteria(tokenizer, strings))
        options["stop_strings"] = None
