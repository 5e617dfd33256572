#include "csrc/cuda/driver.h"

#include <dlfcn.h>

#include <string>

namespace torch_xla_triton::cuda {
namespace {

void* FindSymbol(void* library, const char* name) {
  void* symbol = dlsym(library, name);
  if (symbol == nullptr) {
    throw std::runtime_error(std::string("the NVIDIA driver has no ") + name +
                             ": install a driver for CUDA 12 or later");
  }
  return symbol;
}

Driver LoadDriver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) throw DriverNotInstalled(dlerror());
  Driver driver;
#define TORCH_XLA_TRITON_LOAD(name, suffix, ...) \
  driver.name = reinterpret_cast<decltype(driver.name)>(FindSymbol(library, #name suffix));
  TORCH_XLA_TRITON_DRIVER_FUNCTIONS(TORCH_XLA_TRITON_LOAD)
#undef TORCH_XLA_TRITON_LOAD
  return driver;
}

}  // namespace

const Driver& GetDriver() {
  static const Driver driver = LoadDriver();
  return driver;
}

void Check(Result result, const char* call) {
  if (result == 0) return;
  const char* name = nullptr;
  const char* description = nullptr;
  GetDriver().cuGetErrorName(result, &name);
  GetDriver().cuGetErrorString(result, &description);
  throw std::runtime_error(std::string(call) + " failed with " +
                           (name ? name : "CUDA error " + std::to_string(result)) + ": " +
                           (description ? description : "no description"));
}

ScopedContext::ScopedContext(Context context) { CUDA_CALL(cuCtxPushCurrent, context); }

ScopedContext::~ScopedContext() {
  Context popped;
  GetDriver().cuCtxPopCurrent(&popped);
}

Context ContextOf(Stream stream) {
  Context context;
  CUDA_CALL(cuStreamGetCtx, stream, &context);
  return context;
}

}  // namespace torch_xla_triton::cuda
