#include <stdexcept>

#include "csrc/ffi/host_handler.h"
#include "csrc/ffi/legacy_handler.h"
#include "test/cpp/fake_ffi.h"
#include "test/cpp/testing.h"

namespace torch_xla_triton {
namespace {

using fake_ffi::Bytes;
using fake_ffi::BytesOf;
using fake_ffi::Call;
using fake_ffi::Words;

Call KernelCall(Words parameters) {
  return {{Bytes(64)},
          {Bytes(32)},
          {{"name", "add"},
           {"digest", "abc"},
           {"grid", Words{5, 3, 2}},
           {"parameters", parameters},
           {"aliases", Words{}}},
          {}};
}

std::string Front(const Parameter& parameter, size_t size) {
  return {reinterpret_cast<const char*>(parameter.bytes), size};
}

TEST(GivesTheInterpreterPackedParametersAndBuffers) {
  Call call = KernelCall({kPointer, 1, 8, kTensorMap, 0, 16, 7, 0, 1, 1, 4, 4, 4});
  int runs = 0;
  SetInterpreter([&](auto digest, auto grid, const auto& parameters, const auto& buffers) {
    ++runs;
    CHECK(digest == "abc" && grid == std::array<unsigned, 3>{5, 3, 2});
    CHECK(Front(parameters.at(0), 8) == BytesOf(call.results[0].data() + 8));
    CHECK(Front(parameters.at(1), 16) ==
          BytesOf(call.operands[0].data() + 16) + BytesOf(uint64_t{1}));
    CHECK(buffers.at(0).size == 64 && !buffers[0].is_result);
    CHECK(buffers.at(1).size == 32 && buffers[1].is_result);
  });
  CHECK(call.Run(ExecuteOnHost) == "" && runs == 1);
}

TEST(NamesTheKernelWhenTheInterpreterThrows) {
  SetInterpreter([](auto&&...) { throw std::runtime_error("IndexError"); });
  CHECK(KernelCall({}).Run(ExecuteOnHost) == "Triton kernel 'add' failed: IndexError");
  CHECK_CONTAINS(KernelCall({kScalar}).Run(ExecuteOnHost), "its custom call is damaged");
}

TEST(CallsALegacyFunctionWithItsStreamBuffersAndOpaqueBytes) {
  static std::vector<void*> pointers;
  static std::string opaque;
  AddLegacyFunction("copy", [](void* stream, void** buffers, const char* bytes, size_t size) {
    pointers = {stream, buffers[0], buffers[1]};
    opaque.assign(bytes, size);
  });
  int stream;
  const std::string with_zero_byte("a\0b", 3);
  Call call{{Bytes(4)}, {Bytes(4)}, {{"function", "copy"}, {"opaque", with_zero_byte}}, {&stream}};
  CHECK(call.Run(ExecuteLegacyOnGpu) == "" && opaque == with_zero_byte);
  CHECK(pointers == std::vector<void*>{&stream, call.operands[0].data(), call.results[0].data()});
  CHECK(call.Run(ExecuteLegacyOnHost) == "" && pointers[0] == nullptr);
  call.attributes["function"] = "absent";
  CHECK(call.Run(ExecuteLegacyOnHost) == "no legacy function is named 'absent'");
}

}  // namespace
}  // namespace torch_xla_triton
