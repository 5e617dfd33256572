"""In inference mode, a view of an XLA tensor that was made outside it fails, and so does `linear`.

Such a view must be a normal tensor, since it shares its base's version counter. PyTorch 2.9's
functionalization makes a new tensor for it, which in that mode is an inference tensor.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_xla_triton.tensors import storage
from torch_xla_triton.tracing import dispatch

_VIEWS = (
    *("_conj", "_neg_view", "_reshape_alias", "alias", "as_strided", "detach", "diagonal"),
    *("expand", "permute", "select.int", "slice.Tensor", "split.Tensor", "split_with_sizes"),
    *("squeeze", "squeeze.dim", "squeeze.dims", "t", "transpose.int", "unbind.int", "unfold"),
    *("unsqueeze", "view", "view.dtype", "view_as_complex", "view_as_real"),
)


def _view(kernel: Callable[..., Any], tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if (
        not torch.is_inference_mode_enabled()
        or tensor.is_inference()
        or not storage.is_on_xla(tensor)
    ):
        return kernel(tensor, *args, **kwargs)
    with torch.inference_mode(False), torch._C._AutoDispatchBelowADInplaceOrView():
        return kernel(tensor, *args, **kwargs)


@functools.cache
def _install() -> None:
    for name in _VIEWS:
        dispatch.wrap(name, "Functionalize", _view)


def repair_on_entry(enter: Callable[..., None]) -> Callable[..., None]:
    """Wraps `inference_mode.__enter__`. The repair slows every view, so it waits until needed."""

    @functools.wraps(enter)
    def wrapper(self: Any) -> None:
        if self.mode:
            _install()
        enter(self)

    return wrapper
