#include "csrc/torch/value_labels.h"

#include <torch/csrc/lazy/backend/backend_interface.h>

#include <mutex>
#include <thread>
#include <unordered_set>

#include "csrc/torch/lazy_state.h"
#include "csrc/torch/wrappers.h"

namespace torch_xla_triton::tensors {
namespace {

// A lazy node's output, or a buffer. Neither ever changes its contents.
struct Contents {
  explicit Contents(const LazyState& state) : source(state.handle) {
    if (state.handle || !state.ir_value) return;
    // An upload is a node at first, and torch_xla may put its buffer there at any time.
    source = torch::lazy::getBackend()->GetComputationDataFromNode(state.ir_value.node.get());
    if (!source.expired()) return;
    source = state.ir_value.node;
    output = state.ir_value.index;
  }

  bool AreThoseOf(const LazyState& state) const {
    Contents now(state);
    return !source.expired() && source.lock() == now.source.lock() && output == now.output;
  }

  std::weak_ptr<const void> source;
  size_t output = 0;
};

struct Label final : c10::BackendMeta {
  Label(const std::shared_ptr<LazyState>& state, std::shared_ptr<const Formula> formula)
      : state(state), contents(*state), formula(std::move(formula)) {}

  ~Label() override {
    std::lock_guard lock(mutex);
    recent.erase(this);
  }

  // For `recent`, and for `contents`, which only `thread` writes.
  // Never destroyed, since tensors outlive static objects.
  static inline std::mutex& mutex = *new std::mutex;
  // Those made since the last sync.
  static inline std::unordered_set<Label*>& recent = *new std::unordered_set<Label*>;

  const std::thread::id thread = std::this_thread::get_id();
  const std::weak_ptr<LazyState> state;
  Contents contents;
  const std::shared_ptr<const Formula> formula;
};

std::vector<c10::intrusive_ptr<Label>> TakeRecentLabels() {
  std::vector<c10::intrusive_ptr<Label>> labels;
  std::lock_guard lock(Label::mutex);
  for (Label* label : Label::recent) {
    if (auto held = Revive(label)) labels.push_back(std::move(held));
  }
  Label::recent.clear();
  return labels;
}

}  // namespace

void LabelValue(const Tensor& value, std::shared_ptr<const Formula> formula) {
  std::shared_ptr<LazyState> state = LazyStateOf(value);
  if (!state) return;
  auto label = c10::make_intrusive<Label>(state, std::move(formula));
  value.unsafeGetTensorImpl()->set_backend_meta(label);
  std::lock_guard lock(Label::mutex);
  Label::recent.insert(label.get());
}

std::shared_ptr<const Formula> FormulaOf(const Tensor& value) {
  auto* label = dynamic_cast<Label*>(value.unsafeGetTensorImpl()->get_backend_meta());
  std::shared_ptr<LazyState> state = label ? LazyStateOf(value) : nullptr;
  if (!state) return nullptr;
  std::lock_guard lock(Label::mutex);
  return label->contents.AreThoseOf(*state) ? label->formula : nullptr;
}

void KeepLabelsAcross(const std::function<void()>& sync) {
  std::vector<c10::intrusive_ptr<Label>> holding;
  for (const auto& label : TakeRecentLabels()) {
    // Another thread may change its own values while the sync starts.
    if (label->thread != std::this_thread::get_id()) continue;
    auto state = label->state.lock();
    if (state && label->contents.AreThoseOf(*state)) holding.push_back(label);
  }
  sync();
  for (const auto& label : holding) {
    auto state = label->state.lock();
    std::lock_guard lock(Label::mutex);
    if (state && state->handle) label->contents = Contents(*state);
    // A clone that still shares its source's buffer gets one of its own in a later sync.
    if (state && (IsPending(*state) || WholeState(*state).is_cloned))
      Label::recent.insert(label.get());
  }
}

}  // namespace torch_xla_triton::tensors
