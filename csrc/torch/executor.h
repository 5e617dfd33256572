// Runs torch_xla's graphs by our rules. runtime/execution.py states them.
#pragma once

#include <functional>
#include <string>

#include "csrc/linking/execution_request.h"
#include "csrc/torch/boundaries.h"
#include "csrc/torch/split.h"

namespace torch_xla_triton::tensors {

struct ExecutorOptions {
  // The files of torch_xla's extension, and of PyTorch's library.
  std::string torch_xla, libtorch;
  SetExecutionRequest* set_request;
  // Calls torch_xla's sync of every device, which may wait. Its C++ is not exported.
  std::function<void(bool)> sync;
  // Drops torch_xla's reference to the last collective, which would count as a reader.
  std::function<void()> forget_collectives;
  // Called after a graph has failed to start, with the time of the newest value that was being
  // read, or 0 for a sync. Gives what to tell the user.
  std::function<std::string(int64_t)> recover;
  // Is given pending values, how often their graph has run here, and whether it may be padded.
  // Gives them as uploads or as padded values, or nothing if their graph has to be compiled.
  std::function<std::vector<Tensor>(const std::vector<Tensor>&, int, bool)> run_varying;
};

void InstallExecutor(ExecutorOptions options);

// The last result of a graph with these results, if it may have checks. See Note [Checks].
Tensor ReportFor(const std::vector<Tensor>& results);
// If set, this thread's next read calls it with the values that it is about to read.
inline thread_local std::function<void(const std::vector<Tensor>&)> before_next_read;

// Each of these returns once the graph is sure to start. If it cannot, no buffer is lost.

// `start` calls one of torch_xla's syncs.
void Sync(const std::function<void()>& start);
// Computes what a sync would, for a program that has not asked. It needs the lock of exclusive.h.
void RunPending(Occasion occasion);
// For the parts of such a graph. `newest_read` is as for `recover`.
SplitGraph::Run RunnerOfParts(int64_t newest_read = 0);
// Gives the XLA tensors among `tensors` their buffers.
void Compute(const std::vector<Tensor>& tensors);
// `start` runs a compiled graph on `inputs`. It may reuse the buffers at the positions `given_up`.
void RunRecorded(const std::vector<Tensor>& inputs, const std::vector<int64_t>& given_up,
                 const std::function<void()>& start);

}  // namespace torch_xla_triton::tensors
