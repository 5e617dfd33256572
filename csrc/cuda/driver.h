// The part of the CUDA driver API that we call. It is declared here and loaded at run time, so
// that the package builds with no CUDA toolkit and imports with no driver.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>

namespace torch_xla_triton::cuda {

using Result = int;
using Context = struct OpaqueContext*;
using Module = struct OpaqueModule*;
using Function = struct OpaqueFunction*;
using Stream = struct OpaqueStream*;
using Event = struct OpaqueEvent*;
using GraphHandle = struct OpaqueGraph*;
using GraphNode = struct OpaqueGraphNode*;
using GraphExecutable = struct OpaqueGraphExecutable*;

struct LaunchAttribute {
  int id;
  alignas(8) unsigned value[16];
};

struct LaunchConfig {
  unsigned grid[3];
  unsigned block[3];
  unsigned shared_bytes;
  Stream stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct KernelNodeParameters {
  Function function;
  unsigned grid[3];
  unsigned block[3];
  unsigned shared_bytes;
  void** parameters;
  void* unused[3];
};

// X(name, suffix of the exported symbol, parameters...)
#define TORCH_XLA_TRITON_DRIVER_FUNCTIONS(X)                                                   \
  X(cuInit, "", unsigned)                                                                      \
  X(cuDriverGetVersion, "", int*)                                                              \
  X(cuGetErrorName, "", Result, const char**)                                                  \
  X(cuGetErrorString, "", Result, const char**)                                                \
  X(cuDeviceGetCount, "", int*)                                                                \
  X(cuDeviceGet, "", int*, int)                                                                \
  X(cuDeviceGetName, "", char*, int, int)                                                      \
  X(cuDeviceGetAttribute, "", int*, int, int)                                                  \
  X(cuDeviceTotalMem, "_v2", size_t*, int)                                                     \
  X(cuDevicePrimaryCtxRetain, "", Context*, int)                                               \
  X(cuCtxPushCurrent, "_v2", Context)                                                          \
  X(cuCtxPopCurrent, "_v2", Context*)                                                          \
  X(cuModuleLoadData, "", Module*, const void*)                                                \
  X(cuModuleGetFunction, "", Function*, Module, const char*)                                   \
  X(cuFuncSetAttribute, "", Function, int, int)                                                \
  X(cuOccupancyMaxActiveBlocksPerMultiprocessor, "", int*, Function, int, size_t)              \
  X(cuLaunchKernelEx, "", const LaunchConfig*, Function, void**, void**)                       \
  X(cuGraphCreate, "", GraphHandle*, unsigned)                                                 \
  X(cuGraphDestroy, "", GraphHandle)                                                           \
  X(cuGraphAddKernelNode, "_v2", GraphNode*, GraphHandle, const GraphNode*, size_t,            \
    const KernelNodeParameters*)                                                               \
  X(cuGraphKernelNodeSetAttribute, "", GraphNode, int, const void*)                            \
  X(cuGraphInstantiateWithFlags, "", GraphExecutable*, GraphHandle, unsigned long long)        \
  X(cuGraphExecDestroy, "", GraphExecutable)                                                   \
  X(cuGraphExecKernelNodeSetParams, "_v2", GraphExecutable, GraphNode,                         \
    const KernelNodeParameters*)                                                               \
  X(cuGraphLaunch, "", GraphExecutable, Stream)                                                \
  X(cuStreamGetCtx, "", Stream, Context*)                                                      \
  X(cuStreamSynchronize, "", Stream)                                                           \
  X(cuMemcpyAsync, "", void*, const void*, size_t, Stream)                                     \
  X(cuMemHostAlloc, "", void**, size_t, unsigned)                                              \
  X(cuMemsetD8Async, "", void*, unsigned char, size_t, Stream)                                 \
  X(cuEventCreate, "", Event*, unsigned)                                                       \
  X(cuEventDestroy, "_v2", Event)                                                              \
  X(cuEventRecord, "", Event, Stream)                                                          \
  X(cuEventSynchronize, "", Event)                                                             \
  X(cuEventElapsedTime, "", float*, Event, Event)                                              \
  X(cuTensorMapEncodeTiled, "", void*, int, uint32_t, void*, const uint64_t*, const uint64_t*, \
    const uint32_t*, const uint32_t*, int, int, int, int)

struct Driver {
#define TORCH_XLA_TRITON_DECLARE(name, suffix, ...) Result (*name)(__VA_ARGS__);
  TORCH_XLA_TRITON_DRIVER_FUNCTIONS(TORCH_XLA_TRITON_DECLARE)
#undef TORCH_XLA_TRITON_DECLARE
};

struct DriverNotInstalled : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Loads libcuda on first use.
const Driver& GetDriver();

// Throws std::runtime_error, naming `call`, unless `result` is success.
void Check(Result result, const char* call);

#define CUDA_CALL(name, ...) \
  ::torch_xla_triton::cuda::Check(::torch_xla_triton::cuda::GetDriver().name(__VA_ARGS__), #name)

class ScopedContext {
 public:
  explicit ScopedContext(Context context);
  ~ScopedContext();
  ScopedContext(const ScopedContext&) = delete;
  ScopedContext& operator=(const ScopedContext&) = delete;
};

Context ContextOf(Stream stream);

}  // namespace torch_xla_triton::cuda
