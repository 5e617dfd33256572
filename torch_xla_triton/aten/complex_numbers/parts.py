"""The two parts of a complex number, and the operators that treat both alike."""

import functools
from typing import Any

import torch
from torch.utils._pytree import tree_map

from torch_xla_triton.dispatch import Stage, kernels, override
from torch_xla_triton.dispatch.complex_numbers import formula, needs_no_formula
from torch_xla_triton.tensors.storage import is_on_xla
from torch_xla_triton.xla import instructions
from torch_xla_triton.xla.arrays import Array

# The arguments whose elements reach the result. The others are positions, masks and settings.
_DATA = ("self", "tensors", "other", "src", "source", "values", "value", "grad_output")

needs_no_formula(
    """block_diag col2im diag_embed diagonal_backward im2col pixel_shuffle pixel_unshuffle
    select_backward slice_backward trace ones_like zeros_like full_like empty_like new_empty_strided
    lift_fresh_copy channel_shuffle _chunk_cat masked_scatter_backward"""
)


def parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """XLA cancels this against `joined`, so formulas in a row are fused as real ones are."""
    result = Array(tuple(tensor.shape), tensor.dtype.to_real())
    real, imaginary = (instructions.apply(part, [tensor], result) for part in ("real", "imag"))
    return real, imaginary


def joined(real: torch.Tensor, imaginary: torch.Tensor) -> torch.Tensor:
    result = Array(tuple(real.shape), real.dtype.to_complex())
    return instructions.apply("complex", [real, imaginary], result)


def is_number(value: Any) -> bool:
    return not torch.is_tensor(value) or (value.is_cpu and not value.dim())


def as_tensor(value: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """torch_xla cannot build a complex number into a graph, so it gets the two parts."""
    if not is_number(value):
        return value.to(dtype)
    # The CPU rounds it, since `full` refuses a number that overflows.
    number = torch.tensor(complex(value), dtype=torch.complex128, device="cpu").to(dtype).item()
    options: dict[str, Any] = {"dtype": dtype.to_real(), "device": device}
    return joined(torch.full((), number.real, **options), torch.full((), number.imag, **options))


@override("complex", Stage.IMPLEMENT, layout="pointwise", complex="always")
def _complex(real: torch.Tensor, imaginary: torch.Tensor) -> torch.Tensor:
    """PyTorch's kernel for all devices calls a variant that would run on the CPU."""
    if real.dtype not in (torch.float32, torch.float64) or imaginary.dtype != real.dtype:
        raise RuntimeError(
            "Expected both inputs to be Float or Double tensors of one dtype, but got"
            f" {real.dtype} and {imaginary.dtype}"
        )
    return joined(*torch.broadcast_tensors(real, imaginary))


@override("polar", Stage.IMPLEMENT, layout="pointwise", complex="always")
def _polar(size: torch.Tensor, angle: torch.Tensor) -> torch.Tensor:
    """PyTorch's kernel for all devices calls a variant that would run on the CPU."""
    size, angle = parts(_complex(size, angle))  # This checks the dtypes.
    return joined(size * angle.cos(), size * angle.sin())


@formula("full")
def _full(size: list[int], value: complex, dtype: Any, _: Any, device: Any, *rest: Any) -> Any:
    if dtype is None or not dtype.is_complex:
        return NotImplemented
    return as_tensor(value, dtype, device).expand(size).clone()


@formula("eye eye.m")
def _eye(*arguments: Any) -> torch.Tensor:
    *sizes, dtype, _, device, _ = arguments
    return torch.eye(*sizes, dtype=dtype.to_real(), device=device).to(dtype)


def _on_each_part(name: str, arguments: dict[str, Any], dtype: torch.dtype) -> torch.Tensor:
    def part(value: Any, index: int) -> Any:
        if torch.is_tensor(value):
            return parts(value.to(dtype))[index] if is_on_xla(value) else part(value.item(), index)
        return (value.real, value.imag)[index]

    operator, data = kernels.find(name), {key: arguments[key] for key in _DATA if key in arguments}
    if arguments.get("dtype"):
        arguments["dtype"] = dtype.to_real()
    real, imaginary = (
        operator(**arguments | tree_map(functools.partial(part, index=index), data))
        for index in range(2)
    )
    return joined(real, imaginary)


@formula(
    """constant_pad_nd cumsum fill_.Scalar fill_.Tensor flip gather
    index.Tensor index_add index_copy index_fill.int_Scalar index_fill.int_Tensor index_put
    index_put_ _index_put_impl _index_put_impl_ index_select masked_fill.Scalar masked_fill.Tensor
    masked_scatter mean mean.dim neg put put_ reflection_pad1d reflection_pad1d_backward
    reflection_pad2d reflection_pad2d_backward reflection_pad3d reflection_pad3d_backward repeat
    replication_pad1d replication_pad1d_backward replication_pad2d replication_pad2d_backward
    replication_pad3d replication_pad3d_backward roll scatter.src scatter.value scatter_add sum
    sum.dim_IntList take tril triu _unsafe_index.Tensor _unsafe_index_put""",
    with_name=True,
)
def _part_by_part(name: str, first: torch.Tensor, *args: Any) -> Any:
    """Calls that mix dtypes are left to the CPU, which refuses most of them."""
    arguments: dict[str, Any] = dict(zip(kernels.argument_names(name), (first, *args), strict=True))
    dtype = arguments.get("dtype") or first.dtype
    others = (arguments.get(key) for key in ("src", "source", "values"))
    fit = all(each.dtype == dtype and is_on_xla(each) for each in others if torch.is_tensor(each))
    if (
        not (dtype.is_complex and is_on_xla(first) and fit)
        or type(arguments.get("alpha")) is complex
    ):
        return NotImplemented
    return _on_each_part(name, arguments, dtype)


@formula("cat stack", with_name=True)
def _join(name: str, tensors: list[torch.Tensor], dim: int) -> Any:
    if not all(is_on_xla(tensor) for tensor in tensors):
        return NotImplemented
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    return _on_each_part(name, {"tensors": tensors, "dim": dim}, dtype)


@formula("where.self")
def _where(condition: torch.Tensor, *choices: Any) -> torch.Tensor:
    dtype = torch.result_type(*choices)
    device = next(each.device for each in (condition, *choices) if not is_number(each))
    (a, b), (c, d) = (parts(as_tensor(choice, dtype, device)) for choice in choices)
    return joined(torch.where(condition, a, c), torch.where(condition, b, d))
