"""Medians and modes, which torch_xla would run on the CPU."""

import torch

from torch_xla_triton.dispatch import Stage, declare, override
from torch_xla_triton.nodes import as_node
from torch_xla_triton.xla import xlac

Tensor = torch.Tensor

declare("median mode nanmedian", layout="row_major")


def _middle(ordered: Tensor, skips_nan: bool) -> Tensor:
    """Of each sorted row, which has its NaNs last. Unless they are skipped, the first one wins."""
    length, numbers = ordered.shape[-1], (~ordered.isnan()).sum(-1, keepdim=True)
    if skips_nan:
        return (numbers.masked_fill(numbers == 0, length) - 1) >> 1
    return numbers.masked_fill(numbers == length, (length - 1) // 2)


def _most_common(ordered: Tensor) -> Tensor:
    """The end of the first of each sorted row's longest runs."""
    positions = xlac.iota(ordered.shape[-1:], ordered)
    starts = torch.where(ordered != ordered.roll(1, -1), positions, 0).cummax(-1).values
    return (positions - starts).argmax(-1, keepdim=True)


@override("median.dim nanmedian.dim mode", Stage.IMPLEMENT, cause=__doc__, with_name=True)
@as_node
def _along(name: str, tensor: Tensor, dim: int = -1, keepdim: bool = False) -> list[Tensor]:
    if tensor.dtype is torch.bool and name != "mode":
        raise NotImplementedError("median is not implemented for torch.bool.")
    if not tensor.dim():
        return [each.view(()) for each in _along(name, tensor[None], dim, True)]
    if not tensor.size(dim):
        raise IndexError(f"{name}(): Expected reduction dim {dim} to have non-zero size.")
    rows = tensor.movedim(dim, -1)
    ordered, order = rows.sort(dim=-1, stable=True)
    place = _most_common(ordered) if name == "mode" else _middle(ordered, "nan" in name)
    place = order.gather(-1, place)
    results = rows.gather(-1, place), place
    return [each.movedim(-1, dim) if keepdim else each[..., 0] for each in results]


@override("median nanmedian", Stage.IMPLEMENT, cause=__doc__, with_name=True)
@as_node
def _of_all(name: str, tensor: Tensor) -> Tensor:
    if not tensor.numel():
        return torch.tensor(torch.nan, device="cpu").to(tensor.dtype).to(tensor.device)
    return _along(f"{name}.dim", tensor.flatten())[0]
