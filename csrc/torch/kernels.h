// Our kernels in PyTorch's dispatcher. Each leaves other tensors to the kernel before it.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <pybind11/pybind11.h>

#include <functional>

#include "csrc/torch/view.h"

namespace torch_xla_triton::tensors {

// One call of an operator.
struct OperatorCall {
  const c10::OperatorHandle& op;
  c10::DispatchKeySet keys;
  torch::jit::Stack& stack;
  const c10::SafeKernelFunction& before;
  // Where the arguments start on the stack, and later the results.
  size_t first;

  c10::IValue& operator[](size_t index) const { return stack[first + index]; }
  size_t size() const { return stack.size() - first; }
  void PassOn() const { before.callBoxed(op, keys, &stack); }
  void Return(c10::IValue result) const {
    stack.resize(first);
    stack.push_back(std::move(result));
  }
};

// `name` is such as "sum" or "sum.dim_IntList", or starts with a namespace other than PyTorch's.
c10::OperatorHandle FindOperator(const std::string& name);
void Override(const std::string& name, c10::DispatchKey key,
              std::function<void(const OperatorCall&)> kernel, const char* file = __builtin_FILE());
// The operator, dispatch key and source file of each `Override` since the last call. With these,
// dispatch/registry.py lists and checks the layers that are written in C++.
std::vector<std::tuple<std::string, std::string, std::string>> TakeOverrides();

void InstallViewKernels();
void InstallResizingKernels();
void InstallEmptyKernels();
void InstallReadKernels();
// From then on, an operator's calls on XLA go from `key` to the user's dispatch mode, if any.
void ShowToModes(const std::string& name, c10::DispatchKey key);

enum class Promotion {
  kToCommon,
  // An integer common dtype becomes the default floating-point one.
  kToFloat,
  // Only if the common dtype is an integer's, or for an operand with no dimensions.
  kOfIntegers,
  // Numbers count towards the common dtype, but stay as they are.
  kOfTensors,
};
// `operands` are the positions of the arguments that take part.
void PromoteOperands(const std::string& name, Promotion promotion, std::vector<size_t> operands);
// For a sum or difference of 16-bit floats that has a number, as an operand or as its `alpha`.
void AddNumbersInFloat32(const std::string& name);
// Gives the tensors of a `cat` their common dtype.
void PromoteConcatenations();
// A missing limit of `clamp` is an infinity, where torch_xla takes the largest finite number.
void ClampToInfinities(const std::string& name);
// Floats reach uint8 through int64, as on CUDA, and so wrap around where XLA would clamp them.
void WrapCastsToBytes();

// Gives a call with a complex tensor, number or dtype to `formula`, as a dict of its arguments. If
// that is None or gives NotImplemented, the operator runs on the CPU. `takes_single_precision`
// exempts calls that have neither a complex Python number nor double precision.
void DivertComplex(const std::string& name, bool takes_single_precision, pybind11::object formula);
// Keeps the imaginary part in reads of complex128, and in casts to bool.
void RepairComplexCopies();

// Lets an operator's first argument have no dimensions. Its results then have the shape of the
// argument at `shaped_like`.
void TakeScalars(const std::string& name, size_t shaped_like);

}  // namespace torch_xla_triton::tensors
