// Reading a view on the host, as `x[i].item()` and `row.tolist()` do.
//
// A view's offset is part of the graph that derives it, so a loop of such reads would compile a
// graph for each. A small storage is copied whole instead, and the view is taken on the host.
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/expand_copy.h>

#include "csrc/torch/attempts.h"
#include "csrc/torch/boundaries.h"
#include "csrc/torch/exclusive.h"
#include "csrc/torch/executor.h"
#include "csrc/torch/kernels.h"
#include "csrc/torch/known_values.h"
#include "csrc/torch/traces.h"
#include "csrc/torch/wrappers.h"

namespace torch_xla_triton::tensors {
namespace {

// A larger one would take longer to copy than a graph takes to run.
constexpr size_t kMaxCopiedBytes = 1 << 20;
// Cutting a padded value on the device would compile a graph for each of its true sizes.
constexpr size_t kMaxPaddedBytes = 32 << 20;

Tensor TrimmedOnHost(const Tensor& padded, at::IntArrayRef sizes) {
  Tensor copy = padded.to(at::kCPU);
  return copy.as_strided(sizes, copy.strides());
}

// Undefined if `tensor` is better read by itself.
Tensor ViewOnHost(const Tensor& tensor, bool may_be_known) {
  const Wrapper* wrapper = Followed(tensor);
  const View* view = wrapper ? ViewOf(*wrapper) : nullptr;
  Tensor padded = wrapper ? PaddedBase(*wrapper) : Tensor();
  if (IsLikeBase(view) && !padded.defined()) return {};
  // Once a view has a value, torch_xla's functions may have changed that in place.
  if (wrapper->is_up_to_date() || (view && !HasOnlyPlainSteps(*view))) return {};
  Tensor memory = MemoryGeometryOf(*wrapper);
  size_t limit = padded.defined() ? kMaxPaddedBytes : kMaxCopiedBytes;
  if (memory.nbytes() > limit || !tensor.numel()) return {};
  Bare bare;
  Tensor copy;
  if (padded.defined()) {
    copy = TrimmedOnHost(padded, memory.sizes());
  } else {
    const Tensor& base = CurrentBase(*wrapper);
    if (may_be_known) copy = KnownValue(base);
    if (!copy.defined()) copy = base.to(at::kCPU);
  }
  if (copy.strides() != memory.strides())
    copy = at::empty_strided(memory.sizes(), memory.strides(), copy.options()).copy_(copy);
  return copy.as_strided(tensor.sizes(), tensor.strides(),
                         copy.storage_offset() + tensor.storage_offset());
}

template <bool kMayBeKnown>
void ReadOnHost(const OperatorCall& call) {
  Tensor view = ViewOnHost(call[0].toTensor(), kMayBeKnown);
  if (!view.defined()) return call.PassOn();
  call[0] = std::move(view);
  call.op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &call.stack);
}

// torch_xla would resize a CPU destination to the source's shape.
template <size_t kSource, size_t kDestination>
void BroadcastToHost(const OperatorCall& call) {
  const Tensor &source = call[kSource].toTensor(), &destination = call[kDestination].toTensor();
  if (destination.is_cpu() && source.sizes() != destination.sizes()) {
    Bare bare;
    call[kSource] = at::expand_copy(source, destination.sizes());
  }
  call.PassOn();
}

// torch_xla would compute the sources by itself, and by none of the rules of `Compute`.
void Read(const std::vector<Tensor>& sources, const OperatorCall& call) {
  NoteUnrepeatable();
  // Callers such as `numpy` hold the GIL, which a kernel on the host back end needs.
  WithoutGil waiting;
  if (before_next_read) std::exchange(before_next_read, nullptr)(sources);
  // An upload gets here too.
  const bool waits = std::any_of(sources.begin(), sources.end(), std::mem_fn(&Tensor::is_xla));
  // For a graph that has started already, and for one that starts here.
  if (waits) NoteWait();
  Compute(sources);
  if (waits) NoteWait();
  call.PassOn();
}

template <size_t kSource, size_t kDestination>
void ComputeIfLeaving(const OperatorCall& call) {
  const Tensor& source = call[kSource].toTensor();
  if (source.is_cpu() && source.layout() == at::kStrided && source.dim())
    NoteUpload(source.nbytes());
  const c10::IValue& destination = call[kDestination];
  auto place = destination.isTensor() ? destination.toTensor().device()
                                      : destination.toOptional<c10::Device>();
  bool stays = !place || *place == source.device() || *place == c10::Device(c10::kXLA);
  stays ? call.PassOn() : Read({source}, call);
}

}  // namespace

void InstallReadKernels() {
  Override("_to_copy", c10::DispatchKey::XLA, ComputeIfLeaving<0, 3>);
  Override("copy", c10::DispatchKey::XLA, ComputeIfLeaving<1, 0>);
  Override("copy_", c10::DispatchKey::XLA, ComputeIfLeaving<1, 0>);
  Override("_copy_from", c10::DispatchKey::XLA, ComputeIfLeaving<0, 1>);
  Override("_copy_from_and_resize", c10::DispatchKey::XLA, ComputeIfLeaving<0, 1>);
  Override("_local_scalar_dense", c10::DispatchKey::XLA,
           [](const OperatorCall& call) { Read({call[0].toTensor()}, call); });
  Override("_to_cpu", c10::DispatchKey::XLA,
           [](const OperatorCall& call) { Read(call[0].toTensorVector(), call); });
  Override("copy_", c10::DispatchKey::XLA, BroadcastToHost<1, 0>);
  // Once torch starts CUDA, device/cuda_copies.py replaces `copy_`, and calls this one.
  Override("_copy_from", c10::DispatchKey::XLA, BroadcastToHost<0, 1>);
  Override("_local_scalar_dense", c10::DispatchKey::Functionalize, ReadOnHost<true>);
  Override("_to_copy", c10::DispatchKey::Functionalize, [](const OperatorCall& call) {
    auto destination = call[3].toOptional<c10::Device>();
    destination && destination->is_cpu() ? ReadOnHost<false>(call) : call.PassOn();
  });
}

}  // namespace torch_xla_triton::tensors
