"""The rest of Triton's private API: its versions, launch state and compile errors."""

import contextlib
import re
import subprocess
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import triton
from triton import knobs
from triton.compiler.errors import CompilationError
from triton.runtime.jit import mangle_type

_OLDEST, _NEWEST = (3, 5), (3, 9)
_MISSING = object()

# What Triton's choice of compiled kernel depends on, apart from the launch's arguments: attributes
# of the jit function (None) and of the knobs, as far as this release has them.
COMPILE_SETTINGS = [
    (owner, name)
    for owner, name in (
        (None, "hash"),
        (None, "debug"),
        (knobs.runtime, "debug"),
        (knobs.runtime, "add_stages_inspection_hook"),
        (knobs.compilation, "instrumentation_mode"),
        (knobs.compilation, "fpsan_homomorphic_casts"),
    )
    if owner is None or hasattr(owner, name)
]
# While these attributes of a jit function are empty, `needs_tritons_checks` is false.
CHECKED_ATTRIBUTES = ("used_global_vals", "pre_run_hooks")


def check_version() -> None:
    version = tuple(int(part) for part in triton.__version__.split(".")[:2])
    tested = "{}.{} to {}.{}".format(*_OLDEST, *_NEWEST)
    if version < _OLDEST:
        raise RuntimeError(f"Triton {triton.__version__} is too old: install one from {tested}.")
    if version > _NEWEST:
        warnings.warn(
            f"torch_xla_triton is tested with Triton {tested}, not {triton.__version__}.",
            stacklevel=1,
        )
    if knobs.runtime.interpret:
        raise RuntimeError(
            "TRITON_INTERPRET does not work on XLA tensors: unset it."
            " init('host') interprets kernels."
        )


def needs_tritons_checks(function: Any) -> bool:
    """Whether Triton would call a hook, or complain of a changed global."""
    for (name, _), (value, scope) in function.used_global_vals.items():
        current = scope.get(name, _MISSING)
        if current is not value and current != value:
            return True
    return bool(function.pre_run_hooks)


def has_source_hash(function: Any) -> bool:
    """False until Triton next compiles, for a jit function whose source is new or has changed."""
    return function.hash is not None


def innermost(kernel: Any) -> Any:
    """The jit function inside any autotuners and heuristics."""
    while not isinstance(kernel, triton.JITFunction):
        kernel = kernel.fn
    return kernel


def finish_loading(compiled: Any) -> Any:
    """The `CompiledKernel`, as after a launch: checked against the device, with `n_regs` set."""
    if hasattr(compiled, "result"):
        compiled = compiled.result()
    compiled._init_handles()
    return compiled


def reload(compiled: Any) -> None:
    compiled.module = None
    compiled._init_handles()


def registers_and_spills(cubin: bytes) -> tuple[int, int]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = re.search(r"REG:(\d+) STACK:(\d+)", subprocess.check_output(command, text=True))
    return (int(usage[1]), int(usage[2]) // 4) if usage else (0, 0)


def _has_type(value: Any) -> bool:
    try:
        mangle_type(value)
    except (TypeError, OverflowError):
        return False
    return True


@contextlib.contextmanager
def naming_errors(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[None]:
    """Triton's errors quote some source, or speak of `dynamic_func`, but do not name the kernel."""
    name = function.__name__
    try:
        yield
    except CompilationError as error:
        error.message = f"Triton kernel '{name}' does not compile, {error.message}"
        raise
    except (TypeError, OverflowError) as error:
        values = dict(zip(function.arg_names, args, strict=False)) | kwargs
        culprits = [
            p.name
            for p in function.params
            if not p.is_constexpr and not _has_type(values.get(p.name))
        ]
        subject = f" argument '{culprits[0]}':" if culprits else ""
        problem = str(error).replace("dynamic_func", name)
        raise type(error)(f"Triton kernel '{name}':{subject} {problem}") from error
    except Exception as error:
        error.add_note(f"While compiling Triton kernel '{name}'.")
        raise


def name_of(kernel: Any) -> str:
    return innermost(kernel).__name__


def as_sizes(grid: Any) -> Any:
    """`grid` as Triton takes it, where a bare integer may stand for a one-dimensional grid."""
    if callable(grid):
        return lambda meta: as_sizes(grid(meta))
    return (grid,) if isinstance(grid, int) else grid
