// Raises what PyTorch raises for a call's dtypes, shapes and arguments. See Note [Argument checks]
// in dispatch/argument_checks.py.
#pragma once

#include <pybind11/pybind11.h>

namespace torch_xla_triton::tensors {

// Whether the next call in this thread would be.
bool AreArgumentsChecked();

}  // namespace torch_xla_triton::tensors

namespace torch_xla_triton::python {

void BindArgumentChecks(pybind11::module_& module);

}  // namespace torch_xla_triton::python
