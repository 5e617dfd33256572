"""Shows what `init()` changes in other libraries."""

import textwrap
from typing import Any

import torch

from torch_xla_triton import patching
from torch_xla_triton.api.start import import_declarations
from torch_xla_triton.dispatch import Stage, kernels, registry
from torch_xla_triton.runtime import backend


def print_patches() -> None:
    """Prints the target, file and cause of each change to another library, apart from operators.

    It works before and after `init()`. Of several patches of one attribute, the outermost is first.

    Example:
        To see whether `Module._apply` is patched, and why::

            python -c "import torch_xla_triton as t; t.print_patches()" | grep -A2 Module._apply
    """
    import_declarations()
    for target, origin in patching.declared():
        print(f"{target}  ({origin})")
        _print_cause(origin)


def print_operator(operator: Any) -> None:
    """Prints an operator's layers on XLA, in the order of a call, each with its file and cause.

    Args:
        operator: A name such as "cumsum" or "div.Tensor", or an operator from `torch.ops.aten`.
            With no overload, it stands for all of them.

    Example:
        After `init()`::

            torch_xla_triton.print_operator("cumsum")
    """
    if not backend.is_started():
        raise RuntimeError("Call torch_xla_triton.init() first, which installs the layers.")
    layers = registry.layers()
    for name in _overloads(operator):
        print(f"aten::{name}")
        for layer in layers.get(name, []):
            native = f", csrc/torch/{layer.native_file}" if layer.native_file else ""
            print(f"  {layer.stage.name} at {layer.key}: {layer.origin}{native}")
            _print_cause(layer.origin)
        if not any(layer.stage is Stage.IMPLEMENT for layer in layers.get(name, [])):
            print(f"  then {_last_kernel(name)}")


def _overloads(operator: Any) -> list[str]:
    text = str(operator).strip().removeprefix("aten::").removeprefix("aten.")
    family, _, overload = text.partition(".")
    names = [
        name.removeprefix("aten::")
        for name in torch._C._dispatch_get_all_op_names()
        if name.partition(".")[0].lower() == f"aten::{family.lower()}"
        and overload.lower() in ("", name.partition(".")[2].lower() or "default")
    ]
    if not names:
        raise ValueError(f"PyTorch has no operator aten::{text}.")
    return sorted(names)


def _last_kernel(name: str) -> str:
    if kernels.has_kernel(name, "CompositeImplicitAutograd"):
        return "PyTorch's definition in terms of other operators"
    return "the kernel of torch_xla or PyTorch, or the CPU's if they have none"


def _print_cause(origin: patching.Origin) -> None:
    print(textwrap.indent(textwrap.fill(origin.cause, 96), "    "))
