// What `_tensors`, which starts a graph, asks of `_C`, which executes it on one of torch_xla's
// threads. torch_xla passes nothing between the two.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

namespace torch_xla_triton {

// While it lives, large uploads leave room for an execution that has yet to take its memory.
using Reservation = std::shared_ptr<void>;
// Admits another execution of one program, given its `kept`. Any thread may call it, and it never
// waits. It gives null if only the full check can tell.
using QuickCheck = std::function<Reservation(const std::vector<int64_t>& kept)>;

// Who has asked for an execution, and when.
struct Starter {
  std::thread::id thread = std::this_thread::get_id();
  std::chrono::steady_clock::time_point time = std::chrono::steady_clock::now();
};

struct ExecutionRequest {
  Starter starter;
  // The positions of the arguments that must outlive the execution, in ascending order.
  std::vector<int64_t> kept;
  // Called once the program is known to fit, before any argument is donated.
  std::function<void(QuickCheck)> on_admission;
  // If there is one, the execution has been admitted already, and `on_admission` is not called.
  Reservation reservation;
};

// Applies to the executions of the calling thread. Null ends that.
using SetExecutionRequest = void(ExecutionRequest*);

}  // namespace torch_xla_triton
