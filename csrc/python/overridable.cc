// The call of tensors/stand_in.py, which lets modes and subclasses take over first.
#include "csrc/python/calls.h"
#include "csrc/python/tracing.h"

namespace torch_xla_triton::python {

void BindOverridable(py::module_& module) {
  module.def("make_overridable",
             [](py::function function, py::function is_overridden, py::function handle) {
               return VariadicBuiltin("overridable", [=](Arguments given) {
                 // None lets a mode be noticed when there is no positional argument.
                 py::object overridden =
                     given.positional
                         ? Arguments{given.values, given.positional, nullptr}.PassTo(is_overridden)
                         : Call(is_overridden, py::none());
                 return given.PassTo(IsTrue(overridden) ? handle : function);
               });
             });
}

}  // namespace torch_xla_triton::python
