#include "csrc/ffi/gpu_launch.h"

#include <algorithm>
#include <atomic>
#include <optional>

namespace torch_xla_triton {
namespace {

std::atomic<int64_t> handler_calls{0};

}  // namespace

GpuLaunch::GpuLaunch(cuda::Stream stream, const KernelCall& call)
    : stream(stream),
      kernel(cuda::FindKernel(call.digest)),
      grid(ParseGrid(call.grid.begin(), call.grid.size())),
      description(call.parameters) {
  handler_calls.fetch_add(1, std::memory_order_relaxed);
}

void GpuLaunch::Pack(const std::vector<Buffer>& buffers) {
  const std::vector<size_t>& sizes = kernel.image().parameter_sizes;
  std::optional<cuda::ScopedContext> for_encoding;
  if (std::count(sizes.begin(), sizes.end(), cuda::kTensorMapBytes)) {
    for_encoding.emplace(cuda::ContextOf(stream));
  }
  parameters =
      PackParameters(description.begin(), description.size(), buffers, cuda::EncodeTensorMap);
  // The driver reads as many parameters as the cubin declares, whatever it is given.
  if (!std::equal(sizes.begin(), sizes.end(), parameters.begin(), parameters.end(),
                  [](size_t size, const Parameter& given) { return size == given.size; })) {
    throw std::invalid_argument("its custom call does not match its parameters");
  }
}

void** GpuLaunch::Pointers() {
  pointers_.resize(parameters.size());
  for (size_t i = 0; i < pointers_.size(); ++i) pointers_[i] = parameters[i].bytes;
  return pointers_.data();
}

int64_t GpuHandlerCalls() { return handler_calls.load(); }

}  // namespace torch_xla_triton
