// A kernel call with its buffers' addresses filled in, ready for the driver.
#pragma once

#include <cstdint>
#include <vector>

#include "csrc/cuda/kernel.h"
#include "csrc/ffi/kernel_call.h"

namespace torch_xla_triton {

struct GpuLaunch {
  GpuLaunch(cuda::Stream stream, const KernelCall& call);
  GpuLaunch(const GpuLaunch&) = delete;

  // Fills `parameters`. It may be called again with other buffers.
  void Pack(const std::vector<Buffer>& buffers);

  // A pointer to each parameter, as the driver takes them. Valid until the next `Pack`.
  void** Pointers();

  void Enqueue() { kernel.Launch(stream, grid, Pointers()); }

  cuda::Stream stream;
  const cuda::Kernel& kernel;
  cuda::Dim3 grid;
  Words description;
  std::vector<Parameter> parameters;

 private:
  std::vector<void*> pointers_;
};

// How many of those have been made. Replaying a CUDA graph makes none.
int64_t GpuHandlerCalls();

}  // namespace torch_xla_triton
