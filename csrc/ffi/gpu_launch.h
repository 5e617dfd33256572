// A kernel call with its buffers' addresses filled in, ready for the driver.
#pragma once

#include <cstdint>
#include <vector>

#include "csrc/cuda/kernel.h"
#include "csrc/ffi/kernel_call.h"

namespace torch_xla_triton {

struct GpuLaunch {
  GpuLaunch(cuda::Stream stream, const KernelCall& call, const std::vector<Buffer>& buffers);

  // A pointer to each parameter.
  std::vector<void*> Values();

  void Enqueue(cuda::Stream stream) { kernel.Launch(stream, grid, Values().data()); }

  const cuda::Kernel& kernel;
  cuda::Dim3 grid;
  std::vector<Parameter> parameters;
};

// How often a kernel was launched or recorded. Replaying a CUDA graph adds nothing.
int64_t GpuHandlerCalls();

}  // namespace torch_xla_triton
