"""Ready-made layers, which a declaration asks for by keyword."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypedDict

from torch_xla_triton import _tensors
from torch_xla_triton._tensors import Cast, Promotion, Rule, Step
from torch_xla_triton.dispatch import autocast, kernels, registry, shape_checks, widening
from torch_xla_triton.dispatch.complex_numbers import Complex
from torch_xla_triton.dispatch.stages import Stage
from torch_xla_triton.patching import Origin


class Rules(TypedDict, total=False):
    # What autocast does to the arguments on CUDA.
    autocast: Cast
    # The strides of the results on CUDA. See Note [Layouts]. A name with no overload covers all.
    layout: Rule
    # The arguments that decide the layout, where the rule's usual choice is not CUDA's.
    layout_from: tuple[str, ...]
    # What kind of step the operator is in a formula. See Note [Known values].
    known: Step
    # When complex numbers stay on XLA. A name with no overload covers all.
    complex: Complex
    # The first argument may have no dimensions. The results take the shape of the named argument.
    scalars: str
    # How operands of different dtypes come to a common one.
    promote: Promotion
    # PyTorch's meta kernel checks the arguments first.
    check: bool
    # 16-bit floats are computed in float32.
    widen: bool


# The arguments that take part in a promotion.
_OPERANDS = "self other exponent min max tensor1 tensor2 target end weight"


def _promote(name: str, promotion: Promotion) -> None:
    """torch_xla leaves operands of mixed types to XLA's rules, which are not PyTorch's.

    A float32 would be compared with a Python number in float64, so that `x == 0.1` is never true.
    `maximum` of uint8 and int8 would have the wrong dtype, and `sin` of a bool would fail.
    """
    arguments = kernels.argument_names(name)
    operands = [i for i, each in enumerate(arguments) if each in _OPERANDS.split()]
    _tensors.promote_operands(name, promotion, operands)


def _take_scalars(name: str, shaped_like: str) -> None:
    """torch_xla refuses to reduce or index a tensor with no dimensions, which PyTorch allows."""
    _tensors.take_scalars(name, kernels.argument_names(name).index(shaped_like))


def _follow_on_host(name: str, step: Step) -> None:
    """The host can compute this too, so a read need not wait. See Note [Known values]."""
    _tensors.follow_on_host(name, step)


def _check(name: str, _: bool) -> None:
    """torch_xla takes any shape and setting unchecked, and may then end the process."""
    kernels.wrap(name, "XLA", functools.partial(shape_checks.check, name))


def _widen(name: str, _: bool) -> None:
    """torch_xla computes with 16-bit floats in 16 bits, where CUDA's kernel uses float32."""
    kernels.wrap(name, "XLA", widening.in_float32)


_INSTALLERS: dict[str, tuple[Stage, Callable[[str, Any], None]]] = {
    "autocast": (Stage.AUTOCAST, autocast.install),
    "known": (Stage.KNOWN_VALUES, _follow_on_host),
    "scalars": (Stage.SCALARS, _take_scalars),
    "promote": (Stage.PROMOTE, _promote),
    "check": (Stage.CHECK, _check),
    "widen": (Stage.WIDEN, _widen),
}


def add_rules(names: Sequence[str], origin: Origin, rules: Rules) -> None:
    for keyword, value in rules.items():
        install: Any = None
        if keyword in _INSTALLERS:
            stage, installer = _INSTALLERS[keyword]
            install = functools.partial(_with_value, installer, value)
            cause = Origin.of_caller(installer, None).cause
        elif keyword == "layout":
            stage, cause = Stage.LAYOUT, "Gives the results the strides that they have on CUDA."
        elif keyword == "complex":
            stage, cause = Stage.COMPLEX, "torch_xla is wrong for some complex numbers here."
        elif keyword == "layout_from":
            continue
        else:
            raise TypeError(f"{origin}: there is no rule {keyword!r}.")
        described = origin._replace(cause=f"{keyword}={getattr(value, 'name', value)}: {cause}")
        if keyword == "layout":
            value = value, rules.get("layout_from")
        for name in names:
            registry.add(name, stage, registry.Declaration(described, install, value))


def _with_value(installer: Callable[[str, Any], None], value: Any, name: str) -> None:
    installer(name, value)
