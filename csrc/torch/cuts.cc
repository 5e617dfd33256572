#include "csrc/torch/cuts.h"

#include <torch/csrc/lazy/core/metrics.h>

namespace torch_xla_triton::tensors {
namespace {

constexpr size_t kMaxKeys = 1 << 14, kRoundsLeftPending = 2;

// Never destroyed, since a thread may sync while the process ends.
auto& compiled_keys = *new ska::flat_hash_set<uint64_t>;

// A cut would lose the shardings of values, and could reorder collectives on some ranks only.
bool MayCut(const Timeline& timeline, const States& states) {
  return !timeline.entries.empty() && !timeline.has_collectives &&
         states[0]->device.toString().rfind("SPMD", 0) != 0;
}

Parts Divide(const Timeline& timeline, c10::ArrayRef<Timeline::Range> ranges, const Edges& edges) {
  Parts parts;
  for (Timeline::Range range : ranges) DivideByVariation(timeline, range, edges, parts);
  parts.part_of.resize(timeline.entries.size(), parts.varies.size());
  return parts;
}

}  // namespace

uint64_t KeyOf(const States& pending) {
  uint64_t key = 0;
  for (const auto& state : pending)
    key += Mix(c10::Uint128Low64(state->ir_value.node->hash()), state->ir_value.index);
  return key;
}

void NoteCompiled(uint64_t key) {
  if (compiled_keys.size() == kMaxKeys) compiled_keys.clear();
  compiled_keys.insert(key);
}

bool WasCompiled(uint64_t key) { return compiled_keys.count(key); }

std::map<torch::lazy::BackendDevice, States> PendingByDevice(const States& states) {
  std::map<torch::lazy::BackendDevice, States> groups;
  auto last = groups.end();
  for (const auto& state : states) {
    if (!IsPending(*state)) continue;
    if (last == groups.end() || last->first != state->device)
      last = groups.try_emplace(state->device).first;
    last->second.push_back(state);
  }
  return groups;
}

bool RunInParts(const States& states, Repeats repeats, const SplitGraph::Run& run) {
  const uint64_t key = KeyOf(states);
  if (WasCompiled(key)) return false;
  const Timeline timeline(states);
  if (MayCut(timeline, states)) {
    const Edges edges;
    // Each padded call has one of several sizes, and a graph of two calls would have many more.
    if (edges.AreIn(timeline, timeline.whole())) repeats.independent = 2;
    Parts parts = Divide(timeline, FindRepetitions(timeline, repeats).ranges, edges);
    if (parts.varies.size() > 1) TORCH_LAZY_COUNTER("TritonSplitGraphs", 1);
    if (parts.varies.size() > 1 || parts.varies[0]) {
      SplitGraph(timeline, states, parts).RunParts(run);
      return true;
    }
  }
  NoteCompiled(key);
  return false;
}

bool RunEarlyRounds(const Timeline& timeline, const States& states, const Repetitions& rounds,
                    const SplitGraph::Run& run) {
  c10::ArrayRef<Timeline::Range> ranges = rounds.ranges;
  if (ranges.size() <= kRoundsLeftPending || !MayCut(timeline, states)) return false;
  TORCH_LAZY_COUNTER("TritonSplitGraphs", 1);
  Parts parts = Divide(timeline, ranges.slice(0, ranges.size() - kRoundsLeftPending), Edges());
  SplitGraph(timeline, states, parts).RunParts(run);
  return true;
}

}  // namespace torch_xla_triton::tensors
