#include "csrc/ffi/legacy_handler.h"

#include <map>
#include <mutex>

#include "csrc/ffi/kernel_call.h"

namespace torch_xla_triton {
namespace {

std::mutex functions_mutex;
auto& functions = *new std::map<std::string, LegacyFunction, std::less<>>;

LegacyFunction FindFunction(std::string_view name) {
  std::lock_guard lock(functions_mutex);
  auto found = functions.find(name);
  return found == functions.end() ? nullptr : found->second;
}

ffi::Error Execute(void* stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   std::string_view name, std::string_view opaque) {
  LegacyFunction function = FindFunction(name);
  if (function == nullptr) {
    return ffi::Error::InvalidArgument("no legacy function is named '" + std::string(name) + "'");
  }
  std::vector<void*> addresses;
  for (const Buffer& buffer : CollectBuffers(operands, results)) {
    addresses.push_back(buffer.address);
  }
  function(stream, addresses.data(), opaque.data(), opaque.size());
  return ffi::Error::Success();
}

template <typename Binding>
auto BindLegacyCall(Binding binding) {
  return std::move(binding)
      .RemainingArgs()
      .RemainingRets()
      .template Attr<std::string_view>("function")
      .template Attr<std::string_view>("opaque");
}

}  // namespace

void AddLegacyFunction(const std::string& name, LegacyFunction function) {
  std::lock_guard lock(functions_mutex);
  functions[name] = function;
}

XLA_FFI_Error* ExecuteLegacyOnGpu(XLA_FFI_CallFrame* frame) {
  static auto* handler =
      BindLegacyCall(ffi::Ffi::Bind().Ctx<ffi::PlatformStream<void*>>()).To(Execute).release();
  return handler->Call(frame);
}

XLA_FFI_Error* ExecuteLegacyOnHost(XLA_FFI_CallFrame* frame) {
  static auto* handler = BindLegacyCall(ffi::Ffi::Bind())
                             .To([](auto... arguments) { return Execute(nullptr, arguments...); })
                             .release();
  return handler->Call(frame);
}

}  // namespace torch_xla_triton
