#include "csrc/ffi/host_handler.h"

#include <cstring>

#include "csrc/ffi/batch.h"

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

void Interpret(const KernelCall& call, const std::vector<Buffer>& buffers) {
  GetInterpreter()(call.digest, ParseGrid(call.grid.begin(), call.grid.size()),
                   PackParameters(call.parameters.begin(), call.parameters.size(), buffers,
                                  EncodeForInterpreter),
                   buffers);
}

ffi::Error Execute(ffi::RemainingArgs operands, ffi::RemainingRets results, std::string_view name,
                   std::string_view digest, Words grid, Words parameters, Words aliases) {
  return ReportFailure({name}, [&] {
    Interpret({name, digest, grid, parameters}, CollectBuffers(operands, results, aliases));
  });
}

ffi::Error ExecuteBatch(ffi::RemainingArgs operands, ffi::RemainingRets results,
                        std::string_view /*key*/, ffi::Dictionary calls, Words steps,
                        Words aliases) {
  return ReportFailure(kWholeBatch, [&] {
    std::vector<Buffer> buffers = CollectBuffers(operands, results, aliases);
    ForEachStep(calls, steps, aliases, buffers,
                [](const Step& step) { Interpret(step.call, step.buffers); });
  });
}

}  // namespace

void SetInterpreter(Interpreter interpreter) { GetInterpreter() = std::move(interpreter); }

XLA_FFI_Error* ExecuteOnHost(XLA_FFI_CallFrame* frame) {
  static auto* handler = BindKernelCall(ffi::Ffi::Bind()).To(Execute).release();
  return handler->Call(frame);
}

XLA_FFI_Error* ExecuteBatchOnHost(XLA_FFI_CallFrame* frame) {
  static auto* handler = BindBatch(ffi::Ffi::Bind()).To(ExecuteBatch).release();
  return handler->Call(frame);
}

}  // namespace torch_xla_triton
