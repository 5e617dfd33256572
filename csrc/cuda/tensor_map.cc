#include "csrc/cuda/tensor_map.h"

#include <cstring>

#include "csrc/cuda/driver.h"

namespace torch_xla_triton::cuda {

void EncodeTensorMap(const TensorMapSpec& spec, void* destination) {
  constexpr uint32_t kEveryElement[kMaxTensorMapRank] = {1, 1, 1, 1, 1};
  constexpr int kNoInterleave = 0;
  constexpr int kPromote128BytesToL2 = 2;
  alignas(64) unsigned char map[kTensorMapBytes];
  // The driver takes no stride for the innermost dimension.
  CUDA_CALL(cuTensorMapEncodeTiled, map, spec.element_type, spec.rank, spec.address,
            spec.sizes.data(), spec.byte_strides.data() + 1, spec.box.data(), kEveryElement,
            kNoInterleave, spec.swizzle, kPromote128BytesToL2, spec.nan_padding);
  std::memcpy(destination, map, sizeof(map));
}

}  // namespace torch_xla_triton::cuda
