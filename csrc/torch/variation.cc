#include "csrc/torch/variation.h"

#include <c10/util/flat_hash_map.h>

#include <deque>
#include <numeric>

#include "csrc/torch/cut_limits.h"

namespace torch_xla_triton::tensors {
namespace {

// One flag for each node of a range.
using Mask = std::vector<bool>;

// Products mark the model, so they outweigh the many nodes of a loss or an optimizer.
constexpr size_t kWeightOfProduct = 50;
// A call with this many operands works on all of a model's parameters.
constexpr size_t kWideCall = 16;
constexpr size_t kKeptVariants = 8, kMaxKeptNodes = 1 << 22, kKeptCounts = 64;
// A graph that has been the same this many times in a row is compiled whole after all.
constexpr int kSteadyRuns = 8;

thread_local std::vector<int64_t> recent_counts;

// A range's nodes, numbered from zero. What lies before the range counts as a leaf.
class Stretch {
 public:
  Stretch(const Timeline& timeline, Timeline::Range range) : timeline(timeline), range(range) {}

  size_t size() const { return range.length(); }
  const Timeline::Entry& operator[](size_t i) const { return timeline.entries[range.begin + i]; }
  // Negative for a leaf.
  int32_t OperandOf(size_t i, size_t operand) const {
    return std::max((*this)[i].operands[operand] - range.begin, -1);
  }
  size_t WeightOf(size_t i) const { return 1 + kWeightOfProduct * (*this)[i].cost.products; }

  // Whether the masked nodes are the lesser part of a model's graph.
  bool IsMinor(const Mask& mask) const {
    size_t weights[2] = {}, products[2] = {};
    for (size_t i = 0; i < size(); ++i) {
      weights[mask[i]] += WeightOf(i);
      products[mask[i]] += (*this)[i].cost.products;
    }
    return weights[false] > weights[true] && products[false] > products[true];
  }

  const Timeline& timeline;
  const Timeline::Range range;
};

struct Variant {
  explicit Variant(const Stretch& nodes) {
    for (size_t i = 0; i < nodes.size(); ++i) {
      shapes.push_back(nodes.timeline.HashOfShapes(nodes.range.begin + i));
      attributes.push_back(Folded(OwnHash(*nodes[i].node)));
      hash = Mix(Mix(hash, shapes.back()), attributes.back());
    }
  }

  std::vector<uint32_t> shapes, attributes;
  uint64_t hash = 0;
};

// Graphs that differ only in their nodes' shapes and attributes.
struct Family {
  std::deque<Variant> recent;
  // For each variant, whether it was compiled whole.
  ska::flat_hash_map<uint64_t, bool> is_whole;
  // The nodes that have been seen to change.
  Mask varying;
  // The last variant, and how often in a row it has come.
  uint64_t last = 0;
  int streak = 0;
  bool has_steady_variant = false;
};

// Weights of other shapes mean another model, however alike the two are.
uint64_t HashOfStructure(const Stretch& nodes) {
  uint64_t hash = 0;
  for (size_t i = 0; i < nodes.size(); ++i) {
    const Node& node = *nodes[i].node;
    hash = Mix(hash, uint32_t(node.op().op));
    for (size_t operand = 0; operand < node.operands_.size(); ++operand) {
      hash = Mix(hash, nodes.OperandOf(i, operand));
      if (!IsProduct(node)) continue;
      const Node& source = *nodes.timeline.SourceOf(nodes.range.begin + i, operand).node;
      if (IsLeaf(source)) hash = Mix(hash, ShapeOf(source, 0).hash);
    }
  }
  return hash;
}

// Never destroyed, since a thread may sync while the process ends.
auto& families = *new ska::flat_hash_map<uint64_t, Family>;
size_t kept_nodes = 0;

Family& FamilyOf(const Stretch& nodes) {
  if (kept_nodes > kMaxKeptNodes) ForgetVariation();
  Family& family = families[HashOfStructure(nodes)];
  if (family.varying.size() != nodes.size()) {
    family = {{}, {}, Mask(nodes.size())};
    kept_nodes += kKeptVariants * (nodes.size() + 64);
  }
  return family;
}

// Compares a new variant with the most similar recent one.
void Learn(Family& family, Variant variant, const Stretch& nodes, const Mask& known) {
  std::optional<Mask> best;
  size_t least_weight = SIZE_MAX;
  for (const Variant& earlier : family.recent) {
    // A first step often has other constants than all later ones, so attributes must keep changing.
    if (earlier.shapes == variant.shapes && family.recent.size() < 2) continue;
    Mask mask = known;
    size_t weight = 0;
    for (size_t i = 0; i < nodes.size(); ++i) {
      if (earlier.shapes[i] != variant.shapes[i] || earlier.attributes[i] != variant.attributes[i])
        mask[i] = true;
      if (mask[i]) weight += nodes.WeightOf(i);
    }
    if (weight >= least_weight) continue;
    least_weight = weight;
    best = std::move(mask);
  }
  if (best && nodes.IsMinor(*best)) family.varying = std::move(*best);
  if (family.recent.size() == kKeptVariants) family.recent.pop_front();
  family.recent.push_back(std::move(variant));
}

// Adds the nodes that have `count` as a size, unless that is also one of the model's own sizes.
void AddCounted(const Stretch& nodes, int64_t count, Mask& mask) {
  // Reshapes add multiples of it.
  std::vector<int64_t> counts = {count};
  auto has_count = [&](const Node& node, size_t output) {
    const at::DimVector& sizes = ShapeOf(node, output).sizes;
    return std::find_first_of(sizes.begin(), sizes.end(), counts.begin(), counts.end()) !=
           sizes.end();
  };
  Mask added = mask, follows_count(nodes.size()), follows_product(nodes.size());
  for (size_t i = 0; i < nodes.size(); ++i) {
    const Node& node = *nodes[i].node;
    const bool is_product = follows_product[i] = nodes[i].cost.products > 0;
    bool is_counted = false;
    for (size_t output = 0; output < node.num_outputs(); ++output)
      is_counted |= has_count(node, output);
    for (size_t operand = 0; operand < node.operands_.size(); ++operand) {
      const torch::lazy::Output& value = node.operand(operand);
      const bool has_it = has_count(*value.node, value.index);
      is_counted |= has_it;
      if (has_it && is_product && IsViewOfLeaf(*value.node)) return;
      int32_t source = nodes.OperandOf(i, operand);
      if (source < 0 ? has_it : follows_count[source]) follows_count[i] = true;
      if (source >= 0 && follows_product[source]) follows_product[i] = true;
    }
    if (is_counted && follows_product[i] && !follows_count[i]) return;
    if (!is_counted) continue;
    added[i] = true;
    if (node.op().op != at::aten::view || has_count(node, 0)) continue;
    for (int64_t size : ShapeOf(node, 0).sizes) {
      if (size && size % count == 0) counts.push_back(size);
    }
  }
  if (nodes.IsMinor(added)) mask = std::move(added);
}

// Adds the nodes that work at true sizes, beside a padded graph. Scalars have no size, so only
// other values join nodes into groups. A group has true sizes if it touches an edge, or if it has
// nothing to do with the model.
void AddTrueSizes(const Stretch& nodes, const Edges& edges, Mask& mask) {
  enum Trait { kAtEdge = 1, kHasSizes = 2, kOfModel = 4 };
  auto is_fixed = [&](size_t i) {
    return nodes[i].cost.is_compiled ||
           (IsCall(*nodes[i].node) && nodes[i].operands.size() >= kWideCall);
  };
  std::vector<uint32_t> leaders(nodes.size()), traits(nodes.size());
  std::iota(leaders.begin(), leaders.end(), 0);
  auto leader_of = [&](uint32_t i) {
    while (leaders[i] != i) i = leaders[i] = leaders[leaders[i]];
    return i;
  };
  for (size_t i = 0; i < nodes.size(); ++i) {
    const Node& node = *nodes[i].node;
    if (edges.IsOutside(node)) traits[i] |= kAtEdge;
    if (!ShapeOf(node, 0).is_scalar()) traits[i] |= kHasSizes;
    if (nodes[i].cost.products || nodes[i].is_written) traits[i] |= kOfModel;
    for (size_t operand = 0; operand < node.operands_.size(); ++operand) {
      const torch::lazy::Output& value = node.operand(operand);
      if (ShapeOf(*value.node, value.index).is_scalar() || edges.Has(value)) continue;
      traits[i] |= kHasSizes;
      int32_t source = nodes.OperandOf(i, operand);
      if (source < 0) continue;
      if (is_fixed(i) || is_fixed(source)) {
        traits[i] |= kOfModel;
        traits[source] |= kOfModel;
      } else {
        leaders[leader_of(i)] = leader_of(source);
      }
    }
  }
  for (size_t i = 0; i < nodes.size(); ++i) traits[leader_of(i)] |= traits[i];
  for (size_t i = 0; i < nodes.size(); ++i) {
    uint32_t group = traits[leader_of(i)];
    if (!is_fixed(i) && (group & kAtEdge || group == kHasSizes)) mask[i] = true;
  }
}

// Varying and stable stages take turns. They are counted from the last, and each node is in the
// latest that it can be, so that few values have to be kept between them.
struct Stages {
  Stages(const Stretch& nodes, Mask varying, bool last_varies) : last_varies(last_varies) {
    do {
      Assign(nodes, varying);
    } while (JoinLightStages(nodes, varying));
  }

  bool Varies(uint32_t stage) const { return last_varies != stage % 2; }
  size_t Count() const { return weights.size() - std::count(weights.begin(), weights.end(), 0); }

  const bool last_varies;
  std::vector<uint32_t> stage_of;
  std::vector<size_t> weights;

 private:
  void Assign(const Stretch& nodes, const Mask& varying) {
    stage_of.assign(nodes.size(), 0);
    weights.clear();
    for (size_t i = nodes.size(); i--;) {
      uint32_t stage = stage_of[i] += Varies(stage_of[i]) != varying[i];
      if (stage >= weights.size()) weights.resize(stage + 1);
      weights[stage] += nodes.WeightOf(i) + (IsCall(*nodes[i].node) ? nodes[i].operands.size() : 0);
      for (size_t operand = 0; operand < nodes[i].operands.size(); ++operand) {
        if (int32_t source = nodes.OperandOf(i, operand); source >= 0)
          stage_of[source] = std::max(stage_of[source], stage);
      }
    }
  }

  // A stable stage that is quick to compile is not worth an execution of its own.
  bool JoinLightStages(const Stretch& nodes, Mask& varying) const {
    bool has_joined = false;
    for (size_t i = 0; i < nodes.size(); ++i) {
      if (!varying[i] && weights[stage_of[i]] <= kWeightOfProduct) varying[i] = has_joined = true;
    }
    return has_joined;
  }
};

void AppendStages(const Stretch& nodes, const Mask& varying, Parts& parts) {
  Stages ends_stable(nodes, varying, false), ends_varying(nodes, varying, true);
  const Stages& stages = ends_varying.Count() < ends_stable.Count() ? ends_varying : ends_stable;
  std::vector<uint32_t> numbers(stages.weights.size());
  for (size_t stage = numbers.size(); stage--;) {
    numbers[stage] = parts.varies.size();
    if (stages.weights[stage]) parts.varies.push_back(stages.Varies(stage));
  }
  for (uint32_t stage : stages.stage_of) parts.part_of.push_back(numbers[stage]);
}

// A result that grows by concatenation is new every time, and so is what has true sizes while a
// model runs padded. That shows sooner than for other graphs.
bool KeepsChanging(const Family& family, const Stretch& nodes) {
  bool concatenates = false;
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (nodes[i].cost.products || nodes[i].cost.is_launch) return false;
    concatenates |= nodes[i].node->op().op == at::aten::cat;
  }
  return family.is_whole.size() > cut_limits.compiled_sizes / (concatenates || HasEdges() ? 8 : 1);
}

}  // namespace

void NoteCount(int64_t count) {
  // Nearly every graph has a size of 1 somewhere.
  if (count < 2) return;
  if (recent_counts.size() == kKeptCounts) recent_counts.erase(recent_counts.begin());
  recent_counts.push_back(count);
}

void ForgetCounts() { recent_counts.clear(); }

void ForgetVariation() {
  families.clear();
  kept_nodes = 0;
}

void DivideByVariation(const Timeline& timeline, Timeline::Range range, const Edges& edges,
                       Parts& parts) {
  const Stretch nodes(timeline, range);
  Family& family = FamilyOf(nodes);
  if (family.recent.empty()) {
    for (int64_t count : recent_counts) AddCounted(nodes, count, family.varying);
  }
  Mask varying = family.varying;
  const bool has_edges = edges.AreIn(timeline, range);
  if (has_edges) AddTrueSizes(nodes, edges, varying);

  Variant variant(nodes);
  if (family.is_whole.size() > kMaxKeptNodes / 1024) family.is_whole.clear();
  auto [entry, is_new] = family.is_whole.emplace(variant.hash, false);
  family.streak = std::exchange(family.last, variant.hash) == variant.hash ? family.streak + 1 : 1;
  if (is_new) Learn(family, std::move(variant), nodes, varying);
  for (size_t i = 0; i < nodes.size(); ++i) varying[i] = varying[i] || family.varying[i];

  bool& is_whole = entry->second;
  bool has_varying = std::find(varying.begin(), varying.end(), true) != varying.end();
  // Only once, since data that is sorted by length has many such runs.
  if (has_varying && !has_edges && !is_whole && family.streak >= kSteadyRuns)
    is_whole = !std::exchange(family.has_steady_variant, true);
  if (has_varying && (has_edges || !is_whole)) return AppendStages(nodes, varying, parts);
  parts.part_of.resize(range.end, parts.varies.size());
  parts.varies.push_back(!is_whole && KeepsChanging(family, nodes));
  is_whole = !parts.varies.back();
}

}  // namespace torch_xla_triton::tensors
