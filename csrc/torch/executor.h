// Runs torch_xla's graphs by our rules. runtime/execution.py states them.
#pragma once

#include <functional>
#include <string>

#include "csrc/linking/execution_request.h"
#include "csrc/torch/view.h"

namespace torch_xla_triton::tensors {

struct ExecutorOptions {
  // The files of torch_xla's extension, and of PyTorch's library.
  std::string torch_xla, libtorch;
  SetExecutionRequest* set_request;
  // Calls torch_xla's sync of every device, and waits. Its C++ is not exported.
  std::function<void()> sync;
  // Drops torch_xla's reference to the last collective, which would count as a reader.
  std::function<void()> forget_collectives;
  // Called after a graph has failed to start, with the time of the newest value that was being
  // read, or 0 for a sync. Gives what to tell the user.
  std::function<std::string(int64_t)> recover;
};

void InstallExecutor(ExecutorOptions options);

// Each of these returns once the graph is sure to start. If it cannot, no buffer is lost.

// `start` calls one of torch_xla's syncs.
void Sync(const std::function<void()>& start);
// Gives the XLA tensors among `tensors` their buffers.
void Compute(const std::vector<Tensor>& tensors);
// `start` runs a compiled graph on `inputs`. It may reuse the buffers at the positions `given_up`.
void RunRecorded(const std::vector<Tensor>& inputs, const std::vector<int64_t>& given_up,
                 const std::function<void()>& start);

}  // namespace torch_xla_triton::tensors
