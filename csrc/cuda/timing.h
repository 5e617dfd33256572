// Timing a kernel for the autotuner.
#pragma once

#include <functional>

#include "csrc/cuda/driver.h"

namespace torch_xla_triton::cuda {

// The median time of `work` on `stream`, in milliseconds. `prepare` runs untimed before each run.
float MedianMilliseconds(Stream stream, const std::function<void()>& prepare,
                         const std::function<void()>& work);

}  // namespace torch_xla_triton::cuda
