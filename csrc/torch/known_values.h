// Reads that the host can answer by itself.
//
// Note [Known values]
//
// Code written for CUDA often asks about its batch: `(labels != -100).sum().item()`, `mask.all()`.
// As a graph, such a read queues behind the last step. The GPU would then idle while the rest of
// this step is traced, and the host while it runs.
//
// So a small integer tensor that came from the host, or was made from numbers, keeps a formula: a
// copy of the upload, and the operators since. `item` and `equal` follow the formula with PyTorch's
// CPU kernels. Integer arithmetic is exact, so the answer is the device's. A single float has a
// formula too, but only until something computes with it. Operators take part if they are declared
// as `known`. None of those divides or indexes, since the device answers bad operands of those in
// its own way.
//
// The lazy graph is traced as ever, and everything else uses the device's value, even `cpu()`.
#pragma once

#include <functional>
#include <string>

#include "csrc/torch/view.h"

namespace torch_xla_triton::tensors {

// Makes an operator's result known wherever its arguments are.
enum class Step {
  // It copies or casts its first argument, which may be on the CPU.
  kCopy,
  // It moves elements of any dtype, or makes them from numbers.
  kMove,
  // It computes, so its tensors and numbers must be integers or booleans.
  kArithmetic,
};
void FollowOnHost(const std::string& name, Step step);

// Lets `item` and `equal` answer from known values, whenever `may_answer` allows.
void AnswerFromKnownValues(std::function<bool()> may_answer);

// Makes `part` known if `source` is. It has the elements of `source` from `starts` on.
void FollowPart(const Tensor& source, at::IntArrayRef starts, const Tensor& part);

// A bare value as a CPU tensor, which must not be written. Undefined if it is not known.
Tensor KnownValue(const Tensor& value);

}  // namespace torch_xla_triton::tensors
