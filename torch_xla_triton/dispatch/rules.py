"""Ready-made layers, which a declaration asks for by keyword."""

import functools
from collections.abc import Sequence
from typing import Any, Literal, TypedDict

from torch_xla_triton import _tensors
from torch_xla_triton._tensors import Cast, Promotion, Rule, Step
from torch_xla_triton.dispatch import autocast, kernels, registry, shape_checks, widening
from torch_xla_triton.dispatch.stages import Stage
from torch_xla_triton.patching import Origin


class Rules(TypedDict, total=False):
    """Each text is the name of a member of an enum in _tensors.pyi, which describes them."""

    # What autocast does to the arguments on CUDA. A `Cast`.
    autocast: str
    # The strides of the results on CUDA. A `Rule`. A name with no overload covers all.
    layout: str
    # The arguments that decide the layout, where the rule's usual choice is not CUDA's.
    layout_from: tuple[str, ...]
    # What kind of `Step` the operator is in a formula. See Note [Known values].
    known: str
    # When complex numbers stay on XLA. A name with no overload covers all.
    complex: Literal["always", "single_precision", "never"]
    # The first argument may have no dimensions. The results take the shape of the named argument.
    scalars: str
    # How operands of different dtypes come to a common one. A `Promotion`.
    promote: str
    # PyTorch's meta kernel checks the arguments first.
    check: bool
    # 16-bit floats are computed in float32.
    widen: bool


# The arguments that take part in a promotion.
_OPERANDS = "self other exponent min max tensor1 tensor2 target end weight"


def _promote(promotion: Promotion, name: str) -> None:
    """torch_xla leaves operands of mixed types to XLA's rules, which are not PyTorch's.

    A float32 would be compared with a Python number in float64, so that `x == 0.1` is never true.
    `maximum` of uint8 and int8 would have the wrong dtype, and `sin` of a bool would fail.
    """
    arguments = kernels.argument_names(name)
    operands = [i for i, each in enumerate(arguments) if each in _OPERANDS.split()]
    _tensors.promote_operands(name, promotion, operands)


def _take_scalars(shaped_like: str, name: str) -> None:
    """torch_xla refuses to reduce or index a tensor with no dimensions, which PyTorch allows."""
    _tensors.take_scalars(name, kernels.argument_names(name).index(shaped_like))


def _follow_on_host(step: Step, name: str) -> None:
    """The host can compute this too, so a read need not wait. See Note [Known values]."""
    _tensors.follow_on_host(name, step)


def _check(_: bool, name: str) -> None:
    """torch_xla takes any shape and setting unchecked, and may then end the process."""
    kernels.wrap(name, "XLA", functools.partial(shape_checks.check, name))


def _widen(_: bool, name: str) -> None:
    """torch_xla computes with 16-bit floats in 16 bits, where CUDA's kernel uses float32."""
    kernels.wrap(name, "XLA", widening.in_float32)


# Each keyword's stage, and its installer or else its cause. The stage's sweep installs the latter.
_KEYWORDS: dict[str, tuple[Stage, Any]] = {
    "autocast": (Stage.AUTOCAST, autocast.install),
    "layout": (Stage.LAYOUT, "Gives the results the strides that they have on CUDA."),
    "known": (Stage.KNOWN_VALUES, _follow_on_host),
    "complex": (Stage.COMPLEX, "torch_xla is wrong for some complex numbers here."),
    "scalars": (Stage.SCALARS, _take_scalars),
    "promote": (Stage.PROMOTE, _promote),
    "check": (Stage.CHECK, _check),
    "widen": (Stage.WIDEN, _widen),
}
_ENUMS = {"autocast": Cast, "layout": Rule, "known": Step, "promote": Promotion}


def add_rules(names: Sequence[str], origin: Origin, rules: Rules) -> None:
    given: dict[str, Any] = dict(rules)
    deciding = given.pop("layout_from", None)
    for keyword, text in given.items():
        if keyword not in _KEYWORDS:
            raise TypeError(f"{origin}: there is no rule {keyword!r}.")
        stage, installer = _KEYWORDS[keyword]
        value = getattr(_ENUMS[keyword], text.upper()) if keyword in _ENUMS else text
        if isinstance(installer, str):
            cause, install = installer, None
        else:
            cause, install = (
                Origin.of_caller(installer, None).cause,
                functools.partial(installer, value),
            )
        described = origin._replace(cause=f"{keyword}={text!r}: {cause}")
        value = (value, deciding) if keyword == "layout" else value
        for name in names:
            registry.add(name, stage, registry.Declaration(described, install, value))
