"""Which models and calls can run at fixed shapes, and the warning for those that cannot."""

import warnings
import weakref
from typing import Any

import torch
import torch_xla

_ATTENTIONS = (None, "eager", "sdpa", "torch_xla_triton")
# These do not declare that they work with a static cache, but give the same logits with ours.
_ALSO_FIT = """
    aria aria_text audioflamingo3 aya_vision bert bert-generation camembert cohere2_vision ctrl
    data2vec-text electra ernie falcon_h1 falcon_mamba fuyu glmasr idefics2 idefics3 jetmoe lfm2_vl
    longt5 m2m_100 mamba moshi mpt mvp nllb-moe paligemma plbart qwen2_audio roberta smolvlm
    switch_transformers trocr video_llama_3 xglm xlm-roberta zamba2
""".split()  # noqa: SIM905
# These give other logits if the cache has empty slots.
_UNFIT = ("fsmt", "git", "gpt_neo", "prophetnet")
# The blocks of their attention, or the capacity of their experts, depend on the input's sizes.
# The last may have any encoder.
NEED_TRUE_SIZES = (
    *("bigbird_pegasus", "longt5", "nllb-moe", "pegasus_x", "switch_transformers"),
    "encoder-decoder",
)

_told: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()


def warn(model: Any, cause: str, compiles: bool = True) -> None:
    """Once for each model and cause."""
    told = _told.setdefault(model, set())
    if cause not in told and len(told) < 32:
        told.add(cause)
        action = "compiles" if compiles else "traces the model again"
        warnings.warn(
            f"generate() of {type(model).__name__} {action} for every token on XLA, which is slow,"
            f" because {cause}.",
            stacklevel=2,
        )


class Disguised:
    """An object as transformers is to see it: with some attributes replaced."""

    def __init__(self, real: Any, **replacements: Any) -> None:
        vars(self).update({"_real": real, "_call": real} | replacements)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)


def is_data(value: Any) -> bool:
    """Whether an argument of a model may differ from row to row."""
    is_empty = isinstance(value, dict | list | tuple) and not value
    return not (is_empty or value is None or isinstance(value, int | float | str))


def pad_token(model: Any) -> int:
    config = model.config.get_text_config(decoder=True)
    token, size = (getattr(config, name, None) for name in ("pad_token_id", "vocab_size"))
    return token if isinstance(token, int) and 0 <= token < (size or 0) else 0


def is_overridden(model: Any, *methods: str) -> bool:
    from transformers import GenerationMixin

    return any(getattr(type(model), m) is not getattr(GenerationMixin, m) for m in methods)


def _fits(model: Any) -> bool:
    kind = model.config.model_type
    if kind.endswith("encoder-decoder"):
        return _fits(model.decoder)
    return kind not in _UNFIT and (model._can_compile_fullgraph or kind in _ALSO_FIT)


def models_obstacle(model: Any, is_vouched: bool) -> str | None:
    attention = model.config.get_text_config(decoder=True)._attn_implementation
    if torch_xla.runtime.is_spmd():
        return "it runs under SPMD"
    if len(set(map(str, getattr(model, "hf_device_map", {}).values()))) > 1:
        return "its layers are on several devices"
    if is_overridden(model, "_sample", "_beam_search", "_update_model_kwargs_for_generation"):
        return "it has a decoding loop of its own"
    if not model._supports_default_dynamic_cache() or hasattr(model, "_reorder_cache"):
        return "it has a kind of cache of its own"
    if attention not in _ATTENTIONS:
        return f'its attention is "{attention}"'
    if not (_fits(model) or (is_vouched and model.config.model_type not in _UNFIT)):
        return "it is not known to give the same logits with a cache of fixed size"
    return None


def calls_obstacle(config: Any, tokens: torch.Tensor, options: dict[str, Any]) -> str | None:
    """`options` are those of a search, and the model's arguments."""
    mode = config.get_generation_mode(options.get("assistant_model")).value
    if mode not in ("greedy_search", "sample", "beam_search", "beam_sample"):
        return f"it uses {mode.replace('_', ' ')}"
    if config.is_assistant:
        return "it assists another model"
    if options.get("synced_gpus"):
        return "synced_gpus is set"
    if config.return_dict_in_generate and config.output_attentions:
        return "output_attentions is set"
    return None if tokens.dim() == 2 else "it has several tokens in each position"
