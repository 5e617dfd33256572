// Finds the trace of an earlier call with the same operator, arguments and modes.
// See Note [Repeated operators] in dispatch/repeats.py.
#pragma once

#include <c10/util/FunctionRef.h>

#include "csrc/torch/kernels.h"
#include "csrc/torch/traces.h"
#include "csrc/torch/words.h"

namespace torch_xla_triton::tensors {

// All that decides what a call adds to the graph. It needs the lock of exclusive.h.
class CallKey : public Words {
 public:
  // `function` is the address of anything that stands for what is called.
  explicit CallKey(const void* function);

  using Words::Add;
  void Add(const c10::IValue& argument);
  // It has to last until `Call`.
  void Add(const Tensor& tensor);
  // For a call that passes through the dispatcher's layers.
  void AddModes(c10::DispatchKeySet keys);

  // The results of `trace_in_full`, or the like of them from an earlier call's trace.
  Results Call(c10::function_ref<Results()> trace_in_full);

 private:
  void AddDevice(c10::Device device);
  // A wrapper gets its value, and the value a node. False if it cannot be an operand of a trace.
  bool AddValue(const Tensor& tensor);

  c10::SmallVector<const Tensor*, 4> tensors_;
  Operands operands_;
  std::optional<c10::Device> device_;
  // False once it has met something that it cannot describe.
  bool is_complete_;
  bool are_all_known_ = true;
};

// `call.PassOn()`, for an operator that writes nothing and gives only new tensors.
void PassOnOrRepeat(const OperatorCall& call);

}  // namespace torch_xla_triton::tensors

namespace torch_xla_triton::python {

void BindRepeats(pybind11::module_& module);

}  // namespace torch_xla_triton::python
