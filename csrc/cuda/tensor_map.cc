#include "csrc/cuda/tensor_map.h"

#include "csrc/cuda/driver.h"

namespace torch_xla_triton::cuda {

void EncodeTensorMap(const TensorMapSpec& spec, void* destination) {
  constexpr uint32_t kEveryElement[kMaxTensorMapRank] = {1, 1, 1, 1, 1};
  constexpr int kNoInterleave = 0;
  constexpr int kPromote128BytesToL2 = 2;
  // The driver takes no stride for the innermost dimension.
  CUDA_CALL(cuTensorMapEncodeTiled, destination, spec.element_type, spec.rank, spec.address,
            spec.sizes.data(), spec.byte_strides.data() + 1, spec.box.data(), kEveryElement,
            kNoInterleave, spec.swizzle, kPromote128BytesToL2, spec.nan_padding);
}

}  // namespace torch_xla_triton::cuda
