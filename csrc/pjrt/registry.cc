#include "csrc/pjrt/registry.h"

#include <stdexcept>
#include <string_view>

#include "csrc/ffi/errors.h"
#include "csrc/ffi/record_abi.h"
#include "csrc/pjrt/plugin.h"

namespace torch_xla_triton {
namespace {

// No package ships the headers of these two extensions.
struct GpuRegisterArgs {
  size_t struct_size;
  const char* name;
  size_t name_size;
  int api_version;
  XLA_FFI_Handler_Bundle stages;
};

struct GpuCustomCallExtension {
  PJRT_Extension_Base base;
  PJRT_Error* (*register_handler)(GpuRegisterArgs*);
};

struct FfiRegisterArgs {
  size_t struct_size;
  const char* name;
  size_t name_size;
  XLA_FFI_Handler* execute;
  const char* platform;
  size_t platform_size;
  XLA_FFI_Handler_Traits traits;
};

struct FfiExtension {
  PJRT_Extension_Base base;
  void* unused[2];
  PJRT_Error* (*register_handler)(FfiRegisterArgs*);
};

template <typename Extension>
const Extension* FindExtension(const PJRT_Api& plugin, PJRT_Extension_Type type) {
  for (const PJRT_Extension_Base* base = plugin.extension_start; base; base = base->next) {
    if (base->type == type && base->struct_size >= sizeof(Extension)) {
      return reinterpret_cast<const Extension*>(base);
    }
  }
  return nullptr;
}

// The PJRT extensions know four stages. The plugin's FFI table registers all five, and the plugin
// shows that table to a handler when it asks for the handler's metadata.
const XLA_FFI_Api* FindFfiApi(const PJRT_Api& plugin, XLA_FFI_Handler* any_handler) {
  static const XLA_FFI_Api* api;
  static XLA_FFI_Handler* delegate;
  delegate = any_handler;
  XLA_FFI_Handler* probe = [](XLA_FFI_CallFrame* frame) {
    api = frame->api;
    return delegate(frame);
  };
  if (!api) RegisterHandler(plugin, "torch_xla_triton_probe", {nullptr, nullptr, nullptr, probe});
  if (!api) throw std::runtime_error("the plugin did not show its FFI table");
  return api;
}

}  // namespace

void RegisterHandler(const PJRT_Api& plugin, const std::string& name,
                     const XLA_FFI_Handler_Bundle& stages) {
  if (auto* gpu =
          FindExtension<GpuCustomCallExtension>(plugin, PJRT_Extension_Type_Gpu_Custom_Call)) {
    constexpr int kTypedFfi = 1;
    GpuRegisterArgs args{sizeof(args), name.data(), name.size(), kTypedFfi, stages};
    return CheckPjrt(plugin, gpu->register_handler(&args));
  }
  auto* host = FindExtension<FfiExtension>(plugin, PJRT_Extension_Type_FFI);
  if (host == nullptr) throw std::runtime_error("the plugin takes no FFI handlers");
  if (stages.instantiate || stages.prepare || stages.initialize) {
    throw std::runtime_error("the host plugin takes only the execute stage of '" + name + "'");
  }
  constexpr std::string_view kHost = "Host";
  FfiRegisterArgs args{
      sizeof(args), name.data(), name.size(), stages.execute, kHost.data(), kHost.size(), 0};
  CheckPjrt(plugin, host->register_handler(&args));
}

void RegisterRecordingHandler(const PJRT_Api& plugin, const std::string& name,
                              XLA_FFI_Handler* execute, XLA_FFI_Handler* record) {
  const XLA_FFI_Api* api = FindFfiApi(plugin, execute);
  constexpr std::string_view kCuda = "CUDA";
  record::RegisterArgs args{sizeof(args),
                            nullptr,
                            {name.data(), name.size()},
                            {kCuda.data(), kCuda.size()},
                            {nullptr, nullptr, nullptr, execute},
                            record,
                            0};
  CheckFfi(api,
           api->XLA_FFI_Handler_Register(reinterpret_cast<XLA_FFI_Handler_Register_Args*>(&args)));
}

}  // namespace torch_xla_triton
