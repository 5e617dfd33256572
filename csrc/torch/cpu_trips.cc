#include "csrc/torch/cpu_trips.h"

#include <ATen/native/CPUFallback.h>

#include "csrc/torch/required_imports.h"

namespace torch_xla_triton::tensors {
namespace {

// Never destroyed, since it holds a function of Python's.
auto& report_trip = *new std::function<void(std::string, bool)>;

void Report(const c10::OperatorHandle& op, bool is_counted) {
  // That one is `item()`, which is a read.
  if (op.operator_name().name != "aten::_local_scalar_dense")
    report_trip(c10::toString(op.operator_name()), is_counted);
}

void FallBackForTorchXla(const c10::OperatorHandle& op, torch::jit::Stack* stack,
                         bool error_on_views, c10::DispatchKey key) {
  Report(op, true);
  at::native::cpu_fallback(op, stack, error_on_views, key);
}

}  // namespace

void WatchCpuTrips(const std::string& torch_xla, std::function<void(std::string, bool)> on_trip) {
  report_trip = std::move(on_trip);
  const char* cpu_fallback =
      "_ZN2at6native12cpu_fallbackERKN3c1014OperatorHandleEPSt6vectorINS1_6IValueESaIS6_EEbNS1_"
      "11DispatchKeyE";
  ReplaceRequiredImport(torch_xla, cpu_fallback, FallBackForTorchXla);
}

void RunOnCpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  Report(op, false);
  at::native::cpu_fallback(op, stack);
}

}  // namespace torch_xla_triton::tensors
