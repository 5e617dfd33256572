"""transformers' `generate` keeps its streamer and tokenizer from a `custom_generate` function.

Without one it changes every shape with every token, and XLA compiles for each.
"""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

from torch_xla_triton.capture.decoding.function import decode


@functools.cache
def _advise() -> None:
    warnings.warn(
        "generate() compiles for every token on XLA. For one compilation, pass it"
        " custom_generate=torch_xla_triton.decode.",
        stacklevel=3,
    )


def complete_the_arguments(generate: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(generate)

    @functools.wraps(generate)
    def wrapper(model: Any, *args: Any, **kwargs: Any) -> Any:
        custom, is_on_xla = kwargs.get("custom_generate"), model.device.type == "xla"
        if custom is None and is_on_xla:
            _advise()
        if custom is not decode:
            return generate(model, *args, **kwargs)
        if not is_on_xla:
            return generate(model, *args, **{**kwargs, "custom_generate": None})

        call = signature.bind(model, *args, **kwargs)
        named = call.arguments
        if named.get("assistant_model") is not None:
            raise NotImplementedError("torch_xla_triton.decode does not take assistant_model.")
        named["custom_generate"] = functools.partial(decode, streamer=named.get("streamer"))
        _add_stop_strings(model, named)
        return generate(*call.args, **call.kwargs)

    return wrapper


def _add_stop_strings(model: Any, named: dict[str, Any]) -> None:
    from transformers import StoppingCriteriaList, StopStringCriteria

    options = named.get("kwargs", {})
    config = named.get("generation_config") or model.generation_config
    strings, tokenizer = options.get("stop_strings", config.stop_strings), options.get("tokenizer")
    if strings is not None and tokenizer is not None:
        criteria = [*(named.get("stopping_criteria") or ()), StopStringCriteria(tokenizer, strings)]
        named["stopping_criteria"], options["stop_strings"] = StoppingCriteriaList(criteria), None
