// The loops over all of an optimizer's tensors, which would cost a microsecond each in Python.
#pragma once

#include <pybind11/pybind11.h>

namespace torch_xla_triton::python {

void BindOptimizerLoops(pybind11::module_& module);

}  // namespace torch_xla_triton::python
