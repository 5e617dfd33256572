// A kernel call with its buffers' addresses filled in, ready for the driver.
#pragma once

#include <cstdint>
#include <vector>

#include "csrc/cuda/kernel.h"
#include "csrc/ffi/kernel_call.h"

namespace torch_xla_triton {

struct GpuLaunch {
  GpuLaunch(cuda::Stream stream, const KernelCall& call, const std::vector<Buffer>& buffers);
  GpuLaunch(const GpuLaunch&) = delete;

  // Makes it the same call on other buffers.
  void Pack(const std::vector<Buffer>& buffers);

  void Enqueue() { kernel.Launch(stream, grid, values.data()); }

  cuda::Stream stream;
  const cuda::Kernel& kernel;
  cuda::Dim3 grid;
  Words description;
  std::vector<Parameter> parameters;
  // A pointer to each of them.
  std::vector<void*> values;
};

// How many of those have been made. Replaying a CUDA graph makes none.
int64_t GpuHandlerCalls();

}  // namespace torch_xla_triton
