// Which pending values a sync or a read computes. See Note [What runs] in runtime/execution.py.
// All but `Unregister` need the lock of exclusive.h.
#pragma once

#include "csrc/torch/lazy_state.h"

namespace torch_xla_triton::tensors {

using Arena = Executor::DeviceContextArena;

// A thread that makes XLA tensors.
struct Tracer {
  // Whether it lives, and has run a graph. If not, other threads' syncs compute its tensors.
  std::atomic<bool> runs_its_own = false;
};
using TracerPtr = std::shared_ptr<Tracer>;

const TracerPtr& ThisTracer();
// Whether a sync in this thread computes the tensors of `tracer`.
bool IsSyncedHere(const Tracer& tracer);
bool IsSyncedHere(const LazyState& state);

// These stand in for the arena's methods, with which torch_xla lists its live values.
void Register(Arena* arena, std::shared_ptr<LazyState> state);
void Unregister(Arena* arena, LazyState* state);

// Shows syncs a value that torch_xla has not made itself.
void List(std::shared_ptr<LazyState> state);
// Hides a value from all syncs.
void Unlist(LazyState& state);

// Times are the ids of values, which only ever grow.
int64_t Now();
// When the forward pass began that `result` came from.
int64_t StartOfForward(const Tensor& result);
// The leaf that is furthest from it, such as the first layer's weights. It may be undefined.
Tensor FirstLeafOf(const Tensor& result);

States ForSync();

struct Reading {
  States states;
  // Whether the graph has products or launches.
  bool is_costly;
  // Whether it is part of a training step, and so takes all of this thread's pending work.
  bool ends_step;
};
// `wanted`, which are on one device, and what else is computed with them so that nothing runs
// twice.
Reading ForRead(States wanted, const std::function<bool(const Node&)>& is_of_step);

// Leaves this thread's pending values out of later syncs, unless those need them.
void SetPendingAside();
// The same for one value.
void SetAside(const LazyState& state);
bool IsSetAside(const LazyState& state);
// Whether computing `results` would compute one of `others`.
bool DependsOn(const States& results, const States& others);

}  // namespace torch_xla_triton::tensors
