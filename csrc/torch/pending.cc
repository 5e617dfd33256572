#include "csrc/torch/pending.h"

#include <ATen/SequenceNumber.h>
#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/function.h>

#include <deque>
#include <mutex>

#include "csrc/torch/small_blocks.h"

namespace torch_xla_triton::tensors {
namespace {

constexpr size_t kMaxAutogradMarks = 1 << 16;

struct Makers {
  std::mutex mutex;
  Arena* arena = nullptr;
  std::atomic<int64_t> now = 0;
  // Most programs have one thread, so its values are not listed.
  TracerPtr first;
  // By the id of a value. Null for one that is set aside.
  ska::flat_hash_map<int64_t, TracerPtr> others;
};

// Never destroyed, since tensors outlive static objects.
Makers& makers = *new Makers;

struct ThreadState {
  ThreadState() { KeepSmallBlocksInThisThread(); }
  ~ThreadState() { tracer->runs_its_own = false; }

  TracerPtr tracer = std::make_shared<Tracer>();
  // How many nodes autograd had made in this thread, each time that changed, and when.
  std::deque<std::pair<uint64_t, int64_t>> autograd_marks;
};

thread_local ThreadState this_thread;

Tracer* MakerOf(const LazyState& state) {
  std::lock_guard lock(makers.mutex);
  auto found = makers.others.find(state.unique_id);
  return (found == makers.others.end() ? makers.first : found->second).get();
}

// Those that have no buffer of their own yet.
States Unsettled() {
  States alive;
  if (!makers.arena) return alive;
  makers.arena->ForAllDeviceContexts(
      [&](Arena::DeviceContext* context) {
        std::lock_guard lock(context->lock);
        alive.reserve(alive.size() + context->tensors_data.size());
        for (const auto& entry : context->tensors_data) alive.push_back(entry.second.lock());
      },
      nullptr);
  // Only now, since dropping the last reference to one takes the context's lock.
  auto is_settled = [](const auto& state) { return !state || state->handle; };
  alive.erase(std::remove_if(alive.begin(), alive.end(), is_settled), alive.end());
  return alive;
}

// A launch, a computation that may have launches inside, or a collective. A rank that ran one of
// those twice would pair it with the other ranks' next.
bool MustRunOnce(const Node& node) {
  static const ska::flat_hash_set<std::string_view> classes = {
      "N9torch_xla15UserComputationE",
      "N9torch_xla10CustomCallE",
      "N9torch_xla9AllReduceE",
      "N9torch_xla9AllGatherE",
      "N9torch_xla18AllGatherCoalescedE",
      "N9torch_xla13ReduceScatterE",
      "N9torch_xla22ReduceScatterCoalescedE",
      "N9torch_xla8AllToAllE",
      "N9torch_xla17CollectivePermuteE"};
  return classes.count(typeid(node).name());
}

// Finds the nodes that follow from a launch which is about to run.
class Walk {
 public:
  explicit Walk(const States& about_to_run) {
    for (const auto& state : about_to_run) Visit(*state, true);
    running_ = seen_;
  }

  bool HasLaunches() const { return !after_launch_.empty(); }
  bool Computes(const LazyState& state) const { return running_.count(state.ir_value.node.get()); }
  bool FollowsLaunch(const LazyState& state) {
    Visit(state, false);
    return after_launch_.count(state.ir_value.node.get());
  }

 private:
  void Visit(const LazyState& state, bool is_about_to_run) {
    if (!state.ir_value) return;
    for (const Node* node :
         torch::lazy::Util::ComputePostOrder(state.ir_value.node.get(), &seen_)) {
      bool follows = is_about_to_run && MustRunOnce(*node);
      for (const auto& operand : node->operands_) follows |= after_launch_.count(operand.get());
      if (follows) after_launch_.insert(node);
    }
  }

  torch::lazy::Util::EmissionMap seen_, running_;
  ska::flat_hash_set<const Node*> after_launch_;
};

void AddFollowers(States& chosen, States others, bool also_on_the_way) {
  while (!others.empty()) {
    Walk walk(chosen);
    auto stays = [&](const auto& state) {
      if (!IsPending(*state)) return true;
      if (walk.Computes(*state) && also_on_the_way) return false;
      return IsSetAside(*state) || !walk.HasLaunches() || !walk.FollowsLaunch(*state);
    };
    auto joining = std::stable_partition(others.begin(), others.end(), stays);
    if (joining == others.end()) return;
    chosen.insert(chosen.end(), joining, others.end());
    others.erase(joining, others.end());
  }
}

}  // namespace

const TracerPtr& ThisTracer() { return this_thread.tracer; }

bool IsSyncedHere(const Tracer& tracer) {
  return &tracer == ThisTracer().get() || !tracer.runs_its_own;
}

bool IsSyncedHere(const LazyState& state) {
  const Tracer* maker = MakerOf(state);
  return maker && IsSyncedHere(*maker);
}

bool IsSetAside(const LazyState& state) { return !MakerOf(state); }

void Register(Arena* arena, std::shared_ptr<LazyState> state) {
  ThreadState& thread = this_thread;
  makers.now = state->unique_id;
  if (thread.tracer != makers.first) {
    std::lock_guard lock(makers.mutex);
    makers.arena = arena;
    (makers.first ? makers.others[state->unique_id] : makers.first) = thread.tracer;
  }
  auto& marks = thread.autograd_marks;
  if (uint64_t count = at::sequence_number::peek(); marks.empty() || marks.back().first != count) {
    if (marks.size() == kMaxAutogradMarks) marks.pop_front();
    marks.emplace_back(count, state->unique_id);
  }
  arena->RegisterTensor(std::move(state));
}

void Unregister(Arena* arena, LazyState* state) {
  arena->UnregisterTensor(state);
  std::lock_guard lock(makers.mutex);
  makers.others.erase(state->unique_id);
}

int64_t Now() { return makers.now; }

int64_t StartOfForward(const Tensor& result) {
  // Along the longest way to a leaf, which passes through the first layer.
  uint64_t earliest = UINT64_MAX;
  for (const torch::autograd::Node* node = result.grad_fn().get(); node;) {
    earliest = std::min(earliest, node->sequence_nr());
    const torch::autograd::Node* next = nullptr;
    for (const auto& edge : node->next_edges()) {
      if (edge.function && (!next || edge.function->topological_nr_ > next->topological_nr_))
        next = edge.function.get();
    }
    node = next;
  }
  const auto& marks = this_thread.autograd_marks;
  auto after = std::partition_point(marks.begin(), marks.end(),
                                    [&](const auto& mark) { return mark.first <= earliest; });
  return after == marks.end() ? Now() + 1 : after->second;
}

States ForSync() {
  States chosen, others;
  for (auto& state : Unsettled()) (IsSyncedHere(*state) ? chosen : others).push_back(state);
  AddFollowers(chosen, std::move(others), /*also_on_the_way=*/true);
  return chosen;
}

bool HasLaunches(const States& states) { return Walk(states).HasLaunches(); }

bool DependsOn(const States& results, const States& others) {
  Walk walk(results);
  return std::any_of(others.begin(), others.end(),
                     [&](const auto& other) { return walk.Computes(*other); });
}

States WithFollowers(States wanted) {
  ska::flat_hash_set<std::shared_ptr<LazyState>> is_wanted(wanted.begin(), wanted.end());
  States others = Unsettled();
  auto is_listed = [&](const auto& state) { return is_wanted.count(state); };
  others.erase(std::remove_if(others.begin(), others.end(), is_listed), others.end());
  AddFollowers(wanted, std::move(others), /*also_on_the_way=*/false);
  return wanted;
}

void SetPendingAside() {
  for (const auto& state : Unsettled()) {
    if (!IsPending(*state) || !IsSyncedHere(*state)) continue;
    std::lock_guard lock(makers.mutex);
    makers.others[state->unique_id] = nullptr;
  }
}

}  // namespace torch_xla_triton::tensors
