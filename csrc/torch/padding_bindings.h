// What compile/buckets/edges.py needs to pad a compiled function's inputs and trim its results.
#pragma once

#include <pybind11/pybind11.h>

namespace torch_xla_triton::python {

void BindPadding(pybind11::module_& module);

}  // namespace torch_xla_triton::python
