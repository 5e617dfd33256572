"""TRL's trainers that generate, whose prompts and completions have new lengths in every step.

Their `pad_to_multiple_of="auto"` pads on Trainium and on an H100, for which a new shape is costly
too. It does not know XLA.
"""

import functools
from typing import Any

from torch_xla_triton.patching import Function, patch

# What "auto" means on those devices.
_MULTIPLE = 128


@patch("trl.trainer.grpo_config:GRPOConfig", "__post_init__")
@patch("trl.trainer.rloo_config:RLOOConfig", "__post_init__")
def remember_automatic_padding(post_init: Function) -> Function:
    """TRL replaces "auto" with None, which could not be told from a wish for no padding."""

    @functools.wraps(post_init)
    def wrapper(config: Any, *args: Any) -> None:
        is_automatic = getattr(config, "pad_to_multiple_of", None) == "auto"
        post_init(config, *args)
        if is_automatic and config.device.type == "xla":
            config._may_pad_for_xla = True

    return wrapper


@patch("trl.trainer.grpo_trainer:GRPOTrainer", "__init__")
@patch("trl.trainer.rloo_trainer:RLOOTrainer", "__init__")
def pad_to_few_lengths(initialize: Function) -> Function:
    """Each new length of a prompt or a completion would compile the training step again."""

    @functools.wraps(initialize)
    def wrapper(trainer: Any, *args: Any, **kwargs: Any) -> None:
        initialize(trainer, *args, **kwargs)
        may_pad = getattr(trainer.args, "_may_pad_for_xla", False)
        if may_pad and trainer.pad_to_multiple_of is None and _ignores_padding(trainer.model):
            trainer.pad_to_multiple_of = _MULTIPLE

    return wrapper


def _ignores_padding(model: Any) -> bool:
    """TRL pads prompts on the left and passes no positions, so every token's position moves.

    Only rotary embeddings are indifferent to that, and only those that do not scale by the length.
    """
    rope = getattr(model.config.get_text_config(), "rope_parameters", None)
    return bool(rope) and not any(kind in str(rope) for kind in ("dynamic", "longrope"))
