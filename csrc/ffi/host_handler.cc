#include "csrc/ffi/host_handler.h"

#include <cstring>

#include "csrc/ffi/kernel_call.h"

namespace torch_xla_triton {
namespace {

// Never destroyed: it may own Python objects, which cannot be released after Python has exited.
Interpreter& GetInterpreter() {
  static auto* interpreter = new Interpreter;
  return *interpreter;
}

void EncodeForInterpreter(const cuda::TensorMapSpec& spec, void* destination) {
  const uint64_t words[] = {reinterpret_cast<uint64_t>(spec.address), spec.nan_padding};
  std::memcpy(destination, words, sizeof(words));
}

ffi::Error Execute(ffi::RemainingArgs operands, ffi::RemainingRets results, std::string_view name,
                   std::string_view digest, Words grid, Words parameters, Words aliases) {
  return ReportFailure(name, [&] {
    std::vector<Buffer> buffers = CollectBuffers(operands, results, aliases);
    GetInterpreter()(
        digest, ParseGrid(grid.begin(), grid.size()),
        PackParameters(parameters.begin(), parameters.size(), buffers, EncodeForInterpreter),
        buffers);
  });
}

}  // namespace

void SetInterpreter(Interpreter interpreter) { GetInterpreter() = std::move(interpreter); }

XLA_FFI_Error* ExecuteOnHost(XLA_FFI_CallFrame* frame) {
  static auto* handler = BindKernelCall(ffi::Ffi::Bind()).To(Execute).release();
  return handler->Call(frame);
}

}  // namespace torch_xla_triton
