// Turns a custom call's `parameters` attribute and buffers into the values a kernel takes.
//
// The attribute is a sequence of records, one for each kernel parameter:
//   kScalar     size in bytes, bits
//   kPointer    buffer, byte offset
//   kTensorMap  buffer, byte offset, element type, swizzle, NaN padding, rank,
//               then size, byte stride and box of each dimension, innermost first
// Buffers are numbered through the operands and on through the results.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "csrc/cuda/tensor_map.h"

namespace torch_xla_triton {

enum ParameterKind : int64_t { kScalar = 0, kPointer = 1, kTensorMap = 2 };

struct Buffer {
  void* address;
  size_t size;
  bool is_result;

  bool operator==(const Buffer& other) const {
    return address == other.address && size == other.size && is_result == other.is_result;
  }
};

inline constexpr char kInputSharesWithOutput[] =
    "XLA placed an input and a separate output in the same memory";

struct Parameter {
  unsigned char bytes[cuda::kTensorMapBytes];
  size_t size;
};

using TensorMapEncoder = void (*)(const cuda::TensorMapSpec&, void* destination);

// Both throw std::invalid_argument for a damaged attribute.
std::vector<Parameter> PackParameters(const int64_t* words, size_t word_count,
                                      const std::vector<Buffer>& buffers, TensorMapEncoder encode);
std::array<unsigned, 3> ParseGrid(const int64_t* words, size_t word_count);

}  // namespace torch_xla_triton
