// The steps of tracing that every launch takes. Each is bound as a `make_*` function, which takes
// torch's private functions and the rare cases as Python callables. _C.pyi describes them.
#pragma once

#include <pybind11/pybind11.h>

namespace torch_xla_triton::python {

void BindFresh(pybind11::module_& module);
void BindLazyValues(pybind11::module_& module);
void BindOverridable(pybind11::module_& module);
void BindShortcut(pybind11::module_& module);

}  // namespace torch_xla_triton::python
