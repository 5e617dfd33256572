// The common cases of `Snapshot`'s walk in steps/watching.py, which `replay` takes in every call.
#pragma once

#include "csrc/torch/calls.h"

namespace torch_xla_triton::python {

// _tensors.pyi describes it.
void NoteItems(py::tuple state, py::handle visit, py::iterable items, py::handle name,
               int depth_left);

}  // namespace torch_xla_triton::python
