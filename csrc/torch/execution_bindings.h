// The functions of `_tensors` that run graphs, and that keep threads apart.
#pragma once

#include <pybind11/pybind11.h>

namespace torch_xla_triton::python {

void BindExecution(pybind11::module_& module);

}  // namespace torch_xla_triton::python
