"""The four ways to declare an operator's layers. Each also takes the keywords of rules.py."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, Unpack

from torch_xla_triton.dispatch import kernels, registry, subclasses
from torch_xla_triton.dispatch.registry import Declaration
from torch_xla_triton.dispatch.rules import Rules, add_rules
from torch_xla_triton.dispatch.stages import Stage
from torch_xla_triton.patching import Origin

T = TypeVar("T")

# The dispatch key of each stage whose functions take the next layer as their first argument.
_WRAPPING = {
    Stage.GRADIENT: "AutogradXLA",
    Stage.ALIASES: "Functionalize",
    Stage.CUDA_COPIES: "XLA",
    Stage.REPAIR: "XLA",
    Stage.ACCELERATE: "XLA",
}


def declare(names: str, **rules: Unpack[Rules]) -> None:
    """For operators that need only ready-made layers."""
    add_rules(names.split(), Origin.of_caller(None, ""), rules)


def override(
    names: str,
    stage: Stage,
    *,
    cause: str | None = None,
    with_name: bool = False,
    bare: bool = False,
    gradient_in_format: bool = False,
    **rules: Unpack[Rules],
) -> Callable[[T], T]:
    """Makes the decorated function a layer. stages.py says which arguments it gets.

    Args:
        cause: Why the layer is needed, if the function's docstring does not say.
        with_name: The operator's name comes before the function's other arguments.
        bare: For IMPLEMENT, when the function takes no views. It gets bare values, which is faster.
        gradient_in_format: For ROUTE and REWRITE. The gradient of the first argument is channels
            last if that argument is, as in CUDA's pooling.
    """

    def decorate(function: Any) -> Any:
        origin = Origin.of_caller(function, cause)
        for name in names.split():
            bound = functools.partial(function, name) if with_name else function
            _add_function(name, stage, bound, origin, bare, gradient_in_format)
        add_rules(names.split(), origin, rules)
        return function

    return decorate


def decompose(
    names: str, stage: Stage = Stage.IMPLEMENT, *, cause: str, **rules: Unpack[Rules]
) -> None:
    """Computes the operators by PyTorch's own definitions in terms of other operators."""
    origin = Origin.of_caller(None, cause)
    for name in names.split():
        _add_function(name, stage, kernels.decomposition(name), origin)
    add_rules(names.split(), origin, rules)


def take_standard_gradient(
    names: str,
    cause: str = "torch_xla's kernel hides PyTorch's definition from autograd, which then warns.",
) -> None:
    """Autograd treats the operators as it does on the CPU."""

    def install(name: str) -> None:
        standard = kernels.kernel_of(name, "AutogradCPU")
        kernels.register(name, "AutogradXLA", standard, with_keyset=True)

    for name in names.split():
        registry.add(name, Stage.GRADIENT, Declaration(Origin.of_caller(None, cause), install))


def install_with(
    names: str, stage: Stage, *, cause: str | None = None, **rules: Unpack[Rules]
) -> Callable[[T], T]:
    """For a layer in C++. The decorated function installs it, given the operator's name."""

    def decorate(install: Any) -> Any:
        origin = Origin.of_caller(install, cause)
        for name in names.split():
            registry.add(name, stage, Declaration(origin, install))
        add_rules(names.split(), origin, rules)
        return install

    return decorate


def _add_function(
    name: str,
    stage: Stage,
    function: kernels.Function,
    origin: Origin,
    bare: bool = False,
    gradient_in_format: bool = False,
) -> None:
    if stage not in (*_WRAPPING, Stage.AUTOCAST, Stage.ROUTE, Stage.REWRITE, Stage.IMPLEMENT):
        raise ValueError(f"{origin}: the layers at {stage} come from rules, not from functions.")

    def install(name: str) -> None:
        if stage in _WRAPPING:
            kernels.wrap(name, _WRAPPING[stage], function)
        elif stage is Stage.AUTOCAST:
            kernels.register(name, "AutocastXLA", function)
        elif stage is Stage.IMPLEMENT:
            kernels.implement(name, function, bare)
        else:
            layout = registry.declared(Stage.LAYOUT).get(name)
            route = subclasses.unless_distributed(function) if stage is Stage.ROUTE else function
            kernels.reroute(name, route, layout and layout.value[0], gradient_in_format)

    registry.add(name, stage, Declaration(origin, install))
