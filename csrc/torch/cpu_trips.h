// Operators that run on the CPU. See Note [Trips to the CPU] in dispatch/cpu_trips.py.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <functional>
#include <string>

namespace torch_xla_triton::tensors {

// `on_trip` gets the operator's name, and whether torch_xla has counted the trip already.
void WatchCpuTrips(const std::string& torch_xla, std::function<void(std::string, bool)> on_trip);
// Copies the arguments to the CPU, runs the operator there, and copies the results back.
void RunOnCpu(const c10::OperatorHandle& op, torch::jit::Stack* stack);

}  // namespace torch_xla_triton::tensors
