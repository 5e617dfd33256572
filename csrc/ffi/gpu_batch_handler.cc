#include "csrc/ffi/gpu_batch_handler.h"

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "csrc/cuda/graph.h"
#include "csrc/ffi/batch.h"
#include "csrc/ffi/gpu_launch.h"

namespace torch_xla_triton {
namespace {

// XLA does not say when an executable is dropped, so all graphs go once there are this many.
constexpr size_t kMaxGraphs = 2048;

struct Recording {
  std::mutex mutex;
  std::unique_ptr<cuda::Graph> graph;
  // What the graph points to.
  std::vector<Buffer> buffers;
};

std::shared_ptr<Recording> FindRecording(cuda::Context context, std::string_view key) {
  // Never destroyed: XLA's threads may still be launching while the process exits.
  static auto& recordings =
      *new std::map<std::pair<cuda::Context, std::string>, std::shared_ptr<Recording>>;
  static std::mutex mutex;
  std::pair<cuda::Context, std::string> identity(context, key);
  std::lock_guard lock(mutex);
  if (auto found = recordings.find(identity); found != recordings.end()) return found->second;
  if (recordings.size() >= kMaxGraphs) recordings.clear();
  return recordings[identity] = std::make_shared<Recording>();
}

void Record(Recording& recording, cuda::Stream stream, cuda::Context context,
            const ffi::Dictionary& calls, Words steps, Words aliases, std::vector<Buffer> buffers) {
  // Taken out, so that a failure leaves no half-updated graph behind.
  std::unique_ptr<cuda::Graph> graph = std::move(recording.graph);
  bool is_new = !graph;
  if (is_new) graph = std::make_unique<cuda::Graph>();
  auto has_moved = [&](size_t place) { return !(buffers[place] == recording.buffers.at(place)); };
  std::vector<std::optional<GpuLaunch>> launches(calls.size());
  ForEachStep(calls, steps, aliases, buffers, [&](const Step& step) {
    if (!is_new && std::none_of(step.places.begin(), step.places.end(), has_moved)) return;
    std::optional<GpuLaunch>& launch = launches[step.call_number];
    if (!launch) launch.emplace(stream, step.call);
    launch->Pack(step.buffers);
    cuda::Configuration configuration = launch->kernel.Configure(context, launch->grid);
    if (is_new) {
      graph->Append(configuration, launch->Pointers());
    } else {
      graph->Update(step.position, configuration, launch->Pointers());
    }
  });
  if (is_new) graph->Instantiate();
  recording.graph = std::move(graph);
  recording.buffers = std::move(buffers);
}

ffi::Error Execute(cuda::Stream stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   std::string_view key, ffi::Dictionary calls, Words steps, Words aliases) {
  return ReportFailure(kWholeBatch, [&] {
    std::vector<Buffer> buffers = CollectBuffers(operands, results, aliases);
    cuda::Context context = cuda::ContextOf(stream);
    cuda::ScopedContext scope(context);
    std::shared_ptr<Recording> recording = FindRecording(context, key);
    std::lock_guard lock(recording->mutex);
    if (!recording->graph || buffers != recording->buffers) {
      Record(*recording, stream, context, calls, steps, aliases, std::move(buffers));
    }
    recording->graph->Launch(stream);
  });
}

}  // namespace

XLA_FFI_Error* ExecuteBatchOnGpu(XLA_FFI_CallFrame* frame) {
  static auto* handler =
      BindBatch(ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cuda::Stream>>()).To(Execute).release();
  return handler->Call(frame);
}

}  // namespace torch_xla_triton
