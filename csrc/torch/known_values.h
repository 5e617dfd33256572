// Values that the host can work out by itself. See Note [Known values] in tensors/known_values.py.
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
