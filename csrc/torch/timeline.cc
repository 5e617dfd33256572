#include "csrc/torch/timeline.h"

#include "csrc/torch/post_order.h"
#include "csrc/torch/storage_notes.h"

namespace torch_xla_triton::tensors {

Timeline::Timeline(const States& roots) {
  PostOrder order;
  std::vector<PostOrder::Position> root_positions, by_age;
  for (const auto& root : roots) root_positions.push_back(order.Add(root->ir_value.node));

  std::vector<uint32_t> ages(order.nodes.size(), UINT32_MAX);
  for (PostOrder::Position i = 0; i < ages.size(); ++i) {
    const Node* node = order.nodes[i];
    if (IsLeaf(*node)) {
      auto buffer = BufferOf(node);
      if (buffer) inputs.push_back(node);
      if (buffer.use_count() == 2 && !order.other_holders[i]) spent_inputs.push_back(node);
      continue;
    }
    // Ages wrap around, and a node must still follow its operands.
    ages[i] = AgeOf(*node);
    for (PostOrder::Position operand : order.OperandsOf(i))
      ages[i] = std::min(ages[i], ages[operand]);
    by_age.push_back(i);
  }
  std::stable_sort(by_age.begin(), by_age.end(), [&](auto a, auto b) { return ages[a] > ages[b]; });

  std::vector<Place> places(ages.size(), kLeaf);
  entries.reserve(by_age.size());
  for (PostOrder::Position i : by_age) {
    places[i] = entries.size();
    Entry& entry = entries.emplace_back();
    entry.node = const_cast<Node*>(order.nodes[i]);
    for (PostOrder::Position operand : order.OperandsOf(i))
      entry.operands.push_back(places[operand]);
    entry.cost = CostOf(*entry.node);
    has_products |= entry.cost.products > 0;
    has_collectives |= entry.cost.has_collectives;
  }

  ska::flat_hash_set<const LazyState*> written;
  for (const c10::Storage& storage : History::Storages()) {
    written.insert(BaseStateOf(storage).get());
    for (const Version& version : NotesOf(*storage.unsafeGetStorageImpl()).history->earlier)
      earlier_values.emplace(version.node.node.get(), version.node.index);
  }
  for (size_t i = 0; i < roots.size(); ++i) {
    Place place = root_places.emplace_back(places[root_positions[i]]);
    if (place == kLeaf) continue;
    entries[place].is_root = true;
    entries[place].is_written |= written.count(roots[i].get());
  }
}

size_t Timeline::SizeOf(Range range) const {
  size_t size = 0;
  for (Place place = range.begin; place < range.end; ++place) size += entries[place].size();
  return size;
}

uint64_t Timeline::HashOfShapes(Place place) const {
  const Node& node = *entries[place].node;
  uint64_t hash = 0;
  for (size_t output = 0; output < node.num_outputs(); ++output)
    hash = Mix(hash, ShapeOf(node, output).hash);
  for (const torch::lazy::Output& operand : node.operands())
    hash = Mix(hash, ShapeOf(*operand.node, operand.index).hash);
  return hash;
}

torch::lazy::Output Timeline::SourceOf(Place place, size_t operand, Place* source_place) const {
  while (true) {
    const Entry& user = entries[place];
    const torch::lazy::Output& source = user.node->operand(operand);
    place = user.operands[operand];
    if (source_place) *source_place = place;
    if (place == kLeaf || !(IsView(*source.node) || IsCast(*source.node))) return source;
    operand = 0;
  }
}

}  // namespace torch_xla_triton::tensors
