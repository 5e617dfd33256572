#include "csrc/torch/edges.h"

#include <deque>

#include "csrc/torch/traces.h"

namespace torch_xla_triton::tensors {
namespace {

constexpr size_t kMaxEdges = 1024;

// Either may outlive the other: the tensor gets a buffer, or only the graph still uses its value.
struct EdgeMark {
  std::weak_ptr<LazyState> state;
  std::weak_ptr<const void> source;
  size_t output;
  bool is_result;

  bool IsGone() const { return state.expired() && source.expired(); }
};

// Never destroyed, since tensors outlive static objects.
auto& edge_marks = *new std::deque<EdgeMark>;

EdgeMark MarkOf(const std::shared_ptr<LazyState>& state, bool is_result) {
  if (auto buffer = BufferOf(*state)) return {state, buffer, 0, is_result};
  return {state, state->ir_value.node, state->ir_value.index, is_result};
}

}  // namespace

void MarkEdge(const Tensor& value, bool is_result) {
  NoteUnrepeatable();
  auto state = LazyStateOf(value);
  if (!state) return;
  if (HasEdges() && edge_marks.size() == kMaxEdges) edge_marks.pop_front();
  edge_marks.push_back(MarkOf(state, is_result));
}

bool HasEdges() {
  while (!edge_marks.empty() && edge_marks.front().IsGone()) edge_marks.pop_front();
  return !edge_marks.empty();
}

Edges::Edges() {
  auto add = [&](const EdgeMark& mark) {
    if (auto source = mark.source.lock())
      (mark.is_result ? results_ : inputs_).emplace(source.get(), mark.output);
  };
  for (EdgeMark& mark : edge_marks) {
    add(mark);
    if (auto state = mark.state.lock()) add(mark = MarkOf(state, mark.is_result));
  }
}

Edges::Source Edges::SourceOf(const torch::lazy::Output& value) {
  auto buffer = BufferOf(value.node);
  return buffer ? Source(buffer.get(), 0) : Source(value.node, value.index);
}

bool Edges::Has(const torch::lazy::Output& value) const {
  return inputs_.count(SourceOf(value)) || results_.count(SourceOf(value));
}

bool Edges::IsOutside(const Node& node) const {
  auto next = inputs_.lower_bound({&node, 0});
  if (next != inputs_.end() && next->first == &node) return true;
  return std::any_of(node.operands().begin(), node.operands().end(),
                     [&](const auto& operand) { return results_.count(SourceOf(operand)); });
}

bool Edges::AreIn(const Timeline& timeline, Timeline::Range range) const {
  if (inputs_.empty() && results_.empty()) return false;
  for (Timeline::Place place = range.begin; place < range.end; ++place) {
    const Node& node = *timeline.entries[place].node;
    auto is_edge = [&](const auto& operand) { return Has(operand); };
    if (IsOutside(node) || std::any_of(node.operands().begin(), node.operands().end(), is_edge))
      return true;
  }
  return false;
}

}  // namespace torch_xla_triton::tensors
