// Loaded kernels. HLO names a kernel by its digest, so a cubin is held once however many graphs
// and launches use it. Kernels are loaded while tracing, never during stream capture.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "csrc/cuda/driver.h"

namespace torch_xla_triton::cuda {

using Dim3 = std::array<unsigned, 3>;

struct KernelImage {
  std::string symbol;
  std::string cubin;
  std::vector<size_t> parameter_sizes;
  unsigned threads;
  unsigned shared_bytes;
  Dim3 cluster;
  bool cooperative;

  bool clustered() const { return cluster != Dim3{1, 1, 1}; }
};

// A launch in the driver's terms.
struct Configuration {
  Function function;
  Dim3 blocks;
  unsigned threads;
  unsigned shared_bytes;
  std::vector<LaunchAttribute> attributes;
};

class Kernel {
 public:
  // Loads `image` into the primary context of each device, which is the context XLA uses.
  Kernel(KernelImage image, const std::vector<int>& ordinals);

  const KernelImage& image() const { return image_; }

  // How many blocks one multiprocessor runs at once, which bounds a cooperative grid.
  int BlocksPerMultiprocessor() const;

  // `grid` counts Triton programs: clusters, not blocks.
  Configuration Configure(Context context, Dim3 grid) const;
  void Launch(Stream stream, Dim3 grid, void** parameters) const;

 private:
  KernelImage image_;
  std::vector<std::pair<Context, Function>> functions_;
};

// Both are thread-safe, and the references live as long as the process.
const Kernel& LoadKernel(const std::string& digest, KernelImage image,
                         const std::vector<int>& ordinals);
const Kernel& FindKernel(std::string_view digest);

}  // namespace torch_xla_triton::cuda
