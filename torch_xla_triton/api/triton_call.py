"""`triton_call`: a launch that changes nothing and returns new tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch_xla

from torch_xla_triton.compile.kernels.operators import forbid_gradient
from torch_xla_triton.compile.kernels.traced import private_copy
from torch_xla_triton.kernel import arguments, jit
from torch_xla_triton.launch import torch_func


def triton_call(
    *args: Any,
    kernel: Any,
    grid: int | Sequence[int] | Callable[[dict[str, Any]], Any],
    out: Any,
    zeroed_outputs: Sequence[int] = (),
    **meta: Any,
) -> Any:
    """Launches `kernel(*args, *outputs, **meta)` and returns the outputs.

    An input that the kernel writes gets a private copy. Asking for a gradient raises.

    Args:
        args: The kernel's first arguments.
        kernel: A jit function, with or without autotuning and heuristics.
        grid: As for `kernel[grid]`, or one integer.
        out: Anything with a `shape` and a `dtype`, such as a tensor or a meta tensor, for one
            output; a list or tuple of them for a tuple of outputs. Their values are not used.
        zeroed_outputs: The positions in `out` of outputs that start as zeros, not uninitialised.
        meta: The kernel's other arguments and its compiler options.

    Example:
        >>> @triton.jit
        ... def double(x, out, BLOCK: tl.constexpr):
        ...     index = tl.arange(0, BLOCK)
        ...     tl.store(out + index, 2 * tl.load(x + index))
        >>> x = torch.arange(4, device="xla")
        >>> torch_xla_triton.triton_call(x, kernel=double, grid=1, out=x, BLOCK=4).tolist()
        [0, 2, 4, 6]
    """
    name = f"Triton kernel '{jit.name_of(kernel)}'"
    is_single = hasattr(out, "dtype") or not isinstance(out, (list, tuple))
    templates = [out] if is_single else out
    if not all(hasattr(template, "shape") and hasattr(template, "dtype") for template in templates):
        raise TypeError(f"{name}: each of `out` needs a shape and a dtype, but `out` is {out!r}.")
    if not all(position in range(len(templates)) for position in zeroed_outputs):
        raise ValueError(
            f"{name}: zeroed_outputs is {zeroed_outputs}, with {len(templates)} outputs."
        )

    inputs = list(arguments.tensors_in((*args, *meta.values())))
    device = inputs[0].device if inputs else torch_xla.device()
    outputs = [
        (torch.zeros if position in zeroed_outputs else torch.empty)(
            tuple(template.shape), dtype=template.dtype, device=device
        )
        for position, template in enumerate(templates)
    ]
    if inputs and torch_func.is_active():
        outputs = [torch_func.with_room_for_examples(output, inputs) for output in outputs]
    # XLA makes the copy only if the kernel writes it.
    args = arguments.map_tensors(private_copy, args)
    meta = {key: arguments.map_tensors(private_copy, value) for key, value in meta.items()}
    kernel[jit.as_sizes(grid)](*args, *outputs, **meta)

    results = tuple(forbid_gradient(output, inputs, f"triton_call of {name}") for output in outputs)
    return results[0] if is_single else results
