"""`torch.cuda.FloatTensor` and its relatives, which older scripts use. See Note [As CUDA]."""

from typing import Any

import torch

_KINDS = "BFloat16 Bool Byte Char Double Float Half Int Long Short"


class TensorType(type):
    dtype: torch.dtype
    is_cuda = True

    def __call__(cls, *args: Any, device: Any = None) -> torch.Tensor:
        given = args[0] if args and torch.is_tensor(args[0]) else None
        made = getattr(torch, cls.__name__)(*args) if given is None else given
        return made.to("xla" if device is None else device, cls.dtype)

    def __instancecheck__(cls, value: Any) -> bool:
        return torch.is_tensor(value) and value.device.type == "xla" and value.dtype == cls.dtype


BY_NAME = {
    name: TensorType(name, (), {"dtype": getattr(torch, name).dtype})
    for name in (f"{kind}Tensor" for kind in _KINDS.split())
}


def named(given: Any) -> TensorType | None:
    """The type that an argument of `Tensor.type` stands for, if it is one of these."""
    if isinstance(given, str) and given.startswith("torch.cuda."):
        return BY_NAME.get(given.removeprefix("torch.cuda."))
    return given if isinstance(given, TensorType) else None
