// Lets one thread at a time use XLA tensors. See Note [Threads] in xla/locking.py.
#pragma once

#include <c10/core/DispatchKeySet.h>
#include <pybind11/pybind11.h>

namespace torch_xla_triton::tensors {

// Holds the one lock. A thread may take it again, and does not hold the GIL while it waits.
class Exclusive {
 public:
  Exclusive() : is_held_(true) { Acquire(); }
  // Only for an XLA tensor.
  explicit Exclusive(c10::DispatchKeySet keys)
      : is_held_(keys.has_backend(c10::BackendComponent::XLABit)) {
    if (is_held_) Acquire();
  }
  ~Exclusive() {
    if (is_held_) Release();
  }
  Exclusive(const Exclusive&) = delete;

  static void Acquire();
  static void Release();
  // Whether this thread holds the lock, and whether it does so just once.
  static bool IsHeld();
  static bool IsOutermost();

 private:
  const bool is_held_;
};

// Binds a function that runs under the lock.
template <typename Function>
void DefineLocked(pybind11::module_& module, const char* name, Function function) {
  module.def(name, std::move(function), pybind11::call_guard<Exclusive>());
}

// Releases the GIL, if this thread has it.
class WithoutGil {
 public:
  WithoutGil() : thread_(PyGILState_Check() ? PyEval_SaveThread() : nullptr) {}
  ~WithoutGil() noexcept(false) {
    if (thread_) PyEval_RestoreThread(thread_);
  }

 private:
  PyThreadState* const thread_;
};

// From then on every operator on XLA tensors holds the lock, whichever kernels it has by now.
void GuardOperators();
// The same for a function of torch_xla's extension.
void GuardFunction(pybind11::handle function);
// For a process that was forked after XLA had started.
void RefuseOperators();
// For the end of the process. Other threads that use XLA stop for good.
void StopOtherThreads();

// A `torch.OutOfMemoryError` if `failure` is about that, and a `RuntimeError` if not.
std::exception_ptr AsTorchsError(const std::string& failure, const std::string& advice = "");

}  // namespace torch_xla_triton::tensors
