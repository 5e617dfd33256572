"""Makes `torch.export` work on XLA, and its files self-contained. See Note [Stored calls]."""

from typing import Any

import torch
from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler
from torch._library.triton import triton_ops_to_kernels
from torch.export import ExportedProgram, exported_program
from torch.export.pt2_archive import _package
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_xla_triton.patching import Function, patch
from torch_xla_triton.tensors import storage


def _as_constant(tensor: torch.Tensor) -> torch.Tensor:
    if not storage.is_lazy(tensor):
        return tensor
    with _disable_current_modes():
        return storage.unwrap(tensor)


@patch(_NonStrictTorchFunctionHandler, "_override")
def take_xla_constants(override: Function) -> Function:
    """A real XLA tensor in a call that export traces would put a wrapper around the fake result.

    Note [Views] describes wrappers.
    """

    def wrapper(self: Any, function: Function, *arguments: Any) -> Any:
        return override(self, function, *tree_map_only(torch.Tensor, _as_constant, arguments))

    return wrapper


@patch(_package, "_is_tensor_subclass")
def pickle_xla_tensors(needs_pickle: Function) -> Function:
    """Export would store a weight as raw bytes, which come back on the CPU."""
    return lambda tensor: tensor.is_xla or needs_pickle(tensor)


@patch(exported_program, "_split_decomp_table_to_cia_and_python_decomp")
def never_keep_propagation(split: Function) -> Function:
    """`run_decompositions({})` would keep `_propagate_xla_data` whole, which then fails.

    Each in-place operator on XLA calls it, and decomposed it does nothing.
    """

    def wrapper(table: Any) -> Any:
        composites, others = split(table)
        composites.pop(torch.ops.aten._propagate_xla_data.default, None)
        return composites, others

    return wrapper


def _is_triton_op_on_xla(node: torch.fx.Node) -> bool:
    target = node.target
    if not (isinstance(target, torch._ops.OpOverload) and target.name() in triton_ops_to_kernels):
        return False
    values = tree_leaves([source.meta.get("val") for source in node.all_input_nodes])
    return any(isinstance(value, torch.Tensor) and value.device.type == "xla" for value in values)


def _with_launches(program: ExportedProgram) -> ExportedProgram:
    graphs = (
        m.graph for m in program.graph_module.modules() if isinstance(m, torch.fx.GraphModule)
    )
    if not any(_is_triton_op_on_xla(node) for graph in graphs for node in graph.nodes):
        return program
    decomposed = program.run_decompositions({}, decompose_custom_triton_ops=True)
    decomposed.example_inputs = program.example_inputs
    return decomposed


@patch(_package, "_package_exported_programs")
def open_triton_ops(package: Function) -> Function:
    """Only a process with its source would know a saved `triton_op`, so its launches are saved."""

    def wrapper(writer: Any, programs: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(programs, ExportedProgram):
            programs = _with_launches(programs)
        elif programs is not None:
            programs = {name: _with_launches(program) for name, program in programs.items()}
        return package(writer, programs, *args, **kwargs)

    return wrapper
