#include "csrc/torch/patterns.h"

#include <malloc.h>
#include <torch/csrc/lazy/core/config.h>
#include <torch/csrc/lazy/core/metrics.h>

#include "csrc/torch/modes.h"
#include "csrc/torch/node_facts.h"
#include "csrc/torch/pending.h"
#include "csrc/torch/required_imports.h"
#include "csrc/torch/words.h"

namespace torch_xla_triton::tensors {
namespace {

using torch::lazy::NodePtr;

constexpr size_t kMaxInputPatterns = 4096;

std::atomic<bool> are_patterns_allowed = false;

// A node's class does not tell its size. But `make_shared` has put it at the end of a block.
size_t BytesOf(const NodePtr& node) {
  auto* block = reinterpret_cast<char*>(node._M_refcount._M_pi);
  size_t start = reinterpret_cast<char*>(node.get()) - block, size = malloc_usable_size(block);
  return start < size ? (size - start) / alignof(XlaNode) * alignof(XlaNode) : 0;
}

// Has `allocate_shared` leave room behind its object.
template <typename T>
struct WithRoom {
  using value_type = T;

  WithRoom(size_t bytes, void** room) : bytes(bytes), room(room) {}
  template <typename Other>
  WithRoom(const WithRoom<Other>& other) : WithRoom(other.bytes, other.room) {}

  T* allocate(size_t) {
    constexpr size_t kStart = (sizeof(T) + 15) / 16 * 16;
    auto* block = static_cast<char*>(::operator new(kStart + bytes));
    *room = block + kStart;
    return reinterpret_cast<T*>(block);
  }
  void deallocate(T* block, size_t) { ::operator delete(block); }

  size_t bytes;
  void** room;
};

// The fields that a copy has for itself, besides its operands. All others are the pattern's bytes,
// and never change.
template <typename Visit>
void ForOwnFields(XlaNode& node, Visit visit) {
  if (IsInput(node)) visit(static_cast<XlaInputNode&>(node).buffer);
  visit(node.user_metadata_);
  visit(node.dynamic_dims);
  visit(node.shardings);
}

// Gives an empty list its room at `place`, so that a walk of the graph finds it beside its node.
// The list must not outgrow that, nor be destroyed. Gives the room's end.
template <typename Item>
void* Lodge(std::vector<Item>& list, void* place, size_t capacity) {
  auto& pointers = (new (&list) std::vector<Item>)->_M_impl;
  pointers._M_start = pointers._M_finish = static_cast<Item*>(place);
  return pointers._M_end_of_storage = pointers._M_start + capacity;
}

// Stands in for a copy's destructor, which would free what is the pattern's.
struct OwnerOfCopy {
  ~OwnerOfCopy() {
    copy->operands_.clear();
    ForOwnFields(*copy, [](auto& field) { std::destroy_at(&field); });
  }

  XlaNode* copy;
  NodePtr pattern;
};

template <typename Object>
void*& ClassOf(const Object& object) {
  return *reinterpret_cast<void**>(const_cast<Object*>(&object));
}

// Stands in for the method with which a value makes the node of its buffer. Most of that one's time
// goes into printing the shape, for its hash.
torch::lazy::Value InputNode(const torch::lazy::LazyTensor* tensor,
                             const torch::lazy::BackendDataPtr& buffer, bool is_read_only) {
  static auto& patterns = *new ByWords<NodePattern>(kMaxInputPatterns);
  const XlaShape& shape = static_cast<const XlaBuffer&>(*buffer).xla_shape;
  std::optional<at::IntArrayRef> sizes = shape.Sizes();
  if (!sizes || !MayUsePatterns()) return tensor->CreateTensorNode(buffer, is_read_only);

  // A sharded buffer has another class.
  Words key;
  key.Add(reinterpret_cast<uintptr_t>(ClassOf(*buffer)));
  key.Add(uint64_t(shape.type));
  key.Add(*sizes);
  const NodePattern* pattern = patterns.Find(key);
  if (!pattern) {
    torch::lazy::Value made = tensor->CreateTensorNode(buffer, is_read_only);
    if (!NodePattern::CanBeMadeOf(made.node) || !sizes->equals(ShapeOf(*made.node, 0).sizes))
      return made;
    NodePattern detached(std::move(made.node));
    detached.Detach();
    pattern = &patterns.Put(key, std::move(detached));
  }
  buffer->SetInfo(std::make_shared<Executor::DeviceDataInfo>(tensor->GetUniqueId(), is_read_only));
  return pattern->CopyInput(buffer);
}

}  // namespace

void AllowPatterns(bool is_allowed) { are_patterns_allowed = is_allowed; }

bool MayUsePatterns() {
  return are_patterns_allowed && !FLAGS_torch_lazy_ir_debug && !SizesMayBeDynamic();
}

bool NodePattern::CanBeMadeOf(const NodePtr& node) {
  CheckFieldsOf(*node);
  const XlaNode& whole = WholeNode(*node);
  return BytesOf(node) >= sizeof(XlaNode) && whole.dynamic_dims.empty() && whole.shardings.empty();
}

NodePattern::NodePattern(NodePtr node) : node_(std::move(node)), bytes_(BytesOf(node_)) {}

void NodePattern::Detach() {
  node_->operands_.clear();
  node_->operands_as_outputs_.clear();
  if (IsInput(*node_)) static_cast<XlaInputNode&>(*node_).buffer = nullptr;
}

NodePtr NodePattern::Blank(size_t operands) const {
  void* room;
  const size_t bytes = bytes_ + operands * (sizeof(NodePtr) + sizeof(torch::lazy::Output));
  auto owner = std::allocate_shared<OwnerOfCopy>(WithRoom<OwnerOfCopy>(bytes, &room));
  std::memcpy(room, static_cast<const void*>(node_.get()), bytes_);
  XlaNode* copy = owner->copy = static_cast<XlaNode*>(room);
  owner->pattern = node_;
  ForOwnFields(*copy, [](auto& field) { new (&field) std::decay_t<decltype(field)>(); });
  void* rest = Lodge(copy->operands_, static_cast<char*>(room) + bytes_, operands);
  Lodge(copy->operands_as_outputs_, rest, operands);
  return NodePtr(owner, copy);
}

NodePtr NodePattern::Copy(const std::vector<torch::lazy::Value>& values,
                          c10::ArrayRef<uint32_t> operands, uint64_t number) const {
  NodePtr copy = Blank(operands.size());
  if (operands.empty()) return copy;
  for (uint32_t operand : operands) {
    copy->operands_.push_back(values[operand].node);
    copy->operands_as_outputs_.emplace_back(values[operand].node.get(), values[operand].index);
  }
  Renumber(*copy, number);
  Rehash(*copy);
  MarkDeterminism(*copy);
  return copy;
}

NodePtr NodePattern::CopyInput(torch::lazy::BackendDataPtr buffer) const {
  NodePtr copy = Blank(0);
  static_cast<XlaInputNode&>(*copy).buffer = std::move(buffer);
  return copy;
}

bool ValuePattern::CanBeMadeOf(const XlaValue& value) {
  const XlaState& state = WholeState(value);
  return state.ir_value && !state.handle && !state.tensor_data && !state.view && !state.sharding &&
         state.alias_id == state.unique_id && !value.tensor->base.defined() && !value.extra_meta_ &&
         !value.requires_grad() && !IsSpmd(state.device);
}

ValuePattern::ValuePattern(const XlaValue& value)
    : geometry_(c10::make_intrusive<c10::TensorImpl>(c10::DispatchKeySet(c10::DispatchKey::XLA),
                                                     value.dtype(), value.device())),
      device_(WholeState(value).device),
      logical_type_(WholeState(value).type),
      generation_(WholeState(value).generation),
      is_cloned_(WholeState(value).is_cloned),
      classes_{ClassOf(value), ClassOf(*value.tensor), ClassOf(WholeState(value))} {
  geometry_->set_sizes_and_strides(value.sizes(), value.strides());
}

Tensor ValuePattern::Copy(torch::lazy::Value node) const {
  const c10::TensorImpl& geometry = *geometry_;
  const c10::Device place = *geometry.device_opt_;
  auto state = std::make_shared<XlaState>(std::move(node), device_);
  state->type = logical_type_;
  state->alias_id = state->unique_id;
  state->is_cloned = is_cloned_;
  state->generation = generation_;

  auto tensor = c10::make_intrusive<XlaTensor>(state);
  tensor->state = state;
  tensor->storage = c10::Storage({}, 0, c10::DataPtr(nullptr, place));

  auto value = c10::make_intrusive<XlaValue>(
      c10::DispatchKeySet({c10::DispatchKey::XLA, c10::DispatchKey::AutogradXLA}), geometry.dtype(),
      place);
  value->sizes_and_strides_ = geometry.sizes_and_strides_;
  value->numel_ = geometry.numel_;
  value->is_contiguous_ = geometry.is_contiguous_;
  value->is_channels_last_ = geometry.is_channels_last_;
  value->is_channels_last_contiguous_ = geometry.is_channels_last_contiguous_;
  value->is_channels_last_3d_ = geometry.is_channels_last_3d_;
  value->is_channels_last_3d_contiguous_ = geometry.is_channels_last_3d_contiguous_;
  value->is_non_overlapping_and_dense_ = geometry.is_non_overlapping_and_dense_;
  value->set_custom_sizes_strides(c10::TensorImpl::SizesStridesPolicy::CustomSizes);
  at::IntArrayRef sizes = geometry.sizes_and_strides_.sizes_arrayref();
  value->sym_sizes.assign(sizes.begin(), sizes.end());
  value->generation = generation_;

  // From here on they are torch_xla's, whose destructors free them.
  ClassOf(*value) = classes_[0];
  ClassOf(*tensor) = classes_[1];
  ClassOf(*state) = classes_[2];
  value->tensor = std::move(tensor);
  List(std::move(state));
  TORCH_LAZY_COUNTER("CreateXlaTensor", 1);
  return Tensor(std::move(value));
}

const torch::lazy::Value* NodeOf(XlaValue& value) {
  XlaState& state = WholeState(value);
  if (state.view || state.sharding) return nullptr;
  if (!state.ir_value) {
    if (!state.handle) return nullptr;
    auto* info = static_cast<Executor::DeviceDataInfo*>(state.handle->info());
    state.ir_value = InputNode(value.tensor.get(), state.handle, info && info->read_only);
    state.alias_id = state.unique_id;
    state.is_cloned = false;
    // Its sizes stay as they were, so its generation may too.
    if (state.generation == kGenerationAfterWrite && value.generation == state.generation++)
      ++value.generation;
  }
  return WholeNode(*state.ir_value.node).shardings.empty() ? &state.ir_value : nullptr;
}

void MakeInputsAfterPatterns(const std::string& path) {
  const char* method =
      "_ZNK5torch4lazy10LazyTensor16CreateTensorNodeERKSt10shared_ptrINS0_11BackendDataEEb";
  ReplaceRequiredImport(path, method, InputNode);
}

}  // namespace torch_xla_triton::tensors
