// What `_tensors`, which starts a graph, asks of `_C`, which executes it on one of torch_xla's
// threads. torch_xla passes nothing between the two.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

namespace torch_xla_triton {

struct ExecutionRequest {
  // The positions of the arguments that must outlive the execution, in ascending order.
  std::vector<int64_t> kept;
  // Called once the program is known to fit, before any argument is donated.
  std::function<void()> on_admission;
};

// Applies to the executions of the calling thread. Null ends that.
using SetExecutionRequest = void(const ExecutionRequest*);

}  // namespace torch_xla_triton
