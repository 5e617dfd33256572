// The node of a computation that was called before, made after a pattern. See patterns.h.
// Both functions need the GIL and the lock of exclusive.h.
#pragma once

#include "csrc/torch/calls.h"
#include "csrc/torch/view.h"

namespace torch_xla_triton::tensors {

// The bare results of a new node. Nothing unless it has a pattern that fits.
std::optional<std::vector<Tensor>> RepeatCall(pybind11::handle operation,
                                              pybind11::handle computation,
                                              const std::vector<Tensor>& operands);

// Keeps a pattern of the call that has just given `results`, for as long as `computation` lives.
void NoteCall(pybind11::handle operation, pybind11::handle computation,
              const std::vector<Tensor>& results);

}  // namespace torch_xla_triton::tensors
