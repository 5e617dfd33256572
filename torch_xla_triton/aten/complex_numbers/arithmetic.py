"""Arithmetic, functions, comparisons, norms and products of complex numbers."""

import math
from typing import Any

import torch

from torch_xla_triton.aten.complex_numbers.parts import as_tensor, is_number, joined, parts
from torch_xla_triton.dispatch import Stage, kernels, override
from torch_xla_triton.dispatch.complex_numbers import formula, needs_no_formula
from torch_xla_triton.xla import instructions
from torch_xla_triton.xla.arrays import Array

Tensor = torch.Tensor

_OPCODES = {
    "exp": "exponential",
    "expm1": "exponential-minus-one",
    "log1p": "log-plus-one",
    "mul": "multiply",
    "div": "divide",
    "pow": "power",
}

needs_no_formula("addmv addr count_nonzero exp2 linalg_cross norm sinc")


def _common(left: Any, right: Any) -> list[Tensor]:
    dtype = torch.result_type(left, right)
    device = right.device if is_number(left) else left.device
    return list(torch.broadcast_tensors(*(as_tensor(x, dtype, device) for x in (left, right))))


def _apply(opcode: str, *operands: Tensor) -> Tensor:
    like = operands[0]
    return instructions.apply(opcode, list(operands), Array(tuple(like.shape), like.dtype))


@formula("exp expm1 log log1p sqrt tanh", with_name=True)
def _function(name: str, z: Tensor) -> Tensor:
    return _apply(_OPCODES.get(name, name), z)


@formula("mul.Scalar mul.Tensor div.Scalar div.Tensor pow.Scalar pow.Tensor_Tensor", with_name=True)
def _binary(name: str, left: Any, right: Any) -> Tensor:
    return _apply(_OPCODES[name.partition(".")[0]], *_common(left, right))


@formula("div.Tensor_mode div.Scalar_mode")
def _divide(left: Any, right: Any, rounding: str | None) -> Any:
    return NotImplemented if rounding else _binary("div", left, right)


@formula("add.Scalar add.Tensor sub.Scalar sub.Tensor rsub.Scalar rsub.Tensor", with_name=True)
def _add(name: str, left: Any, right: Any, alpha: complex) -> Any:
    if not torch.result_type(left, right).is_complex:  # Only `alpha` is, which is an error.
        return NotImplemented
    left, right = _common(right, left) if name.startswith("rsub") else _common(left, right)
    return _apply("subtract" if "sub" in name else "add", left, _scaled(right, alpha))


def _scaled(z: Tensor, factor: complex) -> Tensor:
    return z if factor == 1 else z * factor


@formula("addcmul addcdiv", with_name=True)
def _add_product(name: str, z: Tensor, left: Tensor, right: Tensor, factor: complex) -> Any:
    if not all(each.dtype == z.dtype for each in (left, right)) or not z.is_complex():
        return NotImplemented
    return z + _scaled(left * right if name == "addcmul" else left / right, factor)


@formula("lerp.Scalar lerp.Tensor")
def _interpolate(start: Tensor, end: Tensor, weight: Any) -> Any:
    """From the nearer end, which a weight of 0 or 1 then gives exactly."""
    if not start.is_complex() or end.dtype != start.dtype:
        return NotImplemented
    weight, gap = as_tensor(weight, start.dtype, start.device), end - start
    return torch.where(weight.abs() < 0.5, start + weight * gap, end - gap * (1 - weight))


@formula("pow.Tensor_Scalar")
def _power(z: Tensor, exponent: complex) -> Tensor:
    """CUDA too spares these exponents the logarithm."""
    if exponent in (-2, -1, -0.5) and z.is_complex():
        return _power(z, -exponent).reciprocal()
    if exponent == 0.5 and z.is_complex():
        return z.sqrt()
    if exponent in (0, 1, 2, 3) and z.is_complex():
        count = int(exponent.real)
        return math.prod([z] * (count - 1), start=z.clone()) if count else torch.ones_like(z)
    return _binary("pow", z, exponent)


def _cosh(z: Tensor) -> Tensor:
    x, y = parts(z)
    return joined(x.cosh() * y.cos(), x.sinh() * y.sin())


def _sinh(z: Tensor) -> Tensor:
    x, y = parts(z)
    return joined(x.sinh() * y.cos(), x.cosh() * y.sin())


def _turned(z: Tensor, quarters: int) -> Tensor:
    """Times i or -i, with no product that would make a NaN of an infinity."""
    x, y = parts(z)
    return joined(-y, x) if quarters == 1 else joined(y, -x)


def _divided(z: Tensor, divisor: Any) -> Tensor:
    """By a real number."""
    return joined(*(part / divisor for part in parts(z)))


@formula("abs")
def _abs(z: Tensor) -> Tensor:
    return instructions.apply("abs", [z], Array(tuple(z.shape), z.dtype.to_real()))


@formula("sgn")
def _direction(z: Tensor) -> Tensor:
    size = _abs(z)
    return _divided(z, size.masked_fill(size == 0, 1))


@formula("_conj_physical")
def _conjugate(z: Tensor) -> Tensor:
    x, y = parts(z)
    return joined(x, -y)


@formula("eq.Scalar eq.Tensor")
def _are_equal(left: Any, right: Any) -> Tensor:
    real, imaginary = map(torch.eq, *map(parts, _common(left, right)))
    return real & imaginary


formula("cosh")(_cosh)
formula("sinh")(_sinh)
formula("cos")(lambda z: _cosh(_turned(z, 1)))
formula("sin")(lambda z: _turned(_sinh(_turned(z, 1)), -1))
formula("tan")(lambda z: _turned(_turned(z, 1).tanh(), -1))
formula("log2")(lambda z: _divided(z.log(), math.log(2)))
formula("log10")(lambda z: _divided(z.log(), math.log(10)))
formula("reciprocal")(lambda z: _binary("div", 1, z))
formula("rsqrt")(lambda z: z.sqrt().reciprocal())
formula("sigmoid")(lambda z: (1 + (-z).exp()).reciprocal())
formula("sigmoid_backward")(lambda gradient, y: gradient * _conjugate(y * (1 - y)))
formula("tanh_backward")(lambda gradient, y: gradient * _conjugate(1 - y * y))
formula("ne.Scalar ne.Tensor")(lambda left, right: ~_are_equal(left, right))
formula("isnan")(lambda z: torch.logical_or(*map(torch.isnan, parts(z))))
formula("isinf")(lambda z: torch.logical_or(*map(torch.isinf, parts(z))))
formula("nan_to_num")(lambda z, *values: joined(*(x.nan_to_num(*values) for x in parts(z))))


@override("angle", Stage.IMPLEMENT, complex="always")
def _angle(z: Tensor) -> Tensor:
    """torch_xla would run it on the CPU."""
    if z.is_complex():
        return torch.atan2(*reversed(parts(z)))
    x = z if z.is_floating_point() else z.to(torch.get_default_dtype())
    return torch.where(x.isnan(), x, (x < 0).to(x.dtype) * math.pi)


@formula("all all.dim any any.dim logical_and logical_not logical_or logical_xor", with_name=True)
def _logic(name: str, *args: Any) -> Tensor:
    return kernels.find(name)(*(each != 0 if torch.is_tensor(each) else each for each in args))


@formula("linalg_vector_norm")
def _norm(z: Tensor, order: float, dim: Any, keepdim: bool, dtype: torch.dtype | None) -> Any:
    if not z.is_complex() or type(order) is complex or dtype not in (None, z.dtype, torch.cdouble):
        return NotImplemented
    return torch.linalg.vector_norm(z.to(dtype or z.dtype).abs(), order, dim, keepdim)


@formula("prod prod.dim_int")
def _product_along(z: Tensor, *args: Any) -> Any:
    """Halves are multiplied until one element is left."""
    *along, dtype = args
    if not (dtype or z.dtype).is_complex:
        return NotImplemented
    dim, keepdim = along or (0, False)
    factors = torch.atleast_1d(z if along else z.flatten()).to(dtype or z.dtype).movedim(dim, 0)
    while len(factors) > 1:
        first, second, rest = factors.split([len(factors) // 2] * 2 + [len(factors) % 2])
        factors = torch.cat([first * second, rest])
    result = factors[0].clone() if len(factors) else factors.new_ones(factors.shape[1:])
    return result.unsqueeze(dim) if keepdim and z.dim() else result


@formula("cumprod")
def _running_product(z: Tensor, dim: int, dtype: torch.dtype | None) -> Any:
    """Each round doubles the number of factors in every element."""
    if not (dtype or z.dtype).is_complex:
        return NotImplemented
    result, span = torch.atleast_1d(z).to(dtype or z.dtype).movedim(dim, 0), 1
    while span < len(result):
        result, span = torch.cat([result[:span], result[span:] * result[:-span]]), 2 * span
    return result.movedim(0, dim).reshape(z.shape).clone()


@formula("var.correction std.correction", with_name=True)
def _spread(name: str, z: Tensor, dim: Any, correction: Any, keepdim: bool) -> Tensor:
    x, y = (part.var(dim, correction=correction, keepdim=keepdim) for part in parts(z))
    return x + y if name.startswith("var") else (x + y).sqrt()


# The numbers of dimensions of each product's factors.
_RANKS = {"dot": (1, 1), "vdot": (1, 1), "mv": (2, 1), "mm": (2, 2), "bmm": (3, 3)}


@formula(" ".join(_RANKS), with_name=True)
def _product(name: str, left: Tensor, right: Tensor) -> Any:
    """Factors that do not fit are left to the CPU, for its error."""
    if (left.dim(), right.dim()) != _RANKS[name] or left.dtype != right.dtype:
        return NotImplemented
    rows = torch.atleast_2d(_conjugate(left) if name == "vdot" else left)
    columns = right[:, None] if right.dim() == 1 else right
    if rows.shape[:-2] != columns.shape[:-2] or rows.shape[-1] != columns.shape[-2]:
        return NotImplemented
    result = Array((*rows.shape[:-1], columns.shape[-1]), left.dtype)
    product = instructions.apply("dot", [rows, columns], result)
    return product.view(left.shape[:-1]) if right.dim() == 1 else product


@formula("addmm baddbmm", with_name=True)
def _added_product(name: str, bias: Tensor, left: Tensor, right: Tensor, *factors: complex) -> Any:
    if not bias.is_complex() or bias.dtype != left.dtype:
        return NotImplemented
    beta, alpha = factors
    product = _scaled((torch.mm if name == "addmm" else torch.bmm)(left, right), alpha)
    return torch.add(product, bias.expand_as(product), alpha=beta) if beta else product
