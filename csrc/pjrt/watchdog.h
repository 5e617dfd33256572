// Ends a rank whose programs no longer finish, as PyTorch's watchdog does for its NCCL groups.
//
// XLA's collectives wait for a missing rank for ever, and nothing can cancel them. torch_xla may
// hold the GIL while it waits for one, so this cannot be a thread of Python's.
#pragma once

#include <chrono>
#include <memory>

#include "pjrt_c_api.h"

namespace torch_xla_triton {

// From now on, the process ends if it has executions, and none finishes for so long. Of several
// timeouts, the longest holds.
void WatchExecutions(std::chrono::duration<double> timeout);

// An execution lasts as long as this does. Null if executions are not watched.
using Watched = std::shared_ptr<void>;
Watched WatchExecution();

// Keeps `execution` until the device has finished it.
PJRT_Error* WatchUntilDone(const PJRT_Api& plugin, PJRT_Event* done, Watched execution);

}  // namespace torch_xla_triton
