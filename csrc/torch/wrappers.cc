#include "csrc/torch/wrappers.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/_propagate_xla_data.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/slice_copy.h>

#include <list>
#include <map>
#include <mutex>
#include <utility>

#include "csrc/torch/answers.h"
#include "csrc/torch/edges.h"
#include "csrc/torch/history.h"
#include "csrc/torch/pending.h"
#include "csrc/torch/storage_notes.h"

namespace torch_xla_triton::tensors {
namespace {

// No storage has seen this many writes, so PyTorch derives the value before any operator uses it.
constexpr size_t kNeverCurrent = SIZE_MAX;

// More pieces of one tensor than this are likely to be used one at a time, as batches are.
constexpr size_t kMaxPiecesAtOnce = 16;

thread_local bool is_deferring = true;

// Stands where a value would, and has only its sizes, type and device.
struct Hollow final : c10::TensorImpl {
  Hollow(at::IntArrayRef sizes, caffe2::TypeMeta type, c10::Device place)
      : TensorImpl(c10::DispatchKeySet(c10::DispatchKey::XLA), type, place) {
    set_sizes_contiguous(sizes);
  }
};

Tensor HollowLike(const Tensor& like, c10::Device place) {
  return at::detail::make_tensor<Hollow>(like.sizes(), like.dtype(), place);
}

bool IsHollow(const Tensor& value) {
  return typeid(*value.unsafeGetTensorImpl()) == typeid(Hollow);
}

// The pending write of a fresh storage, which gives it a value.
struct Allocation final : ViewMeta {
  Allocation() : ViewMeta(/*has_symbolic_inputs=*/false) {}
  Tensor forward(const Tensor& base) override { return base; }
  Tensor reverse(const Tensor& base, const Tensor&) override {
    Bare bare;
    return at::empty(base.sizes(), base.options());
  }
};

// The pending write of a storage whose value is a padded one, cut down to the storage's sizes.
struct Trimming final : ViewMeta {
  Trimming() : ViewMeta(/*has_symbolic_inputs=*/false) {}
  Tensor forward(const Tensor& base) override { return base; }
  Tensor reverse(const Tensor& base, const Tensor& padded) override {
    // If it has got a buffer since it was marked, only this mark outlives it.
    MarkEdge(padded, true);
    return FirstElements(padded, base.sizes());
  }
};

// A wrapper that started with no value. Those made since the last sync are in a list.
struct Deferred final : Answering {
  template <typename... Arguments>
  explicit Deferred(const Arguments&... arguments) : Answering(arguments...) {
    generation_ = kNeverCurrent;
    std::lock_guard lock(mutex);
    place = recent.insert(recent.end(), this);
  }

  ~Deferred() override {
    std::lock_guard lock(mutex);
    if (place) recent.erase(*place);
  }

  // Never destroyed, since tensors outlive static objects.
  static inline std::mutex& mutex = *new std::mutex;
  static inline std::list<Deferred*>& recent = *new std::list<Deferred*>;
  std::optional<std::list<Deferred*>::iterator> place;
  const TracerPtr maker = ThisTracer();
};

// Lists a wrapper that shares its storage, for as long as the wrapper lives.
struct AliasMark final : c10::BackendMeta {
  explicit AliasMark(Wrapper* wrapper) {
    std::lock_guard lock(mutex);
    place = all.insert(all.end(), wrapper);
  }

  ~AliasMark() override {
    std::lock_guard lock(mutex);
    all.erase(place);
  }

  // A copy of the wrapper gets a mark of its own.
  c10::intrusive_ptr<BackendMeta> clone(const c10::intrusive_ptr<BackendMeta>&) const override {
    return {};
  }

  // Never destroyed, since tensors outlive static objects.
  static inline std::mutex& mutex = *new std::mutex;
  static inline std::list<Wrapper*>& all = *new std::list<Wrapper*>;
  std::list<Wrapper*>::iterator place;
};

void SetView(Wrapper& wrapper, ViewPtr view) {
  wrapper.view_metas_.clear();
  if (view) wrapper.view_metas_.push_back(std::move(view));
}

// For the first wrapper of a storage.
void SetLayout(Wrapper& wrapper, ViewPtr layout) {
  NotesOf(StorageOf(wrapper)).layout = layout;
  SetView(wrapper, std::move(layout));
}

void SetValue(Wrapper& wrapper, Tensor value, size_t generation) {
  wrapper.value_ = std::move(value);
  wrapper.generation_ = generation;
}

// torch_xla's functions change a value in place, as when they shard it. So a view of a view that
// has a value starts from that, and not from the storage's.
bool StartsFromValueOf(const Wrapper& source, const View& view) {
  return !IsLikeBase(view.parent.get()) && view.parent.get() == ViewOf(source) &&
         source.is_up_to_date();
}

// Lets `view` start from the value of `source` later, unless the storage is written before that.
bool KeepParentsValue(const Wrapper& source, View& view) {
  auto state = view.IsCut() ? LazyStateOf(StorageOf(source).base_) : nullptr;
  if (!state) return false;
  view.parents_value = source.value_;
  view.id_of_base = state->unique_id;
  return true;
}

bool IsWaitingPiece(const Wrapper& wrapper) {
  const View* view = ViewOf(wrapper);
  return view && view->is_waiting_piece;
}

// Many unused pieces start to wait: deriving them all would be one huge graph, and a copy of the
// whole tensor. Many that were used together, as a model's layers are, stop waiting.
void FindWaitingPieces(const std::vector<Tensor>& tensors) {
  if (tensors.size() <= kMaxPiecesAtOnce) return;
  using Group = std::tuple<const StoragePositions*, std::vector<int64_t>, bool>;
  std::map<Group, std::vector<const Wrapper*>> groups;
  for (const Tensor& tensor : tensors) {
    const auto* wrapper = static_cast<Wrapper*>(tensor.unsafeGetTensorImpl());
    const View* view = ViewOf(*wrapper);
    bool is_unused = IsHollow(wrapper->value_);
    if (view && view->positions && (is_unused || view->is_waiting_piece))
      groups[{view->positions.get(), view->geometry.sizes().vec(), is_unused}].push_back(wrapper);
  }
  for (const auto& [group, pieces] : groups) {
    if (pieces.size() <= kMaxPiecesAtOnce || !CanMove(pieces[0]->value_.scalar_type())) continue;
    for (const Wrapper* piece : pieces) ViewOf(*piece)->is_waiting_piece = std::get<bool>(group);
  }
}

// False if it has to keep its value, which one of torch_xla's functions may have changed in place.
bool ReturnToWaiting(Deferred& piece) {
  if (!IsWaitingPiece(piece)) return false;
  if (piece.is_up_to_date()) {
    auto state = LazyStateOf(piece.value_);
    auto derived = ViewOf(piece)->moving_node.lock();
    if (!state || !derived || state->ir_value.node != derived) return false;
  }
  SetValue(piece, HollowLike(piece.value_, piece.value_.device()), kNeverCurrent);
  std::lock_guard lock(Deferred::mutex);
  if (!piece.place) piece.place = Deferred::recent.insert(Deferred::recent.end(), &piece);
  return true;
}

void DropOldValue(const Tensor& alias) {
  Wrapper* wrapper = Followed(alias);
  if (!wrapper || wrapper->is_up_to_date() || IsHollow(wrapper->value_)) return;
  SetValue(*wrapper, HollowLike(wrapper->value_, wrapper->value_.device()), kNeverCurrent);
}

// torch_xla calls a node's unsigned results signed.
Tensor As(const Tensor& value, at::ScalarType type) {
  if (value.scalar_type() == type) return value;
  Bare bare;
  return value.to(type);
}

}  // namespace

bool SetDeferring(bool wanted) { return std::exchange(is_deferring, wanted); }

Tensor Alias(const Wrapper& source, ViewPtr view, size_t pieces) {
  static const std::shared_ptr<ViewMeta> placeholder = std::make_shared<Allocation>();
  const FunctionalStorageImpl& storage = StorageOf(source);
  c10::DispatchKeySet keys = source.key_set_ - c10::python_ks;
  c10::intrusive_ptr<Wrapper> alias;
  auto with_value = [&](const Tensor& value, size_t generation) {
    alias = c10::make_intrusive<Wrapper>(value, &source, placeholder);
    alias->generation_ = generation;
  };
  if (view.get() == ViewOf(source)) {
    with_value(source.value_, source.generation_);
  } else {
    // Every step resolves a pending conjugation or negation.
    keys = keys - c10::DispatchKeySet({c10::DispatchKey::Conjugate, c10::DispatchKey::Negative});
    if (IsLikeBase(view.get())) {
      with_value(storage.base_, storage.updates_.empty() ? storage.generation_ : kNeverCurrent);
    } else if (StartsFromValueOf(source, *view) &&
               (pieces <= kMaxPiecesAtOnce || !KeepParentsValue(source, *view))) {
      Bare bare;
      with_value(view->FromParent(source.value_), source.generation_);
    } else {
      Tensor hollow = HollowLike(view->geometry, source.value_.device());
      alias = c10::make_intrusive<Deferred>(hollow, &source, placeholder);
    }
  }
  SetView(*alias, std::move(view));
  // As on other devices, a view is an inference tensor only if its source is one.
  alias->key_set_ = keys;
  alias->version_counter_ = const_cast<Wrapper&>(source).is_inference()
                                ? c10::VariableVersion(c10::VariableVersion::DISABLED)
                                : c10::VariableVersion(0);
  NoteAliases(source, *alias);
  if (!is_deferring) alias->sync_();
  return Tensor(std::move(alias));
}

void NoteAliases(const Wrapper& source, Wrapper& alias) {
  for (Wrapper* wrapper : {const_cast<Wrapper*>(&source), &alias}) {
    if (!wrapper->get_backend_meta())
      wrapper->set_backend_meta(c10::make_intrusive<AliasMark>(wrapper));
  }
}

std::vector<Tensor> AllAliases() {
  std::vector<Tensor> alive;
  std::lock_guard lock(AliasMark::mutex);
  alive.reserve(AliasMark::all.size());
  for (Wrapper* wrapper : AliasMark::all) {
    if (auto held = Revive(wrapper)) alive.emplace_back(std::move(held));
  }
  return alive;
}

void DropAllOldValues() {
  for (const Tensor& alias : AllAliases()) DropOldValue(alias);
}

void Become(Wrapper& wrapper, ViewPtr view) {
  Tensor alias = Alias(wrapper, view);
  const auto& other = *static_cast<Wrapper*>(alias.unsafeGetTensorImpl());
  SetValue(wrapper, other.value_, other.generation_);
  SetView(wrapper, std::move(view));
}

Tensor MemoryOf(const Wrapper& wrapper) { return Alias(wrapper, RootOf(wrapper)); }

Tensor MemoryGeometryOf(const Wrapper& wrapper) {
  const View* view = ViewOf(wrapper);
  if (view && view->root) return view->root->geometry;
  const Tensor& base = view ? StorageOf(wrapper).base_ : wrapper.value_;
  return RowMajor(base.sizes(), base.scalar_type());
}

Tensor MemoryOf(const c10::Storage& storage, ViewPtr root) {
  const Tensor& base = static_cast<FunctionalStorageImpl*>(storage.unsafeGetStorageImpl())->base_;
  auto whole = c10::make_intrusive<Wrapper>(HollowLike(base, base.device()));
  whole->storage_ = storage;
  whole->generation_ = kNeverCurrent;
  return Alias(*whole, std::move(root));
}

Tensor Empty(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType type,
             c10::Device place) {
  static const std::shared_ptr<ViewMeta> allocation = std::make_shared<Allocation>();
  Tensor geometry;
  if (!HasRowMajorStrides(sizes, strides)) geometry = Strided(sizes, strides, type);
  if (geometry.defined() && geometry.numel() && !geometry.is_non_overlapping_and_dense()) {
    Tensor memory =
        Empty({int64_t(geometry.storage().nbytes() / geometry.itemsize())}, {1}, type, place);
    return Alias(*Followed(memory), std::make_shared<View>(View::kStrided, nullptr, geometry));
  }
  Tensor hollow = at::detail::make_tensor<Hollow>(sizes, c10::scalarTypeToTypeMeta(type), place);
  auto empty = c10::make_intrusive<Deferred>(hollow);
  StorageOf(*empty).updates_.push_back({hollow, {allocation}});
  if (geometry.defined())
    SetLayout(*empty, std::make_shared<View>(View::kLayout, nullptr, geometry));
  if (!is_deferring) empty->sync_();
  return Tensor(std::move(empty));
}

Tensor Trimmed(const Tensor& padded, at::IntArrayRef sizes, at::IntArrayRef strides) {
  static const std::shared_ptr<ViewMeta> trimming = std::make_shared<Trimming>();
  Tensor hollow = at::detail::make_tensor<Hollow>(sizes, padded.dtype(), padded.device());
  auto trimmed = c10::make_intrusive<Deferred>(hollow);
  StorageOf(*trimmed).updates_.push_back({padded, {trimming}});
  if (!HasRowMajorStrides(sizes, strides)) {
    Tensor geometry = Strided(sizes, strides, padded.scalar_type());
    SetLayout(*trimmed, std::make_shared<View>(View::kLayout, nullptr, geometry));
  }
  return Tensor(std::move(trimmed));
}

Tensor FirstElements(Tensor value, at::IntArrayRef sizes) {
  Bare bare;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (value.size(dim) != sizes[dim]) value = at::slice_copy(value, dim, 0, sizes[dim]);
  }
  return value;
}

Tensor PaddedBase(const Wrapper& wrapper) {
  const auto& updates = StorageOf(wrapper).updates_;
  bool is_waiting = updates.size() == 1 && updates[0].view_metas.size() == 1 &&
                    dynamic_cast<const Trimming*>(updates[0].view_metas[0].get());
  return is_waiting ? updates[0].new_val : Tensor();
}

bool IsFresh(const Wrapper& wrapper) {
  const FunctionalStorageImpl& storage = StorageOf(wrapper);
  return storage.generation_ == 0 && IsHollow(storage.base_) && !PaddedBase(wrapper).defined();
}

void LayOut(Wrapper& result, at::IntArrayRef strides, const std::string* unknown_since) {
  at::IntArrayRef sizes = result.value_.sizes();
  ViewPtr layout;
  if (unknown_since || !HasRowMajorStrides(sizes, strides)) {
    layout = std::make_shared<View>(View::kLayout, nullptr,
                                    Strided(sizes, strides, result.value_.scalar_type()));
    layout->unknown_since = unknown_since;
  } else if (result.view_metas_.empty()) {
    return;
  }
  // Aliases must agree on their memory, so it leaves any that it has.
  if (!IsLikeBase(ViewOf(result)) || result.storage_.use_count() > 1) {
    result.sync_();
    result._unsafe_reset_storage();
  }
  SetLayout(result, std::move(layout));
}

Tensor Wrapped(const Tensor& value, const Tensor& layout, const std::string* unknown_since) {
  auto wrapper = c10::make_intrusive<Wrapper>(value);
  if (layout.defined()) {
    auto view = std::make_shared<View>(View::kLayout, nullptr, layout);
    view->unknown_since = unknown_since;
    SetLayout(*wrapper, std::move(view));
  }
  return Tensor(std::move(wrapper));
}

const Tensor& CurrentBase(const Wrapper& wrapper) {
  FunctionalStorageImpl& storage = StorageOf(wrapper);
  if (!storage.updates_.empty()) ApplyUpdates(&storage);
  return storage.base_;
}

void ReuseBuffer(const Tensor& before, const Tensor& after) {
  if (IsHollow(before) || before.is_same(after)) return;
  // This is all that the operator does for a buffer with no sharding.
  auto old = LazyStateOf(before), now = LazyStateOf(after);
  if (old && now && old->handle && !WholeState(*old).sharding && !IsSpmd(old->device)) {
    WholeState(*now).alias_id = old->unique_id;
    return;
  }
  Bare bare;
  at::_propagate_xla_data(before, after);
}

void ReplaceBase(Wrapper& wrapper, const Tensor& given, bool in_place) {
  FunctionalStorageImpl& storage = StorageOf(wrapper);
  Tensor value = As(given, storage.base_.scalar_type());
  if (in_place && !IsFresh(wrapper)) ReuseBuffer(CurrentBase(wrapper), value);
  storage.updates_.clear();
  NoteWrite(storage, std::exchange(storage.base_, value));
  ++storage.generation_;
  if (IsLikeBase(ViewOf(wrapper))) SetValue(wrapper, value, storage.generation_);
}

void Write(Wrapper& wrapper, const Tensor& given, bool in_place) {
  Tensor value = As(given, wrapper.value_.scalar_type());
  View* view = ViewOf(wrapper);
  ReplaceBase(wrapper, IsLikeBase(view) ? value : view->reverse(CurrentBase(wrapper), value),
              in_place);
}

void Discard(Wrapper& wrapper) {
  static const std::shared_ptr<ViewMeta> allocation = std::make_shared<Allocation>();
  FunctionalStorageImpl& storage = StorageOf(wrapper);
  NotesOf(storage).history.reset();
  storage.base_ = HollowLike(storage.base_, storage.base_.device());
  storage.updates_.clear();
  storage.updates_.push_back({storage.base_, {allocation}});
  ++storage.generation_;
  SetValue(wrapper, HollowLike(wrapper.value_, wrapper.value_.device()), kNeverCurrent);
}

void DropOldValues(const Tensor& alias) {
  DropOldValue(alias);
  if (alias.is_view()) DropOldValue(Tensor(alias._base()));
}

void ReleasePieces(const std::vector<Tensor>& except_for) {
  std::vector<Tensor> pieces;
  {
    std::lock_guard lock(Deferred::mutex);
    for (Deferred* deferred : Deferred::recent) {
      const View* view = ViewOf(*deferred);
      if (!view || !view->positions || !IsSyncedHere(*deferred->maker)) continue;
      if (view->is_waiting_piece && IsHollow(deferred->value_)) continue;
      if (auto held = Revive(deferred)) pieces.emplace_back(std::move(held));
    }
  }
  FindWaitingPieces(pieces);
  for (const Tensor& tensor : pieces) {
    auto& piece = *static_cast<Deferred*>(tensor.unsafeGetTensorImpl());
    auto is_it = [&](const Tensor& each) { return each.is_same(tensor); };
    // An operator that is running holds its operands' values, and may come back to its wrappers.
    if (piece.value_.use_count() > 1) continue;
    if (IsWaitingPiece(piece) && std::none_of(except_for.begin(), except_for.end(), is_it))
      ReturnToWaiting(piece);
  }
}

void SettleDeferred() {
  std::vector<Tensor> alive;
  {
    std::lock_guard lock(Deferred::mutex);
    alive.reserve(Deferred::recent.size());
    Deferred::recent.remove_if([&](Deferred* deferred) {
      if (!IsSyncedHere(*deferred->maker)) return false;
      if (IsWaitingPiece(*deferred) && IsHollow(deferred->value_)) return false;
      deferred->place.reset();
      if (auto held = Revive(deferred)) alive.emplace_back(std::move(held));
      return true;
    });
  }
  FindWaitingPieces(alive);
  for (const Tensor& tensor : alive) {
    auto& wrapper = *static_cast<Deferred*>(tensor.unsafeGetTensorImpl());
    // The sync computes the padded value. Trimming it would put a true size into the graph.
    if (PaddedBase(wrapper).defined()) continue;
    if (ReturnToWaiting(wrapper)) continue;
    // A view that outlives a sync gets a buffer, so that all steps that use it have one graph. But
    // a view of a tensor that is being updated is more likely to be written again than read.
    if (StorageOf(wrapper).generation_ == 0 || IsLikeBase(ViewOf(wrapper))) {
      wrapper.sync_();
    } else {
      DropOldValue(tensor);
    }
  }
}

}  // namespace torch_xla_triton::tensors
