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

// Times are the ids of values, which only ever grow.
int64_t Now();
// When the forward pass began that `result` came from.
int64_t StartOfForward(const Tensor& result);

States ForSync();
// Whether their graph has anything that must run only once.
bool HasLaunches(const States& states);
// `wanted`, and what else must be computed with it so that no launch runs twice.
States WithFollowers(States wanted);
// Leaves this thread's pending values out of later syncs, unless those need them.
void SetPendingAside();
bool IsSetAside(const LazyState& state);
// Whether computing `results` would compute one of `others`.
bool DependsOn(const States& results, const States& others);

}  // namespace torch_xla_triton::tensors
