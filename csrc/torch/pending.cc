#include "csrc/torch/pending.h"

#include <ATen/SequenceNumber.h>
#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <deque>
#include <mutex>

#include "csrc/torch/node_facts.h"
#include "csrc/torch/post_order.h"
#include "csrc/torch/small_blocks.h"

namespace torch_xla_triton::tensors {
namespace {

constexpr size_t kMaxAutogradMarks = 1 << 16;
// A graph of this many nodes is as costly to run twice as one with products.
constexpr size_t kLongGraph = 128;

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
  return !IsLeaf(node) && ((IsCall(node) && !IsCheck(node)) || IsCollective(node));
}

// Finds the nodes that follow from a launch or a product which is about to run.
class Walk {
 public:
  enum Source : uint8_t { kLaunch = 1, kProduct = 2 };

  explicit Walk(const States& about_to_run) {
    for (const auto& state : about_to_run) Visit(*state, true);
    running_ = order_.nodes.size();
    if (running_ < kLongGraph) return;
    for (size_t i = 0; i < running_; ++i)
      sources_[i] |= IsViewOfLeaf(*order_.nodes[i]) ? 0 : kProduct;
    is_costly_ = true;
  }

  c10::ArrayRef<const Node*> running() const { return {order_.nodes.data(), running_}; }
  bool IsCostly() const { return is_costly_; }
  bool Computes(const LazyState& state) const {
    auto position = order_.PositionOf(state.ir_value.node.get());
    return position && *position < running_;
  }
  uint8_t SourcesOf(const LazyState& state) { return is_costly_ ? Visit(state, false) : 0; }

 private:
  uint8_t Visit(const LazyState& state, bool is_about_to_run) {
    if (!state.ir_value) return 0;
    PostOrder::Position root = order_.Add(state.ir_value.node);
    for (size_t i = sources_.size(); i < order_.nodes.size(); ++i) {
      const Node& node = *order_.nodes[i];
      uint8_t sources =
          is_about_to_run ? MustRunOnce(node) * kLaunch | IsProduct(node) * kProduct : 0;
      for (PostOrder::Position operand : order_.OperandsOf(i)) sources |= sources_[operand];
      sources_.push_back(sources);
      is_costly_ |= sources != 0;
    }
    return sources_[root];
  }

  PostOrder order_;
  std::vector<uint8_t> sources_;
  size_t running_;
  bool is_costly_ = false;
};

// Moves the `others` that join into `chosen`, until no more do. `first` is the walk of `chosen`.
template <typename Joins>
void AddFollowers(States& chosen, States others, Walk first, Joins joins) {
  for (Walk walk = std::move(first); !others.empty(); walk = Walk(chosen)) {
    auto stays = [&](const auto& state) { return !IsPending(*state) || !joins(walk, *state); };
    auto joining = std::stable_partition(others.begin(), others.end(), stays);
    if (joining == others.end()) return;
    chosen.insert(chosen.end(), joining, others.end());
    others.erase(joining, others.end());
  }
}

// Along the longest way to a leaf, which passes through the first layer.
template <typename Visit>
void WalkToFirstLeaf(const Tensor& result, Visit visit) {
  for (const torch::autograd::Node* node = result.grad_fn().get(); node;) {
    visit(*node);
    const torch::autograd::Node* next = nullptr;
    for (const auto& edge : node->next_edges()) {
      if (edge.function && (!next || edge.function->topological_nr_ > next->topological_nr_))
        next = edge.function.get();
    }
    node = next;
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

void List(std::shared_ptr<LazyState> state) { Register(makers.arena, std::move(state)); }

void Unlist(LazyState& state) { Unregister(makers.arena, &state); }

int64_t Now() { return makers.now; }

int64_t StartOfForward(const Tensor& result) {
  uint64_t earliest = UINT64_MAX;
  WalkToFirstLeaf(result,
                  [&](const auto& node) { earliest = std::min(earliest, node.sequence_nr()); });
  const auto& marks = this_thread.autograd_marks;
  auto after = std::partition_point(marks.begin(), marks.end(),
                                    [&](const auto& mark) { return mark.first <= earliest; });
  return after == marks.end() ? Now() + 1 : after->second;
}

Tensor FirstLeafOf(const Tensor& result) {
  const torch::autograd::Node* last = nullptr;
  WalkToFirstLeaf(result, [&](const auto& node) { last = &node; });
  auto* leaf = dynamic_cast<const torch::autograd::AccumulateGrad*>(last);
  return leaf ? leaf->variable : Tensor();
}

States ForSync() {
  States chosen, others;
  for (auto& state : Unsettled()) (IsSyncedHere(*state) ? chosen : others).push_back(state);
  if (others.empty()) return chosen;
  AddFollowers(chosen, std::move(others), Walk(chosen), [](Walk& walk, const LazyState& state) {
    return walk.Computes(state) || (!IsSetAside(state) && walk.SourcesOf(state) & Walk::kLaunch);
  });
  return chosen;
}

bool DependsOn(const States& results, const States& others) {
  Walk walk(results);
  // One state may be in both lists, and then nothing else need refer to its node.
  ska::flat_hash_set<const Node*> running(walk.running().begin(), walk.running().end());
  return std::any_of(others.begin(), others.end(),
                     [&](const auto& other) { return running.count(other->ir_value.node.get()); });
}

Reading ForRead(States wanted, const std::function<bool(const Node&)>& is_of_step) {
  Walk first(wanted);
  const bool is_costly = first.IsCostly();
  const bool ends_step = std::any_of(first.running().begin(), first.running().end(),
                                     [&](const Node* node) { return is_of_step(*node); });
  ska::flat_hash_set<std::shared_ptr<LazyState>> is_wanted(wanted.begin(), wanted.end());
  States others = Unsettled();
  auto is_left_out = [&](const auto& state) {
    return is_wanted.count(state) || state->device != wanted[0]->device;
  };
  others.erase(std::remove_if(others.begin(), others.end(), is_left_out), others.end());
  AddFollowers(wanted, std::move(others), std::move(first),
               [&](Walk& walk, const LazyState& state) {
                 if (!IsSyncedHere(state))
                   return !IsSetAside(state) && walk.SourcesOf(state) & Walk::kLaunch;
                 if (ends_step || walk.SourcesOf(state)) return true;
                 return walk.Computes(state) && !IsViewOfLeaf(*state.ir_value.node);
               });
  return {std::move(wanted), is_costly, ends_step};
}

void SetAside(const LazyState& state) {
  std::lock_guard lock(makers.mutex);
  makers.others[state.unique_id] = nullptr;
}

void SetPendingAside() {
  for (const auto& state : Unsettled()) {
    if (IsPending(*state) && IsSyncedHere(*state)) SetAside(*state);
  }
}

}  // namespace torch_xla_triton::tensors
