// Host TMA descriptors. One holds its tensor's address, so it is encoded at execution.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace torch_xla_triton::cuda {

constexpr size_t kTensorMapBytes = 128;
constexpr int kMaxTensorMapRank = 5;

// Dimensions run from the innermost outwards, as the driver wants them.
struct TensorMapSpec {
  void* address;
  int element_type;
  int swizzle;
  bool nan_padding;
  int rank;
  std::array<uint64_t, kMaxTensorMapRank> sizes;
  std::array<uint64_t, kMaxTensorMapRank> byte_strides;
  std::array<uint32_t, kMaxTensorMapRank> box;
};

// Writes kTensorMapBytes to `destination`.
void EncodeTensorMap(const TensorMapSpec& spec, void* destination);

}  // namespace torch_xla_triton::cuda
