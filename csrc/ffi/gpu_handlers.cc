#include "csrc/ffi/gpu_handlers.h"

#include <algorithm>

#include "csrc/cuda/timing.h"
#include "csrc/ffi/errors.h"
#include "csrc/ffi/gpu_launch.h"
#include "csrc/ffi/record_abi.h"

namespace torch_xla_triton {
namespace {

template <bool kWait>
ffi::Error Execute(cuda::Stream stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   std::string_view name, std::string_view digest, Words grid, Words parameters,
                   Words aliases) {
  return ReportFailure({name}, [&] {
    GpuLaunch launch(stream, {name, digest, grid, parameters});
    launch.Pack(CollectBuffers(operands, results, aliases));
    launch.Enqueue();
    if (kWait) CUDA_CALL(cuStreamSynchronize, stream);
  });
}

record::Frame& FindRecordFrame(const XLA_FFI_Api* api, XLA_FFI_ExecutionContext* context) {
  record::FindExtensionArgs args{sizeof(args), nullptr, context, record::kExtensionType, nullptr};
  CheckFfi(api, reinterpret_cast<const record::Api*>(api)->find_extension(&args));
  if (args.found == nullptr) throw std::runtime_error("XLA gave no command buffer to record into");
  return *args.found->frame;
}

ffi::Error Record(const XLA_FFI_Api* api, XLA_FFI_ExecutionContext* context, cuda::Stream stream,
                  ffi::RemainingArgs operands, ffi::RemainingRets results, std::string_view name,
                  std::string_view digest, Words grid, Words parameters, Words aliases) {
  return ReportFailure({name}, [&] {
    record::Frame& frame = FindRecordFrame(api, context);
    GpuLaunch launch(stream, {name, digest, grid, parameters});
    const cuda::KernelImage& image = launch.kernel.image();
    if (image.cooperative || image.clustered()) {
      // XLA's recorder cannot take their launch attributes, so it captures `Execute` instead.
      return CheckFfi(api, frame.functions->request_stream_capture(frame.recorder));
    }

    launch.Pack(CollectBuffers(operands, results, aliases));
    std::vector<record::Argument> values;
    values.reserve(launch.parameters.size());
    for (const Parameter& parameter : launch.parameters) {
      values.push_back({parameter.bytes, int64_t(parameter.size), record::kPassByValue});
    }
    record::Arguments arguments{values.data(), int64_t(values.size())};
    if (frame.action == record::kUpdateAction) {
      return CheckFfi(
          api, frame.functions->update_launch(frame.recorder, frame.commands[0], &arguments));
    }
    auto [x, y, z] = launch.grid;
    record::Dimensions dimensions{
        {int32_t(x), int32_t(y), int32_t(z)}, {int32_t(image.threads), 1, 1}, {0, 0, 0}};
    CheckFfi(api, frame.functions->create_launch(
                      frame.recorder, image.symbol.c_str(), image.cubin.data(), image.cubin.size(),
                      record::kCubinFormat, dimensions, image.shared_bytes, /*uses_pdl=*/0,
                      &arguments, nullptr, 0, &frame.commands[0]));
    *frame.command_count = 1;
  });
}

ffi::Error Time(cuda::Stream stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                std::string_view name, std::string_view digest, Words grid, Words parameters,
                Words aliases) {
  return ReportFailure({name}, [&] {
    cuda::ScopedContext scope(cuda::ContextOf(stream));
    std::vector<Buffer> buffers = CollectBuffers(operands, results);
    if (results.size() < 2 || buffers.back().size != sizeof(float)) {
      throw std::invalid_argument("its trial has no result for the time");
    }
    const Buffer& cache_filler = buffers[buffers.size() - 2];
    GpuLaunch launch(stream, {name, digest, grid, parameters});
    launch.Pack(buffers);
    auto prepare = [&] {
      for (size_t i = 0; i + 1 < aliases.size(); i += 2) {
        const Buffer& original = buffers.at(aliases[i]);
        const Buffer& copy = buffers.at(aliases[i + 1]);
        CUDA_CALL(cuMemcpyAsync, copy.address, original.address, std::min(copy.size, original.size),
                  stream);
      }
      CUDA_CALL(cuMemsetD8Async, cache_filler.address, 0, cache_filler.size, stream);
    };
    float median = cuda::MedianMilliseconds(stream, prepare, [&] { launch.Enqueue(); });
    CUDA_CALL(cuMemcpyAsync, buffers.back().address, &median, sizeof(median), stream);
    CUDA_CALL(cuStreamSynchronize, stream);
  });
}

auto BindOnStream() {
  return BindKernelCall(ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cuda::Stream>>());
}

}  // namespace

XLA_FFI_Error* ExecuteOnGpu(XLA_FFI_CallFrame* frame) {
  static auto* handler =
      BindOnStream().To(Execute<false>, {ffi::Traits::kCmdBufferCompatible}).release();
  return handler->Call(frame);
}

XLA_FFI_Error* ExecuteOnGpuAndWait(XLA_FFI_CallFrame* frame) {
  static auto* handler = BindOnStream().To(Execute<true>).release();
  return handler->Call(frame);
}

XLA_FFI_Error* RecordOnGpu(XLA_FFI_CallFrame* frame) {
  static auto* handler =
      BindKernelCall(ffi::Ffi::Bind<static_cast<ffi::ExecutionStage>(record::kStage)>()
                         .Ctx<ffi::FfiApi>()
                         .Ctx<ffi::FfiExecutionContext>()
                         .Ctx<ffi::PlatformStream<cuda::Stream>>())
          .To(Record, {ffi::Traits::kCmdBufferCompatible})
          .release();
  return handler->Call(frame);
}

XLA_FFI_Error* TimeOnGpu(XLA_FFI_CallFrame* frame) {
  static auto* handler = BindOnStream().To(Time).release();
  return handler->Call(frame);
}

}  // namespace torch_xla_triton
