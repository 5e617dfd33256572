// Lists objects that `gc.get_objects` leaves out, because `gc.freeze` has hidden them.
#pragma once

#include "csrc/torch/calls.h"

namespace torch_xla_triton::python {

// Every object of these types that the garbage collector tracks. What is frozen stays frozen, and
// nothing else becomes so.
py::list LiveObjects(py::tuple types);

}  // namespace torch_xla_triton::python
