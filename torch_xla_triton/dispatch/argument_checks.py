"""Rejects the calls that PyTorch rejects for their dtypes, shapes or arguments, with its errors.

Note [Argument checks]

torch_xla 2.9 checks little, and functionalization hides from it that a call writes. So integer
`mul_(0.5)` truncates, a product of mixed dtypes promotes, and some shapes end the process. We keep
no list of conditions. Up to three *trials* ask PyTorch's own kernels, on stand-ins:

1. The operator's meta function in C++, if it has one. CUDA's kernel starts with that same function.
2. Otherwise its meta kernel in Python. That can be wrong, and has words of its own. So if it
   raises, the CPU's kernel decides, on zeros of the true sizes.
3. The CPU's kernel on a *miniature* of the call, whose tensors are a few zeros and overlap as the
   true ones do. Its errors count only if they are about dtypes, numbers or overlaps.

The few conditions that no trial finds are declared with `own_check`. A call that has passed is
remembered by a digest, in csrc/torch/argument_checks.cc. Calls that are made inside an operator or
a node are our own, and are not checked.
"""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any

import torch

from torch_xla_triton import _tensors
from torch_xla_triton.dispatch import kernels, registry
from torch_xla_triton.dispatch.stages import Stage
from torch_xla_triton.patching import Function, leave_uncompiled

# These are about memory, which a stand-in does not share, or get their arguments from autograd.
_UNCHECKED = re.compile(
    r"set_|resize\w*|record_stream|is_set_to|lift\w*|clone|.*(empty|_backward).*"
)
# Other private operators trust their callers, so the CPU's kernel could end the process.
_PRIVATE_WITH_CHECKS = re.compile(
    r"_(foreach_\w+|(log_)?softmax|linalg_\w+|adaptive_avg_pool.d|logcumsumexp|trilinear|chunk_cat"
    r"|[cp]dist_forward|prelu_kernel|upsample_\w+|native_batch_norm_legit)"
)
# A miniature's largest size, where 1 would not do. A fill of one element takes any number.
_MINIATURE_SIZES = {"fill|full|einsum|glu|grid_sampler": 2, "cross": 3}

# A meta kernel that needs values, or that does not exist.
_UNDECIDED = re.compile(r"(?i)\bmeta\b|NotImplementedError|not implemented|data.dependent")
_ABOUT_KINDS = re.compile(
    r"(?i)types?\b|overflow|\bbool|integ(er|ral)|floating|complex|long tensor|must be either"
    r"|single memory location|not implemented for"
)
# CUDA has kernels for more of the rarer dtypes, and for a few integers.
_LACK_OF_THE_CPU = re.compile(
    r"not implemented for '(Half|BFloat16|ComplexHalf|Float\d\w+|UInt\d+)'|Could not run"
    r'|on (the )?CPU|deterministic|"(abs_cpu|histogram_cpu|nansum_cpu|trace)" not implemented'
)
_OVERFLOW_OF_16_BITS = re.compile(r"type (at|c10)::(Half|BFloat16) without overflow")

_own_checks: dict[str, Function] = {}


def own_check(names: str) -> Function:
    """Declares a function that gets all of a call's arguments by position, with meta tensors.

    It raises, or gives True for a call that CUDA takes whatever the CPU does. A name covers all
    overloads.
    """

    def declare(function: Function) -> Function:
        _own_checks.update(dict.fromkeys(names.split(), leave_uncompiled(function)))
        return function

    return declare


@leave_uncompiled
def _is_certain(name: str, trial: str, message: str) -> bool:
    """Whether CUDA would raise too."""
    if trial == "meta":
        return not _UNDECIDED.search(message)
    if _LACK_OF_THE_CPU.search(message):
        return False
    if _OVERFLOW_OF_16_BITS.search(message):
        # CUDA rounds a number that it stores, but keeps those of its arithmetic in float32.
        return "addc" not in name and bool(
            {"value", "fill_value"} & {*kernels.argument_names(name)}
        )
    return trial == "cpu" or bool(_ABOUT_KINDS.search(message))


def _install(name: str, schema: Any, key: str) -> None:
    family = name.partition(".")[0]
    tags = torch._C._get_operation_overload(schema.name, schema.overload_name)[2]
    types = {argument.name: str(argument.real_type) for argument in schema.arguments}
    on_meta = not (_UNCHECKED.fullmatch(family) or name.startswith("view_copy.dtype"))
    on_cpu = (
        on_meta
        and (not family.startswith("_") or bool(_PRIVATE_WITH_CHECKS.fullmatch(family)))
        # On these, with pivots of zero or with integers, the CPU's kernel ends the process.
        and not (any("pivots" in each for each in types) or family == "mvlgamma_")
        and ("generator" in types or torch.Tag.nondeterministic_seeded not in tags)
    )
    inputs = [each for each, type_ in types.items() if "Tensor" in type_ and each != "out"]
    has_shapes = len(inputs) > 1 or (torch.Tag.pointwise not in tags and "device" not in types)
    size = next((size for words, size in _MINIATURE_SIZES.items() if re.search(words, family)), 1)
    limits = [
        (position, 0 if "padding" in argument else size + 1)
        for position, (argument, type_) in enumerate(types.items())
        if type_.strip("]").endswith("int") and not re.search("dim|reduction|path", argument)
    ]
    _tensors.check_arguments(
        name,
        key,
        on_meta,
        on_cpu and has_shapes and not family.startswith("_foreach"),
        size if on_cpu else 0,
        limits,
        functools.partial(_is_certain, name),
        _own_checks.get(family),
    )


@registry.sweep(Stage.ARGUMENTS)
def _reject_as_pytorch_does() -> None:
    """torch_xla runs many calls that PyTorch rejects. See Note [Argument checks]."""
    for name, schema in kernels.basic_operators():
        aliases = [each.alias_info for each in schema.arguments if each.alias_info]
        is_view = any(not alias.is_write for alias in aliases)
        if not is_view and any("Tensor" in str(each.type) for each in schema.arguments):
            _install(name, schema, "Functionalize")
    # These are decided before functionalization, or never reach it.
    for stage in (Stage.ROUTE, Stage.REWRITE):
        for name in registry.declared(stage):
            if not kernels.has_kernel(name, "CompositeImplicitAutograd"):
                _install(name, kernels.find(name)._schema, "AutogradXLA")
    for name, key in ("einsum", "AutogradXLA"), ("pdist", "AutogradXLA"), ("full", "XLA"):
        _install(name, kernels.find(name)._schema, key)


@contextlib.contextmanager
def checking(is_on: bool) -> Iterator[None]:
    """Says whether the calls of this thread are the program's, and so are checked."""
    before = _tensors.set_checking(is_on)
    try:
        yield
    finally:
        _tensors.set_checking(before)
