#include "csrc/torch/executor.h"

#include <ATen/ops/empty.h>
#include <torch/csrc/lazy/core/metrics.h>

#include <map>

#include "csrc/torch/attempts.h"
#include "csrc/torch/cuts.h"
#include "csrc/torch/exclusive.h"
#include "csrc/torch/graph_hash.h"
#include "csrc/torch/modes.h"
#include "csrc/torch/node_facts.h"
#include "csrc/torch/ownership.h"
#include "csrc/torch/pending.h"
#include "csrc/torch/value_labels.h"
#include "csrc/torch/wrappers.h"

namespace torch_xla_triton::tensors {
namespace {

ExecutorOptions& executor_options = *new ExecutorOptions;

// The state behind a wrapper or a bare value. Null for any other tensor.
std::shared_ptr<LazyState> StateOf(const Tensor& tensor) {
  if (!tensor.defined()) return nullptr;
  if (!tensor.key_set().has(c10::DispatchKey::Functionalize)) return LazyStateOf(tensor);
  auto& wrapper = *static_cast<Wrapper*>(tensor.unsafeGetTensorImpl());
  wrapper.sync_();
  return LazyStateOf(wrapper.value_);
}

void RunOrRecover(States states, int64_t newest_read, const std::function<void()>& start,
                  std::optional<EndingHolders> of_part = std::nullopt) {
  std::optional<std::string> failure = Try(std::move(states), start, std::move(of_part));
  if (failure)
    std::rethrow_exception(AsTorchsError(*failure, executor_options.recover(newest_read)));
}

// An input's buffer says which value owns it, and so which result may reuse it. Any other tensor
// that puts the buffer into a graph would overwrite that.
class KeepingOwners {
 public:
  explicit KeepingOwners(const PostOrder& graph) {
    for (const Node* node : graph.nodes) {
      if (auto buffer = BufferOf(node)) owners_.emplace_back(buffer, buffer->info_);
    }
  }
  ~KeepingOwners() {
    for (auto& [buffer, owner] : owners_) buffer->SetInfo(std::move(owner));
  }

 private:
  using Owner = std::shared_ptr<torch::lazy::BackendData::Info>;
  std::vector<std::pair<torch::lazy::BackendDataPtr, Owner>> owners_;
};

// Gives `state` the start of `result`, which has a buffer. No sync computes a mere trimming.
void TakeResult(LazyState& state, at::IntArrayRef sizes, const Tensor& result) {
  const Wrapper* wrapper = Followed(result);
  const Tensor& value = wrapper ? wrapper->value() : result;
  state.handle = nullptr;
  state.ir_value = {};
  if (value.sizes() == sizes) {
    state.handle = BufferOf(*LazyStateOf(value));
  } else {
    MarkEdge(value, true);
    state.ir_value = LazyStateOf(FirstElements(value, sizes))->ir_value;
    SetAside(state);
  }
  WholeState(state).is_cloned = false;
  ++state.generation;
}

// False if the graph has to be compiled. See runtime/varying_parts.py.
bool RunUncompiled(const States& states, uint64_t key, bool may_pad, int64_t newest_read) {
  constexpr size_t kMaxCounted = 1 << 14;
  static auto& runs = *new ska::flat_hash_map<uint64_t, int>;
  if (runs.size() == kMaxCounted) runs.clear();
  PostOrder graph;
  for (const auto& state : states) graph.Add(state->ir_value.node);
  // The padded form's node is marked with the mode of this moment.
  if (NoteDeterminism(graph.nodes) == Determinism::kEverything)
    may_pad &= at::globalContext().deterministicAlgorithms();
  // The inputs have their buffers once the last execution has been queued.
  Executor::Get()->DeviceBarrier(states[0]->device);
  KeepingOwners same_owners(graph);

  Spares spares;
  for (const auto& state : states) spares.Add(state->ir_value, state->device);
  std::vector<Tensor> results = executor_options.run_varying(spares.values, runs[key]++, may_pad);
  if (results.size() != states.size()) return false;
  States padded;
  for (const Tensor& result : results) {
    if (auto state = StateOf(result); IsPending(*state)) padded.push_back(state);
  }
  if (!padded.empty()) {
    // If it does not fit, the true sizes still may.
    if (Try(padded, [&] { executor_options.sync(newest_read); }, EndingHolders())) return false;
    TORCH_LAZY_COUNTER("TritonPaddedGraphs", 1);
  }
  for (size_t i = 0; i < states.size(); ++i)
    TakeResult(*states[i], spares.values[i].sizes(), results[i]);
  ForgetComputedWrites();
  return true;
}

SplitGraph::Run Runner(int64_t newest_read, bool is_beside_padding) {
  return [=](States states, EndingHolders ending, SplitGraph::Kind kind) {
    const uint64_t key = KeyOf(states);
    const bool may_pad = is_beside_padding && kind == SplitGraph::kVarying;
    if (kind != SplitGraph::kStable && !WasCompiled(key) &&
        RunUncompiled(states, key, may_pad, newest_read)) {
      return;
    }
    auto start = [&] { executor_options.sync(newest_read); };
    RunOrRecover(std::move(states), newest_read, start, std::move(ending));
    NoteCompiled(key);
  };
}

// The states are pending, and on one device. A read waits until they have their buffers.
void RunWholeOrInParts(States states, Repeats repeats, int64_t newest_read) {
  KeepLabelsAcross([&] {
    if (RunInParts(states, repeats, RunnerOfParts(newest_read))) return;
    RunOrRecover(std::move(states), newest_read, [&] { executor_options.sync(newest_read); });
  });
}

}  // namespace

void InstallExecutor(ExecutorOptions options) {
  executor_options = std::move(options);
  InstallAttempts(executor_options.torch_xla, executor_options.libtorch,
                  executor_options.set_request);
}

Tensor ReportFor(const std::vector<Tensor>& results) {
  Exclusive exclusive;
  States states;
  for (const Tensor& result : results) states.push_back(StateOf(result));
  auto pending = PendingByDevice(states);
  if (pending.empty() || !MayHaveChecks(pending.begin()->second)) return {};
  Bare bare;
  Tensor report = at::empty({}, results[0].options().dtype(at::kInt));
  LazyState& state = *LazyStateOf(report);
  state.ir_value = BlankReport();
  state.handle = nullptr;
  return report;
}

void Sync(const std::function<void()>& start) {
  Exclusive exclusive;
  executor_options.forget_collectives();
  DropAllOldValues();
  States states = ForSync();
  auto pending = PendingByDevice(states);
  Repeats repeats = RepeatsFor(Occasion::kSync);
  NoteAllRun();
  bool is_split =
      pending.size() == 1 && RunInParts(pending.begin()->second, repeats, RunnerOfParts());
  if (is_split || HasEdges()) {
    // torch_xla would copy clones in the graph, which would then depend on their sizes. They can go
    // on sharing their buffers: see Note [Ownership].
    auto is_left_out = [&](const auto& state) {
      // What is still pending after the parts is the start of a padded buffer, and stays so.
      return IsPending(*state) ? is_split : WholeState(*state).is_cloned;
    };
    states.erase(std::remove_if(states.begin(), states.end(), is_left_out), states.end());
  }
  ForgetCounts();
  RunOrRecover(std::move(states), 0, start);
}

void RunPending(Occasion occasion) {
  WithoutGil waiting;
  executor_options.forget_collectives();
  ReleasePieces();
  DropAllOldValues();
  Repeats repeats = RepeatsFor(occasion);
  NoteAllRun();
  for (auto& [device, states] : PendingByDevice(ForSync()))
    RunWholeOrInParts(std::move(states), repeats, 0);
  ForgetCounts();
}

SplitGraph::Run RunnerOfParts(int64_t newest_read) { return Runner(newest_read, HasEdges()); }

void Compute(const std::vector<Tensor>& tensors) {
  Exclusive exclusive;
  WithoutGil waiting;
  std::map<torch::lazy::BackendDevice, States> wanted;
  ska::flat_hash_set<const LazyState*> listed;
  for (const Tensor& tensor : tensors) {
    auto state = StateOf(tensor);
    if (!state) continue;
    if (IsPending(*state)) {
      if (listed.insert(state.get()).second) wanted[state->device].push_back(state);
    } else if (auto buffer = BufferOf(*state)) {
      if (!buffer->HasValue()) Executor::Get()->DeviceBarrier(state->device);
      TORCH_CHECK(buffer->HasValue(), kNoValue);
      // torch_xla would read a clone through a graph, and put the sharding of that graph's result
      // on the node that the clone shares with its source, whose buffer would then not fit.
      if (!state->handle && IsSpmd(state->device)) {
        state->handle = std::move(buffer);
        WholeState(*state).is_cloned = false;
      }
    }
  }
  if (wanted.empty()) return;
  ReleasePieces(tensors);
  DropAllOldValues();
  for (auto& entry : wanted) {
    States states = std::move(entry.second);
    int64_t newest = 0;
    for (const auto& state : states) newest = std::max(newest, state->unique_id);
    Reading reading = ForRead(states, IsOfOpenStep);
    if (reading.is_costly) executor_options.forget_collectives();
    Repeats repeats = {SIZE_MAX, SIZE_MAX};
    if (reading.is_costly)
      repeats = RepeatsFor(reading.ends_step ? Occasion::kEndOfStep : Occasion::kRead);
    RunWholeOrInParts(std::move(reading.states), repeats, newest);
    SplitGraph::Trim(std::move(states), RunnerOfParts(newest));
  }
}

void RunRecorded(const std::vector<Tensor>& inputs, const std::vector<int64_t>& given_up,
                 const std::function<void()>& start) {
  Exclusive exclusive;
  Compute(inputs);
  if (auto state = given_up.empty() ? nullptr : StateOf(inputs.at(given_up[0]))) {
    // Until the last execution has been queued, it still refers to its results.
    WithoutGil waiting;
    Executor::Get()->DeviceBarrier(state->device);
  }
  DropAllOldValues();
  if (auto failure = TryRecorded(StillReadable(inputs, given_up), start))
    std::rethrow_exception(AsTorchsError(*failure));
}

}  // namespace torch_xla_triton::tensors
