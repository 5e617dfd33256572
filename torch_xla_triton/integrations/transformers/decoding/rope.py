"""Dynamic RoPE and LongRoPE, which read the positions on the host in every call.

Within the length that a model was trained for, they change nothing. So there a recording skips the
check, and past that length the step is traced for each token.
"""

import contextlib
import inspect
import types
from collections.abc import Iterable, Iterator
from typing import Any


def _kinds(module: Any) -> dict[str | None, str]:
    """The changing kinds of a rotary embedding of transformers, by the type of layer."""
    kind = vars(module).get("rope_type")
    if not kind or "forward" in vars(module) or not module.__module__.startswith("transformers."):
        return {}
    kinds = kind if isinstance(kind, dict) else {None: kind}
    return {layer: k for layer, k in kinds.items() if "dynamic" in k or k == "longrope"}


def changing(modules: Iterable[Any]) -> list[Any]:
    return [module for module in modules if _kinds(module)]


def steady_length(ropes: Iterable[Any]) -> int:
    """How many positions leave them as they are."""
    lengths = [1 << 40]
    for module in ropes:
        for layer, kind in _kinds(module).items():
            if kind == "longrope":
                parameters = module.config.rope_parameters
                parameters = parameters[layer] if layer else parameters
                lengths.append(parameters["original_max_position_embeddings"])
                continue
            # It has a tensor here while a longer text has left its frequencies changed.
            length = getattr(module, f"{layer}_max_seq_len_cached", module.max_seq_len_cached)
            lengths.append(length if isinstance(length, int) else 0)
    return min(lengths)


@contextlib.contextmanager
def held_steady(ropes: Iterable[Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module in ropes:
            for layer, kind in _kinds(module).items():
                if kind == "longrope":
                    prefix = f"{layer}_" if layer else ""
                    name = f"{prefix}inv_freq"
                    stack.callback(setattr, module, name, getattr(module, name))
                    setattr(module, name, getattr(module, f"{prefix}original_inv_freq"))
            module.forward = types.MethodType(inspect.unwrap(type(module).forward), module)
            stack.callback(delattr, module, "forward")
        yield
