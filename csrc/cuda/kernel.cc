#include "csrc/cuda/kernel.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <shared_mutex>

namespace torch_xla_triton::cuda {
namespace {

enum FunctionAttribute { kMaxDynamicSharedBytes = 8, kNonPortableClusterSize = 14 };
enum LaunchAttributeId { kCooperative = 2, kClusterDimensions = 4, kClusterScheduling = 5 };
constexpr unsigned kSpreadClusters = 1;
constexpr unsigned kMaxPortableClusterSize = 8;

struct Registry {
  std::shared_mutex mutex;
  std::map<std::string, Kernel, std::less<>> kernels;
};

// Never destroyed: XLA's threads may still be launching while the process exits.
Registry& GetRegistry() {
  static auto* registry = new Registry;
  return *registry;
}

}  // namespace

Kernel::Kernel(KernelImage image, const std::vector<int>& ordinals) : image_(std::move(image)) {
  for (int ordinal : ordinals) {
    int device;
    Context context;
    Module module;
    Function function;
    CUDA_CALL(cuDeviceGet, &device, ordinal);
    CUDA_CALL(cuDevicePrimaryCtxRetain, &context, device);
    ScopedContext scope(context);
    CUDA_CALL(cuModuleLoadData, &module, image_.cubin.data());
    CUDA_CALL(cuModuleGetFunction, &function, module, image_.symbol.c_str());
    CUDA_CALL(cuFuncSetAttribute, function, kMaxDynamicSharedBytes, image_.shared_bytes);
    if (image_.cluster[0] * image_.cluster[1] * image_.cluster[2] > kMaxPortableClusterSize) {
      CUDA_CALL(cuFuncSetAttribute, function, kNonPortableClusterSize, 1);
    }
    functions_.emplace_back(context, function);
  }
}

int Kernel::BlocksPerMultiprocessor() const {
  auto [context, function] = functions_.at(0);
  ScopedContext scope(context);
  int blocks;
  CUDA_CALL(cuOccupancyMaxActiveBlocksPerMultiprocessor, &blocks, function, image_.threads,
            image_.shared_bytes);
  return blocks;
}

Configuration Kernel::Configure(Context context, Dim3 grid) const {
  auto loaded = std::find_if(functions_.begin(), functions_.end(),
                             [context](const auto& entry) { return entry.first == context; });
  if (loaded == functions_.end()) {
    throw std::runtime_error("it is not loaded on the device that XLA runs it on");
  }

  // Programmatic dependent launch is never requested. XLA chooses the preceding kernel and reuses
  // its buffers, so what a kernel does before its own wait would race with it.
  const Dim3& cluster = image_.cluster;
  std::vector<LaunchAttribute> attributes;
  if (image_.cooperative) attributes.push_back({kCooperative, {1}});
  if (image_.clustered()) {
    attributes.push_back({kClusterDimensions, {cluster[0], cluster[1], cluster[2]}});
    attributes.push_back({kClusterScheduling, {kSpreadClusters}});
  }
  Dim3 blocks{grid[0] * cluster[0], grid[1] * cluster[1], grid[2] * cluster[2]};
  return {loaded->second, blocks, image_.threads, image_.shared_bytes, std::move(attributes)};
}

void Kernel::Launch(Stream stream, Dim3 grid, void** parameters) const {
  Context context = ContextOf(stream);
  auto [function, blocks, threads, shared_bytes, attributes] = Configure(context, grid);
  LaunchConfig config{
      {blocks[0], blocks[1], blocks[2]}, {threads, 1, 1}, shared_bytes, stream, attributes.data(),
      unsigned(attributes.size())};
  ScopedContext scope(context);
  CUDA_CALL(cuLaunchKernelEx, &config, function, parameters, nullptr);
}

const Kernel& LoadKernel(const std::string& digest, KernelImage image,
                         const std::vector<int>& ordinals) {
  // Loading can wait for the device, so launches must be able to go on meanwhile.
  static std::mutex loading;
  std::lock_guard one_load_at_a_time(loading);
  Registry& registry = GetRegistry();
  if (auto found = registry.kernels.find(digest); found != registry.kernels.end()) {
    return found->second;
  }
  Kernel kernel(std::move(image), ordinals);
  std::unique_lock lock(registry.mutex);
  return registry.kernels.emplace(digest, std::move(kernel)).first->second;
}

const Kernel& FindKernel(std::string_view digest) {
  Registry& registry = GetRegistry();
  std::shared_lock lock(registry.mutex);
  auto found = registry.kernels.find(digest);
  if (found == registry.kernels.end()) {
    throw std::runtime_error(
        "it is not loaded: a graph runs only in a process that has traced its launches");
  }
  return found->second;
}

}  // namespace torch_xla_triton::cuda
