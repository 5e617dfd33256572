"""Which releases of transformers work on XLA, and what differs between them.

An older release must still import, and run on other devices. So code here imports transformers'
names only after `require`.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch

OLDEST = "5.17"
# 5.24 has renamed the others to the first. Models from the hub keep the old names.
CACHE_NAMES = ("cache", "past_key_values", "cache_params")


@torch.compiler.assume_constant_result
def is_at_least(release: str) -> bool:
    import transformers
    from packaging.version import Version  # transformers depends on it.

    return Version(transformers.__version__).release >= Version(release).release


def require(feature: str) -> None:
    import transformers

    if not is_at_least(OLDEST):
        raise RuntimeError(
            f"{feature} needs transformers {OLDEST} or later, but {transformers.__version__} is"
            f' installed. Upgrade it: pip install "transformers>={OLDEST}"'
        )


def cache_argument(function: Callable[..., Any]) -> str | None:
    """The name under which a model's `forward` takes its cache."""
    parameters = inspect.signature(function).parameters
    return next((name for name in CACHE_NAMES if name in parameters), None)
