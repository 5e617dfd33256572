"""Runs a compiled Triton kernel on host memory, one program after another."""

import itertools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from triton.compiler.errors import CompilationError

from torch_xla_triton.host.arguments import Descriptor, Parameters, Value
from torch_xla_triton.host.builder import HostBuilder
from torch_xla_triton.host.evaluator import Evaluator
from torch_xla_triton.host.memory import Memory, Region
from torch_xla_triton.host.semantic import HostSemantic
from torch_xla_triton.host.source import Sources
from torch_xla_triton.host.support import unsupported_feature

__all__ = [
    "Descriptor",
    "KernelError",
    "Region",
    "check_interpretable",
    "interpret",
]


class KernelError(RuntimeError):
    """A kernel failed while it ran. The message says where."""


class _Prepared:
    """What all launches of one compiled kernel share."""

    def __init__(self, compiled: Any) -> None:
        self.sources = Sources()
        self.source = self.sources[compiled.src.fn]
        self.parameters = Parameters(compiled.src)
        self.options = SimpleNamespace(**compiled.metadata._asdict())
        # Overflow checks end in an assertion, which only a debug build keeps.
        self.options.sanitize_overflow = self.options.sanitize_overflow and self.options.debug


def _prepare(compiled: Any) -> _Prepared:
    # Kept on the compiled kernel: it refers back to it, so a weak dictionary would never let go.
    kernel = vars(compiled).get("_host_kernel")
    if kernel is None:
        if feature := unsupported_feature(compiled):
            raise NotImplementedError(
                f"Triton kernel '{compiled.name}' {feature}, which needs the GPU back end"
            )
        kernel = compiled._host_kernel = _Prepared(compiled)
    return kernel


def check_interpretable(compiled: Any) -> None:
    """Raises NotImplementedError if the kernel can be seen to need a GPU."""
    _prepare(compiled)


def interpret(
    compiled: Any,
    grid: tuple[int, int, int],
    leaves: Sequence[Value],
    regions: Sequence[Region],
    part: Sequence[range] | None = None,
) -> None:
    """Runs every program of `grid`, or raises KernelError.

    Args:
        compiled: Triton's `CompiledKernel`.
        grid: the number of programs along each axis.
        leaves: a value for each leaf of the signature that is not a constant: an address for a
            pointer, little-endian bytes for a scalar, or a `Descriptor`.
        regions: all the memory that the kernel may touch.
        part: the ids to run along each axis, if not all.
    """
    kernel = _prepare(compiled)
    builder = HostBuilder(kernel.options, Memory(regions))
    builder.set_grid_dim(*grid)
    semantic = HostSemantic(builder)
    program = None
    with np.errstate(all="ignore"):
        try:
            arguments = kernel.parameters.bind(semantic, leaves)
            # The first axis runs fastest, which is the order in which a GPU starts programs.
            for z, y, x in itertools.product(*reversed(part or [*map(range, grid)])):
                program = (x, y, z)
                builder.set_grid_idx(*program)
                Evaluator(semantic, kernel.sources, kernel.source).run(arguments)
        except Exception as error:
            raise KernelError(_describe(compiled.name, program, error)) from error


def _describe(name: str, program: tuple[int, ...] | None, error: Exception) -> str:
    calls = reversed(getattr(error, "__notes__", []))
    cause = error.__cause__ if isinstance(error, CompilationError) and error.__cause__ else error
    where = f" in program {program}" if program else ""
    return "\n".join([f"Triton kernel '{name}' failed{where}: {str(cause) or repr(cause)}", *calls])
