"""Launches under torch.compile.

torch's own capture loses aliases and tuned configs, and takes no tuples. On XLA tensors, Dynamo
records the launch as it was written instead, and the next tracer makes it on its own tensors.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch._dynamo import variables
from torch._dynamo.exc import Unsupported
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, GetItemSource
from torch._dynamo.variables import functions
from torch._dynamo.variables.base import VariableTracker
from torch._dynamo.variables.builder import VariableBuilder
from torch._higher_order_ops.triton_kernel_wrap import TracingTritonHOPifier
from torch.utils._triton import has_triton
from triton.runtime import Autotuner
from triton.runtime.jit import TensorWrapper
from triton.tools.tensor_descriptor import TensorDescriptor

from torch_xla_triton.compile.kernels import changing_scalars, formulas, tuning
from torch_xla_triton.compile.kernels.captured import CapturedCall, launch_captured
from torch_xla_triton.kernel import arguments
from torch_xla_triton.launch import shortcut, symbolic, tables
from torch_xla_triton.patching import Function, patch

Variables = dict[str, VariableTracker]


@patch(VariableBuilder, "_wrap")
def recognize_kernels(wrap: Function) -> Function:
    """torch's own capture of a launch loses aliases and tuned configs, and takes no tuples."""

    def wrapper(self: Any, value: Any) -> Any:
        if issubclass(type(value), triton.JITFunction | Autotuner):
            self.install_guards(GuardBuilder.ID_MATCH)
            return _KernelVariable(value, None, None, source=self.source)
        if type(value) is functools.partial and value.func is shortcut.repeat:
            return _bound_kernel(self, value)
        variable = wrap(self, value)
        if type(variable) is functions.CreateTMADescriptorStableVariable:
            return _FromTensorVariable(source=self.source)
        return variable

    return wrapper


def _bound_kernel(builder: Any, launcher: functools.partial[Any]) -> VariableTracker:
    """A `kernel[grid]` that was made outside the compiled function."""
    held = AttrSource(builder.source, "args")
    kernel, grid = (
        VariableTracker.build(builder.tx, launcher.args[i], GetItemSource(held, i)) for i in (1, 2)
    )
    return kernel.call_method(builder.tx, "__getitem__", [grid], {})


@patch(TracingTritonHOPifier, "call_triton_kernel")
def launch_on_tracers_tensors(call_triton_kernel: Function) -> Function:
    """A kernel from `torch.library.wrap_triton` would go to torch's own capture of a launch."""

    def wrapper(self: Any, variable: Any, args: Any, kwargs: dict[str, Any], tx: Any) -> Any:
        tensors = arguments.tensors_in((*args, *kwargs.values()))
        if not any(tensor.device.type == "xla" for tensor in tensors):
            return call_triton_kernel(self, variable, args, kwargs, tx)
        variable.kernel[variable.grid](*args, **kwargs)
        return None

    return wrapper


@patch(TensorDescriptor, "__post_init__", outermost=True)
def check_descriptor_at_launch(check: Function) -> Function:
    """A descriptor's check calls `data_ptr()`, which would break Dynamo's graph."""

    def wrapper(self: Any) -> None:
        if not (torch.compiler.is_dynamo_compiling() and self.base.device.type == "xla"):
            check(self)

    return wrapper


class _FromTensorVariable(functions.CreateTMADescriptorStableVariable):
    """torch's own stand-in for `TensorDescriptor.from_tensor` forgets the padding."""

    def call_function(self, tx: Any, args: Any, kwargs: Variables) -> VariableTracker:
        if not _has_xla_tensor(tx, [*args, *kwargs.values()]):
            return super().call_function(tx, args, kwargs)
        function = variables.UserFunctionVariable(TensorDescriptor.from_tensor, source=self.source)
        return function.call_function(tx, args, kwargs)


class _KernelVariable(functions.TritonKernelVariable):
    """Leaves launches on other tensors to torch."""

    def __init__(self, kernel: Any, kernel_idx: Any, grid: Any, **fields: Any) -> None:
        self._torch_refusal = None if has_triton() else "Triton has no device."
        try:
            super().__init__(kernel, kernel_idx, grid, **fields)
        except Unsupported as error:
            error.remove_from_stats()
            self._torch_refusal = error.msg

    def python_type(self) -> type:
        return type(self.kernel) if self.grid is None else super().python_type()

    def call_obj_hasattr(self, tx: Any, name: str) -> VariableTracker:
        return variables.ConstantVariable.create(self.grid is None and hasattr(self.kernel, name))

    def var_getattr(self, tx: Any, name: str) -> VariableTracker:
        if name not in ("fn", "__name__") or self.grid is not None or self.source is None:
            return super().var_getattr(tx, name)
        return VariableTracker.build(tx, getattr(self.kernel, name), AttrSource(self.source, name))

    def call_method(self, tx: Any, name: str, args: Any, kwargs: Variables) -> VariableTracker:
        if name != "run" or "grid" not in kwargs:
            return super().call_method(tx, name, args, kwargs)
        kwargs = dict(kwargs)
        if "warmup" in kwargs and kwargs.pop("warmup").as_python_constant():
            raise Unsupported("A Triton kernel's warmup is not captured.")
        return self.call_method(tx, "__getitem__", [kwargs.pop("grid")], {}).call_function(
            tx, args, kwargs
        )

    def call_function(self, tx: Any, args: Any, kwargs: Variables) -> VariableTracker:
        if self.grid is not None and _has_xla_tensor(tx, [*args, *kwargs.values()]):
            try:
                _record(tx, self.kernel, self.grid, args, kwargs)
            except tables.NeedsValues as error:
                raise Unsupported(str(error)) from None
            return variables.ConstantVariable.create(None)
        if self._torch_refusal:
            raise Unsupported(self._torch_refusal)
        return super().call_function(tx, args, kwargs)


def _is_holder(variable: VariableTracker) -> bool:
    """Whether it is a tensor descriptor, or the result of `triton.reinterpret`."""
    return isinstance(variable, variables.UserDefinedObjectVariable) and isinstance(
        variable.value, TensorDescriptor | TensorWrapper
    )


def _tensors_in(tx: Any, values: Sequence[VariableTracker]) -> list[variables.TensorVariable]:
    """In the order of `arguments.tensors_in`."""
    found = []
    for variable in (value.realize() for value in values):
        if isinstance(variable, variables.TensorVariable):
            found.append(variable)
        elif isinstance(variable, variables.TupleVariable):
            found += _tensors_in(tx, variable.items)
        elif _is_holder(variable):
            found += _tensors_in(tx, [variable.var_getattr(tx, "base")])
    return found


def _has_xla_tensor(tx: Any, values: Sequence[VariableTracker]) -> bool:
    return any(tensor.device.type == "xla" for tensor in _tensors_in(tx, values))


def _value_of(tx: Any, variable: Any, keep: Function | None = None) -> Any:
    """The variable's value. Tensors are fake, and the graph gets a guard on anything else.

    `keep` may make an expression of a symbolic number, which then needs no guard.
    """
    variable = variable.realize()
    if isinstance(variable, variables.TensorVariable):
        return variable.as_proxy().node.meta["example_value"]
    if isinstance(variable, variables.SymNodeVariable):
        if keep is not None and symbolic.is_symbolic(variable.sym_num):
            return keep(variable.sym_num)
        return variable.evaluate_expr(tx.output)
    if isinstance(variable, variables.TupleVariable | variables.ListVariable):
        items = [_value_of(tx, item, keep) for item in variable.items]
        kind = variable.python_type()
        return kind(*items) if hasattr(kind, "_fields") else kind(items)
    if isinstance(variable, functions.TritonKernelVariable):
        return variable.kernel
    if isinstance(variable, variables.UserDefinedObjectVariable):
        return _object_of(tx, variable)
    if not variable.is_python_constant():
        raise Unsupported(f"A Triton kernel's argument is no constant or tensor: {variable}")
    return variable.guard_as_python_constant()


def _object_of(tx: Any, variable: Any) -> Any:
    def field(name: str) -> Any:
        return _value_of(tx, variable.var_getattr(tx, name))

    value = variable.value
    if isinstance(value, TensorDescriptor):
        return type(value)(*map(field, value.__dataclass_fields__))
    if isinstance(value, TensorWrapper):
        return TensorWrapper(field("base"), field("dtype"))
    if isinstance(value, tl.constexpr):
        return tl.constexpr(field("value"))
    if variable.source is None:
        raise Unsupported(f"A Triton kernel's argument is a new {type(value).__name__} object.")
    install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))
    return value


def _record(
    tx: Any, kernel: Any, grid: Any, args: Sequence[VariableTracker], kwargs: Variables
) -> None:
    tensors = _tensors_in(tx, [*args, *kwargs.values()])
    examples = [_value_of(tx, tensor) for tensor in tensors]
    keeps_sizes = symbolic.are_kept() and tuning.suits_all_sizes(kernel)
    numbers = formulas.Formulas(tx, examples, keeps_sizes)
    changing = {}

    def argument(name: str, variable: Any) -> Any:
        stand_in = changing_scalars.stand_in(tx, kernel, name, variable.realize())
        if stand_in is None:
            return _value_of(tx, variable, numbers.of)
        changing[name] = variable.as_proxy()
        return stand_in

    launch = CapturedCall(
        kernel,
        tuple(map(argument, itertools.chain(kernel.arg_names, itertools.repeat("")), args)),
        {name: argument(name, value) for name, value in kwargs.items()},
        [tuple(map(numbers.of, example.stride())) for example in examples],
    )

    def grid_of(chosen: dict[str, Any], keep: Function = symbolic.current) -> Any:
        meta = {name: VariableTracker.build(tx, value) for name, value in chosen.items()}
        meta = dict(zip(kernel.arg_names, args, strict=False)) | kwargs | meta
        names = {variables.ConstantVariable.create(name): meta[name] for name in meta}
        return _value_of(tx, grid.call_function(tx, [variables.ConstDictVariable(names)], {}), keep)

    if isinstance(grid.realize(), variables.BaseListVariable):
        launch.grid = _value_of(tx, grid, numbers.of_grid_size)
    if numbers.inputs and isinstance(kernel, Autotuner):
        with tx.fake_mode:
            launch.tune_once(examples, numbers.examples(), grid_of)
    if launch.grid is None:
        with tx.fake_mode:
            chosen = launch.choose_config(examples, numbers.examples(), grid_of)
        launch.grid = grid_of(chosen, numbers.of_grid_size)
    launch.symbols = list(numbers.inputs)

    with tx.fake_mode:
        launch(examples, numbers.examples())
    proxies = [tensor.as_proxy() for tensor in tensors]
    tx.output.install_global_by_id("__triton_launch", launch)
    given = launch.register(), list(numbers.inputs.values()), *proxies
    tx.output.create_proxy("call_function", launch_captured, given, changing)
