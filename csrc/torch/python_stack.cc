#include "csrc/torch/python_stack.h"

#include <pybind11/pybind11.h>

#include <algorithm>

namespace torch_xla_triton::tensors {

PythonStack PythonStack::Current() {
  pybind11::gil_scoped_acquire gil;
  PythonStack stack;
  // Each running frame and its code are kept alive by the interpreter.
  for (PyFrameObject* frame = PyEval_GetFrame(); frame;) {
    PyCodeObject* code = PyFrame_GetCode(frame);
    stack.calls_.emplace_back(code, PyFrame_GetLasti(frame));
    Py_DECREF(code);
    frame = PyFrame_GetBack(frame);
    Py_XDECREF(frame);
  }
  std::reverse(stack.calls_.begin(), stack.calls_.end());
  return stack;
}

PythonStack::Progress PythonStack::Since(const PythonStack& earlier) const {
  auto [now, then] =
      std::mismatch(calls_.begin(), calls_.end(), earlier.calls_.begin(), earlier.calls_.end());
  if (now == calls_.end() || then == earlier.calls_.end()) return kOnward;
  // If one instruction calls other code than before, it runs a second time.
  if (now->first != then->first || now->second < then->second) return kLooped;
  while (++now != calls_.end() && ++then != earlier.calls_.end() && now->first == then->first) {
    if (now->second < then->second) return kCalledAgain;
  }
  return kOnward;
}

}  // namespace torch_xla_triton::tensors
