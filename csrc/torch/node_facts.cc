#include "csrc/torch/node_facts.h"

#include <c10/util/flat_hash_map.h>

#include <cstdio>

#include "csrc/torch/xla_classes.h"

namespace torch_xla_triton::tensors {
namespace {

constexpr size_t kMaxDescribedNodes = 1 << 17;

struct Stamp {
  static constexpr uint32_t kNumberBits = 26, kPositions = 6, kTooMany = (1 << kPositions) - 1;

  uint32_t number : kNumberBits;
  // A bit for each position at which an operand was left out. They count in the node's hash.
  uint32_t absent : kPositions;
};

// It lies in the padding between a node's first two fields.
static_assert(sizeof(Stamp) == 4 && sizeof(torch::lazy::OpKind) == 4 && alignof(size_t) == 8);
Stamp& StampOf(const Node& node) {
  return *reinterpret_cast<Stamp*>(const_cast<torch::lazy::OpKind*>(&node.op_) + 1);
}

// Only a node's description tells these facts, and it is slow to make.
template <typename Facts, typename Parse>
const Facts& Described(const Node& node, const torch::lazy::hash_t& key, Parse parse) {
  static auto& known = *new ska::flat_hash_map<uint64_t, Facts>;
  if (auto found = known.find(Folded(key)); found != known.end()) return found->second;
  if (known.size() == kMaxDescribedNodes) known.clear();
  return known[Folded(key)] = parse(node.ToString());
}

// `xlac.computation_from_proto` puts the counts behind a computation's name.
Cost ParseCost(const std::string& text) {
  unsigned products = 0, launches = 0, collectives = 0, compiled = 0;
  // Another's computation, such as that of `scan`, does not tell.
  unsigned checks = 1;
  if (size_t start = text.rfind(" products="); start != text.npos) {
    std::sscanf(&text[start], " products=%u launches=%u collectives=%u compiled=%u checks=%u",
                &products, &launches, &collectives, &compiled, &checks);
  }
  if (compiled) products = std::max(products + launches, 1u);
  return {products, compiled > 0, launches && !products, collectives > 0, checks > 0};
}

// `type` is such as "bf16", "f8e5m2" or "pred".
int64_t BytesPerElement(std::string_view type) {
  size_t digits = type.find_first_of("0123456789");
  return digits == type.npos ? 1 : std::max(std::atoi(&type[digits]) / 8, 1);
}

// From such as "xla_shape=(f32[2,3]{1,0}, s64[]), dynamic_dims: ()".
c10::SmallVector<ShapeFacts, 1> ParseShapes(std::string_view text) {
  text = text.substr(text.find("xla_shape="));
  text = text.substr(0, text.find(", dynamic_dims"));
  c10::SmallVector<ShapeFacts, 1> shapes;
  for (size_t open = text.find('['); open != text.npos; open = text.find('[', open + 1)) {
    size_t start = text.find_last_of("=( /", open) + 1, close = text.find(']', open);
    ShapeFacts& shape = shapes.emplace_back();
    shape.hash = std::hash<std::string_view>()(text.substr(start, close - start));
    shape.bytes = BytesPerElement(text.substr(start, open - start));
    for (size_t before = open; before + 1 < close; before = text.find_first_of(",]", before + 1))
      shape.bytes *= shape.sizes.emplace_back(std::atoll(&text[before + 1]));
  }
  return shapes;
}

}  // namespace

void StampNode(Node& node, torch::lazy::OpList operands) {
  Stamp stamp = {uint32_t(nodes_traced.fetch_add(1, std::memory_order_relaxed) + 1), 0};
  for (size_t i = 0; i < operands.size() && operands.size() != node.operands_.size(); ++i) {
    if (!operands[i]) stamp.absent |= i < Stamp::kPositions ? 1 << i : Stamp::kTooMany;
  }
  StampOf(node) = stamp;
}

void Renumber(Node& node, uint64_t number) { StampOf(node).number = number; }

uint32_t AgeOf(const Node& node) {
  return (nodes_traced - StampOf(node).number) % (1 << Stamp::kNumberBits);
}

bool IsCall(const Node& node) {
  std::string_view name = typeid(node).name();
  return name == "N9torch_xla15UserComputationE" || name == "N9torch_xla10CustomCallE";
}

bool IsCheck(const Node& node) {
  static const c10::Symbol check = c10::Symbol::fromQualString("xla::check");
  return node.op().op == check;
}

bool IsCollective(const Node& node) {
  static const ska::flat_hash_set<std::string_view> classes = {
      "N9torch_xla9AllReduceE",
      "N9torch_xla9AllGatherE",
      "N9torch_xla18AllGatherCoalescedE",
      "N9torch_xla13ReduceScatterE",
      "N9torch_xla22ReduceScatterCoalescedE",
      "N9torch_xla8AllToAllE",
      "N9torch_xla17CollectivePermuteE",
      "N9torch_xla4SendE",
      "N9torch_xla4RecvE"};
  return classes.count(typeid(node).name());
}

bool IsProduct(const Node& node) {
  static const c10::Symbol einsum_backward = c10::Symbol::fromQualString("xla::einsum_backward");
  switch (node.op().op) {
    case at::aten::mm:
    case at::aten::addmm:
    case at::aten::matmul:
    case at::aten::baddbmm:
    case at::aten::einsum:
    case at::aten::convolution_overrideable:
    case at::aten::convolution_backward_overrideable:
      return true;
    default:
      return node.op().op == einsum_backward;
  }
}

bool IsView(const Node& node) {
  switch (node.op().op) {
    case at::aten::view:
    case at::aten::permute:
    case at::aten::expand:
    case at::aten::squeeze:
    case at::aten::unsqueeze:
      return node.operands_.size() == 1;
    default:
      return false;
  }
}

bool IsCast(const Node& node) {
  static const c10::Symbol cast = c10::Symbol::fromQualString("xla::cast");
  return node.op().op == cast;
}

bool IsViewOfLeaf(const Node& last) {
  // A loop that only reshapes must not make this slow, or keep its graph for ever.
  constexpr int kMaxSteps = 8;
  const Node* node = &last;
  for (int step = 0; step < kMaxSteps && (IsView(*node) || IsCast(*node)); ++step)
    node = node->operands_[0].get();
  return IsLeaf(*node);
}

Cost CostOf(const Node& node) {
  if (IsCall(node)) return Described<Cost>(node, OwnHash(node), ParseCost);
  return {IsProduct(node), false, false, IsCollective(node)};
}

const ShapeFacts& ShapeOf(const Node& node, size_t output) {
  static const ShapeFacts unknown{};
  const auto& shapes =
      Described<c10::SmallVector<ShapeFacts, 1>>(node, node.shapeHash(), ParseShapes);
  return output < shapes.size() ? shapes[output] : unknown;
}

torch::lazy::hash_t OwnHash(const Node& node) {
  CheckFieldsOf(node);
  return WholeNode(node).own_hash;
}

void Rehash(const Node& node) {
  const torch::lazy::hash_t& own = WholeNode(node).own_hash;
  torch::lazy::hash_t& whole = WholeNode(node).graph_hash;
  uint32_t absent = StampOf(node).absent;
  // The old hash may make equal graphs differ, but it never makes different ones equal.
  torch::lazy::hash_t hash = absent == Stamp::kTooMany ? whole : own;
  if (absent == Stamp::kTooMany) absent = 0;
  for (size_t next = 0; next < node.operands_.size() || absent; absent >>= 1) {
    hash = torch::lazy::HashCombine(
        hash, absent & 1 ? torch::lazy::hash_t(static_cast<uint64_t>(torch::lazy::kNullOpt))
                         : node.operands_as_outputs_[next++].hash());
  }
  whole = hash;
}

}  // namespace torch_xla_triton::tensors
