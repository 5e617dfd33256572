#include "csrc/torch/edges.h"

#include <deque>

namespace torch_xla_triton::tensors {
namespace {

constexpr size_t kMaxEdges = 1024;

// Either may outlive the other: the tensor gets a buffer, or only the graph still uses its value.
struct EdgeMark {
  std::weak_ptr<LazyState> state;
  std::weak_ptr<const void> source;
  size_t output;

  bool IsGone() const { return state.expired() && source.expired(); }
};

// Never destroyed, since tensors outlive static objects.
auto& edge_marks = *new std::deque<EdgeMark>;

EdgeMark MarkOf(const std::shared_ptr<LazyState>& state) {
  if (auto buffer = BufferOf(*state)) return {state, buffer, 0};
  return {state, state->ir_value.node, state->ir_value.index};
}

}  // namespace

void MarkEdge(const Tensor& value) {
  auto state = LazyStateOf(value);
  if (!state) return;
  if (HasEdges() && edge_marks.size() == kMaxEdges) edge_marks.pop_front();
  edge_marks.push_back(MarkOf(state));
}

bool HasEdges() {
  while (!edge_marks.empty() && edge_marks.front().IsGone()) edge_marks.pop_front();
  return !edge_marks.empty();
}

Edges::Edges() {
  auto add = [&](const EdgeMark& mark) {
    if (auto source = mark.source.lock()) sources_.emplace(source.get(), mark.output);
  };
  for (EdgeMark& mark : edge_marks) {
    add(mark);
    if (auto state = mark.state.lock()) add(mark = MarkOf(state));
  }
}

bool Edges::Has(const torch::lazy::Output& value) const {
  auto buffer = BufferOf(value.node);
  return buffer ? sources_.count({buffer.get(), 0}) : sources_.count({value.node, value.index});
}

bool Edges::AreAt(const Node& node) const {
  auto next = sources_.lower_bound({&node, 0});
  if (next != sources_.end() && next->first == &node) return true;
  const auto& operands = node.operands();
  return std::any_of(operands.begin(), operands.end(), [&](const auto& each) { return Has(each); });
}

bool Edges::AreIn(const Timeline& timeline, Timeline::Range range) const {
  for (Timeline::Place place = range.begin; place < range.end && !sources_.empty(); ++place) {
    if (AreAt(*timeline.entries[place].node)) return true;
  }
  return false;
}

}  // namespace torch_xla_triton::tensors
