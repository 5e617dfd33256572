#include "csrc/torch/boundaries.h"

#include <ATen/SequenceNumber.h>
#include <c10/util/ScopeExit.h>

#include "csrc/torch/cut_limits.h"
#include "csrc/torch/cuts.h"
#include "csrc/torch/exclusive.h"
#include "csrc/torch/executor.h"
#include "csrc/torch/pending.h"
#include "csrc/torch/python_stack.h"
#include "csrc/torch/value_labels.h"
#include "csrc/torch/wrappers.h"

namespace torch_xla_triton::tensors {
namespace {

// Between two looks for a loop, at least this many nodes are traced or bytes uploaded.
constexpr size_t kNodesBetweenLooks = 256, kBytesBetweenLooks = 1 << 30;
// A program that syncs has chosen its graphs, so only far more calls than a step has are cut.
constexpr Repeats kOfSync = {32, 32}, kOfRead = {4, 8}, kOfStep = {2, 8}, kOfKnownLoop = {2, 3};

BoundaryOptions& boundary_options = *new BoundaryOptions;

// The first layer's weights stand for all that a backward pass reached. This has no reference to
// their tensor, not even a weak one, with which `Module.to` could not swap it.
class Weights {
 public:
  Weights() = default;
  explicit Weights(const Tensor& leaf) {
    const Wrapper* wrapper = Followed(leaf);
    auto state = wrapper ? BaseStateOf(wrapper->storage_) : nullptr;
    if (!state) return;
    storage_ = &StorageOf(*wrapper);
    value_ = state;
    value_id_ = state->unique_id;
    was_pending_ = IsPending(*state);
  }

  bool WereWritten() const {
    // As by `w.data = w.data - rate * w.grad`.
    if (storage_ && !was_pending_ && value_.expired()) return true;
    for (const c10::Storage& written : History::Storages()) {
      if (written.unsafeGetStorageImpl() == storage_) return BaseStateOf(written) != value_.lock();
    }
    return false;
  }
  // As by `w = (w - rate * w.grad).detach().requires_grad_()`.
  bool WereMadeAfter(int64_t time) const { return was_pending_ && value_id_ > time; }

 private:
  const c10::StorageImpl* storage_ = nullptr;
  std::weak_ptr<LazyState> value_;
  int64_t value_id_ = 0;
  bool was_pending_ = false;
};

// A training step, from its first backward pass until all pending work has run.
struct OpenStep {
  int64_t began = Now();
  bool is_updated = false;
  // Of the last backward pass.
  Weights weights;
  std::weak_ptr<Node> loss;
  uint64_t nodes_before_end = 0, autograd_nodes = 0;
  PythonStack stack;
};

struct Schedule {
  std::optional<OpenStep> step;
  // Whether each operator checks that the program has not gone round its loop.
  bool is_watching = false;
  // Whether the last step ended here, and not in a sync.
  bool ends_its_steps = false;
  // Whether a model's calls are being run as a loop makes them.
  bool is_in_loop = false;
  // In counts of `nodes_traced`.
  uint64_t next_look = 0, last_all_run = nodes_traced;
  size_t uploaded_bytes = 0;
  // About that of the largest recent graph. Looking sooner would slow every step down.
  size_t usual_size = 0;

  void LookAfter(size_t nodes) {
    next_look = std::min(nodes_traced + nodes, last_all_run + cut_limits.pending_nodes);
  }
  size_t Patience() const { return std::max(kNodesBetweenLooks, 2 * usual_size); }
};

thread_local Schedule schedule;

// A function that is being traced has placeholders for inputs.
bool HasPlaceholders(const Timeline& timeline, const torch::lazy::BackendDevice& device) {
  auto is_empty = [](const Node* input) { return !BufferOf(input)->HasValue(); };
  if (std::none_of(timeline.inputs.begin(), timeline.inputs.end(), is_empty)) return false;
  Executor::Get()->DeviceBarrier(device);
  return std::any_of(timeline.inputs.begin(), timeline.inputs.end(), is_empty);
}

bool HoldsTooMuch(const Timeline& timeline) {
  int64_t bytes = 0;
  for (const Node* input : timeline.spent_inputs) bytes += ShapeOf(*input, 0).bytes;
  // A model's calls are cut as a loop's, which keeps their graphs equal.
  return bytes >= cut_limits.pending_bytes * (timeline.has_products ? 4 : 1);
}

void LookForLoops() {
  const bool is_overdue = nodes_traced >= schedule.last_all_run + cut_limits.pending_nodes;
  const bool has_uploaded = std::exchange(schedule.uploaded_bytes, 0) >= kBytesBetweenLooks;
  if (is_overdue) schedule.last_all_run = nodes_traced;
  schedule.LookAfter(schedule.Patience());
  if (!boundary_options.may_run()) return;
  WithoutGil waiting;
  // A thread of autograd's, for one, still counts on another's sync for the rest of its tensors.
  auto restore = c10::make_scope_exit(
      [before = bool(ThisTracer()->runs_its_own)] { ThisTracer()->runs_its_own = before; });
  DropAllOldValues();
  for (auto& [device, states] : PendingByDevice(ForSync())) {
    // Such as transposed weights that autograd has saved.
    auto is_free = [](const auto& state) { return IsViewOfLeaf(*state->ir_value.node); };
    states.erase(std::remove_if(states.begin(), states.end(), is_free), states.end());
    const Timeline timeline(states);
    const size_t nodes = timeline.entries.size();
    if (!nodes || HasPlaceholders(timeline, device)) continue;

    const bool is_long = timeline.SizeOf(timeline.whole()) >= cut_limits.pending_loop_size;
    Repeats repeats = {has_uploaded ? kOfRead.independent : kOfSync.independent,
                       is_long ? kOfRead.chained : SIZE_MAX};
    if (schedule.is_in_loop) repeats = kOfKnownLoop;
    repeats.finds_rounds = is_long;
    const Repetitions rounds = FindRepetitions(timeline, repeats);
    bool has_run = false;
    KeepLabelsAcross([&, &states = states] {
      has_run = RunEarlyRounds(timeline, states, rounds, RunnerOfParts());
    });
    if (has_run) {
      schedule.is_in_loop = rounds.are_calls;
      schedule.last_all_run = nodes_traced;
      schedule.LookAfter(rounds.are_calls ? nodes / rounds.ranges.size() : nodes);
    } else if ((is_overdue && 2 * nodes >= cut_limits.pending_nodes) || HoldsTooMuch(timeline)) {
      return RunPending(Occasion::kRead);
    } else {
      schedule.LookAfter(schedule.is_in_loop ? nodes / 2 : std::max(nodes, schedule.Patience()));
    }
  }
}

bool HasNextRoundBegun(const OpenStep& step) {
  PythonStack::Progress progress = PythonStack::Current().Since(step.stack);
  if (progress == PythonStack::kLooped) return true;
  // After another forward pass, the function that is called again is only `backward` itself.
  if (progress == PythonStack::kCalledAgain)
    return at::sequence_number::peek() <= step.autograd_nodes + 1;
  // Evaluation follows the last step of an epoch, and should not join its graph.
  return schedule.ends_its_steps && step.is_updated && schedule.uploaded_bytes &&
         !at::GradMode::is_enabled();
}

void WatchForNextStep() {
  const OpenStep& step = *schedule.step;
  if (!HasNextRoundBegun(step) || !boundary_options.may_run()) return;
  schedule.is_watching = false;
  boundary_options.on_next_round();
  if (!step.is_updated && !step.weights.WereWritten()) return;
  RunPending(Occasion::kEndOfStep);
  schedule.ends_its_steps = true;
}

}  // namespace

void InstallBoundaries(BoundaryOptions options) { boundary_options = std::move(options); }

void BeforeOperator() {
  Schedule& own = schedule;
  if (!own.is_watching && nodes_traced < own.next_look) return;
  if (!Exclusive::IsOutermost() || !boundary_options.may_run) return;
  if (own.is_watching) WatchForNextStep();
  if (nodes_traced >= own.next_look) LookForLoops();
}

void BeforeBackward() { schedule.is_watching = false; }

void AfterBackward(const Tensor& loss) {
  const Wrapper* wrapper = Followed(loss);
  if (!wrapper) return;
  Weights weights(FirstLeafOf(loss));
  if (auto& step = schedule.step) {
    step->is_updated |= step->weights.WereWritten() || weights.WereMadeAfter(step->began);
  } else {
    step.emplace();
  }
  OpenStep& step = *schedule.step;
  step.weights = std::move(weights);
  auto state = LazyStateOf(wrapper->value_);
  step.loss = state && IsPending(*state) ? state->ir_value.node : nullptr;
  step.nodes_before_end = nodes_traced;
  step.autograd_nodes = at::sequence_number::peek();
  step.stack = PythonStack::Current();
  schedule.is_watching = true;
}

void NoteUpdate() {
  if (schedule.step) schedule.step->is_updated = true;
  if (schedule.is_watching) schedule.uploaded_bytes = 0;
}

void NoteUpload(size_t bytes) {
  if ((schedule.uploaded_bytes += bytes) >= kBytesBetweenLooks) schedule.next_look = 0;
}

void NoteGraphSize(size_t nodes) {
  schedule.usual_size = std::max(nodes, schedule.usual_size - schedule.usual_size / 8);
}

void NoteAllRun() {
  schedule.step.reset();
  schedule.is_watching = schedule.ends_its_steps = false;
  schedule.uploaded_bytes = 0;
  schedule.last_all_run = nodes_traced;
  schedule.LookAfter(schedule.Patience());
}

bool IsOfOpenStep(const Node& node) {
  const auto& step = schedule.step;
  if (!step || IsLeaf(node)) return false;
  if (!IsProduct(node) && !IsCall(node)) return &node == step->loss.lock().get();
  return &node == step->loss.lock().get() ||
         (AgeOf(node) >= nodes_traced - step->nodes_before_end && CostOf(node).products);
}

Repeats RepeatsFor(Occasion occasion) {
  if (std::exchange(schedule.is_in_loop, false)) return kOfKnownLoop;
  return occasion == Occasion::kSync ? kOfSync : occasion == Occasion::kRead ? kOfRead : kOfStep;
}

}  // namespace torch_xla_triton::tensors
