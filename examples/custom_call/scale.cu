// Scales a vector, as an XLA FFI handler and as a legacy function. nvcc builds it for the GPU back
// end, and a C++ compiler for the host's.
#include <cstdint>
#include <cstring>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

#ifdef __CUDACC__
__global__ void ScaleKernel(const float* x, float* out, float factor, int64_t size) {
  int64_t index = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index < size) out[index] = factor * x[index];
}

void Scale(void* stream, const float* x, float* out, float factor, int64_t size) {
  ScaleKernel<<<(size + 255) / 256, 256, 0, cudaStream_t(stream)>>>(x, out, factor, size);
}
#else
void Scale(void*, const float* x, float* out, float factor, int64_t size) {
  for (int64_t index = 0; index < size; ++index) out[index] = factor * x[index];
}
#endif

ffi::Error ScaleBuffer(void* stream, ffi::Buffer<ffi::F32> x, ffi::ResultBuffer<ffi::F32> out,
                       ffi::Dictionary attributes) {
  ffi::ErrorOr<float> factor = attributes.get<float>("factor");
  if (!factor.has_value()) return factor.error();
  Scale(stream, x.typed_data(), out->typed_data(), *factor, x.element_count());
  return ffi::Error::Success();
}

extern "C" XLA_FFI_Error* scale_handler(XLA_FFI_CallFrame* frame) {
#ifdef __CUDACC__
  auto binding = [] { return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<void*>>(); };
  auto function = ScaleBuffer;
#else
  auto binding = [] { return ffi::Ffi::Bind(); };
  auto function = [](auto... arguments) { return ScaleBuffer(nullptr, arguments...); };
#endif
  static auto handler =
      binding().Arg<ffi::Buffer<ffi::F32>>().Ret<ffi::Buffer<ffi::F32>>().Attrs().To(function);
  return handler->Call(frame);
}

// A legacy function sees no shapes, so its size comes with the factor in `opaque`.
extern "C" void scale_legacy(void* stream, void** buffers, const char* opaque, size_t) {
  struct {
    int32_t size;
    float factor;
  } settings;
  std::memcpy(&settings, opaque, sizeof(settings));
  Scale(stream, static_cast<float*>(buffers[0]), static_cast<float*>(buffers[1]), settings.factor,
        settings.size);
}
