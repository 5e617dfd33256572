// Makes new lazy values, and gives them to tensors.
#include "csrc/python/calls.h"
#include "csrc/python/tracing.h"

namespace torch_xla_triton::python {
namespace {

py::object MakeApplyComputation(py::str operation, py::function element_type, py::function convert,
                                py::function in_eager_mode, py::function add_node,
                                py::function add_and_run_node) {
  auto body = [=](py::handle computation, py::handle type_names, py::handle inputs) {
    py::tuple names = Share(type_names);
    py::list operands = Own(PySequence_List(inputs.ptr()));
    if (operands.size() != names.size()) throw py::value_error("wrong number of operands");
    for (size_t i = 0; i < names.size(); ++i) {
      py::object operand = operands[i], name = names[i];
      if (!Call(element_type, operand).equal(name)) operands[i] = Call(convert, operand, name);
    }
    return Call(IsTrue(Call(in_eager_mode)) ? add_and_run_node : add_node, operation, operands,
                computation);
  };
  return Builtin<3>("apply_computation", body);
}

py::object MakeOverwrite(py::function unwrap, py::function replace, py::function commit,
                         py::function sync) {
  return Builtin<2>("overwrite", [=](py::handle tensor, py::handle value) {
    Call(replace, tensor, Call(unwrap, value));
    Call(commit, tensor);
    return Call(sync, tensor);
  });
}

py::object MakeSync(py::function is_base, py::function sync_base, py::function sync_view) {
  return Builtin<1>("sync", [=](py::handle tensor) {
    Call(IsTrue(Call(is_base, tensor)) ? sync_base : sync_view, tensor);
    return py::none();
  });
}

}  // namespace

void BindLazyValues(py::module_& module) {
  using namespace py::literals;
  module.def("make_apply_computation", MakeApplyComputation, "operation"_a, "element_type"_a,
             "convert"_a, "in_eager_mode"_a, "add_node"_a, "add_and_run_node"_a);
  module.def("make_overwrite", MakeOverwrite, "unwrap"_a, "replace"_a, "commit"_a, "sync"_a);
  module.def("make_sync", MakeSync, "is_base"_a, "sync_base"_a, "sync_view"_a);
}

}  // namespace torch_xla_triton::python
