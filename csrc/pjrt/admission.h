// Refuses work that does not fit in a device's memory, before it starts.
//
// XLA itself finds out only after it has taken the donated arguments, and after a wait of ten
// seconds for memory to be freed.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "csrc/linking/execution_request.h"
#include "pjrt_c_api.h"

namespace torch_xla_triton {

struct ProgramResult {
  int64_t bytes;
  // The parameter whose buffer it may take, or -1.
  int64_t donor;
};

void NoteResults(PJRT_LoadedExecutable* executable, std::vector<ProgramResult> results);
void ForgetExecutable(PJRT_LoadedExecutable* executable);

// Each gives the reason, if the memory is not there. `kept` is sorted, and is not donated.
std::optional<std::string> RefusalOf(const PJRT_Api& plugin,
                                     const PJRT_LoadedExecutable_Execute_Args& execution,
                                     const std::vector<int64_t>& kept);
std::optional<std::string> RefusalOf(const PJRT_Api& plugin,
                                     const PJRT_Client_BufferFromHostBuffer_Args& upload);

// For later executions of the same program on the same devices.
QuickCheck QuickCheckOf(const PJRT_Api& plugin,
                        const PJRT_LoadedExecutable_Execute_Args& execution);

// Follows an execution that has been queued, since it holds memory until it ends.
PJRT_Error* CountUntilDone(const PJRT_Api& plugin, PJRT_Event* done);

// Returns once no execution is left, or after a short time. It does not sleep, as CUDA's
// `synchronize` does not, since waking up can take longer than a small graph runs.
void SpinWhileRunning();

// The largest buffer that each of a client's devices could still be given.
int64_t LargestAllocation(const PJRT_Api& plugin, PJRT_Client* client);

}  // namespace torch_xla_triton
