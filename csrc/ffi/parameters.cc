#include "csrc/ffi/parameters.h"

#include <cstring>
#include <limits>
#include <stdexcept>

#include "csrc/ffi/reader.h"

namespace torch_xla_triton {
namespace {

constexpr int64_t kInt32Max = std::numeric_limits<int32_t>::max();

void* ReadAddress(Reader& reader, const std::vector<Buffer>& buffers) {
  const Buffer& buffer = buffers[reader.Read("buffer", 0, int64_t(buffers.size()) - 1)];
  // A buffer that is read as an operand was a separate tensor from every result. If XLA gave both
  // the same memory, the kernel would read its own writes.
  for (const Buffer& other : buffers) {
    if (!buffer.is_result && other.is_result && other.address == buffer.address && other.size > 0) {
      throw std::runtime_error(kInputSharesWithOutput);
    }
  }
  return static_cast<char*>(buffer.address) + reader.Read("offset", 0, buffer.size);
}

cuda::TensorMapSpec ReadTensorMap(Reader& reader, const std::vector<Buffer>& buffers) {
  cuda::TensorMapSpec spec{};
  spec.address = ReadAddress(reader, buffers);
  spec.element_type = reader.Read("element type", 0, kInt32Max);
  spec.swizzle = reader.Read("swizzle", 0, kInt32Max);
  spec.nan_padding = reader.Read("padding", 0, 1);
  spec.rank = reader.Read("rank", 1, cuda::kMaxTensorMapRank);
  for (int axis = 0; axis < spec.rank; ++axis) {
    spec.sizes[axis] = reader.Read("size", 1);
    spec.byte_strides[axis] = reader.Read("stride", 0);
    spec.box[axis] = reader.Read("box", 1, kInt32Max);
  }
  return spec;
}

}  // namespace

std::vector<Parameter> PackParameters(const int64_t* words, size_t word_count,
                                      const std::vector<Buffer>& buffers, TensorMapEncoder encode) {
  std::vector<Parameter> parameters;
  parameters.reserve(word_count / 3);
  for (Reader reader(words, word_count); !reader.done();) {
    Parameter& parameter = parameters.emplace_back();
    switch (reader.Read("parameter kind", kScalar, kTensorMap)) {
      case kScalar: {
        parameter.size = reader.Read("scalar size", 1, sizeof(int64_t));
        int64_t bits = reader.Read("scalar value");
        std::memcpy(parameter.bytes, &bits, parameter.size);
        break;
      }
      case kPointer: {
        void* address = ReadAddress(reader, buffers);
        parameter.size = sizeof(address);
        std::memcpy(parameter.bytes, &address, sizeof(address));
        break;
      }
      case kTensorMap:
        parameter.size = cuda::kTensorMapBytes;
        encode(ReadTensorMap(reader, buffers), parameter.bytes);
        break;
    }
  }
  return parameters;
}

std::array<unsigned, 3> ParseGrid(const int64_t* words, size_t word_count) {
  Reader reader(words, word_count);
  std::array<unsigned, 3> grid;
  for (unsigned& size : grid) size = reader.Read("grid size", 1, kInt32Max);
  if (!reader.done()) Damaged("the grid has more than three sizes");
  return grid;
}

}  // namespace torch_xla_triton
