// Starts one graph inside torch_xla's sync, so that nothing is lost if it cannot start.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "csrc/linking/execution_request.h"
#include "csrc/torch/ownership.h"
#include "csrc/torch/pending.h"

namespace torch_xla_triton::tensors {

inline constexpr char kNoValue[] =
    "An XLA tensor has no value: the graph that was to compute it failed while it ran, or it was "
    "left over from tracing a function. Drop the tensors and the exceptions of that earlier call.";

// The paths are the files of torch_xla's extension, and of PyTorch's library.
void InstallAttempts(const std::string& torch_xla, const std::string& libtorch,
                     SetExecutionRequest* set_request);

// Lets a thread queue a graph by itself, if it last waited for that graph within so many seconds of
// starting it. It would only wait for torch_xla's thread to wake up and do the same.
void AllowQueueingInCaller(double within_seconds);
// For a read, or any other wait for the device.
void NoteWait();

// The states are pending.
bool MayHaveChecks(const States& states);
// passes/reports.py knows this number, and puts the graph's report in its place.
torch::lazy::Value BlankReport();

// Each of these gives the error of a graph that did not start.

// `start` calls one of torch_xla's syncs, which is shown only `states`.
std::optional<std::string> Try(States states, const std::function<void()>& start,
                               std::optional<EndingHolders> of_part = std::nullopt);
// `start` runs a compiled graph, which must not reuse its parameters at the positions `kept`.
std::optional<std::string> TryRecorded(std::vector<int64_t> kept,
                                       const std::function<void()>& start);

}  // namespace torch_xla_triton::tensors
