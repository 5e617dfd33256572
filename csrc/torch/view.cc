#include "csrc/torch/view.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/as_strided_copy_ops.h>
#include <ATen/ops/as_strided_scatter.h>
#include <ATen/ops/diagonal_copy.h>
#include <ATen/ops/diagonal_scatter.h>
#include <ATen/ops/expand_copy.h>
#include <ATen/ops/permute_copy.h>
#include <ATen/ops/select_copy.h>
#include <ATen/ops/select_scatter.h>
#include <ATen/ops/slice_copy.h>
#include <ATen/ops/slice_scatter.h>
#include <ATen/ops/view_copy.h>

#include <numeric>

#include "csrc/torch/addresses.h"
#include "csrc/torch/exclusive.h"
#include "csrc/torch/lazy_state.h"
#include "csrc/torch/repeats.h"
#include "csrc/torch/window.h"

namespace torch_xla_triton::tensors {
namespace {

// The bytes of `value`, in row-major order, as a tensor like `like`.
Tensor Retyped(const Tensor& value, const Tensor& like) {
  if (value.dim() && value.size(-1) * value.itemsize() % like.itemsize() == 0) {
    return Reshaped(at::view_copy(value, like.scalar_type()), like.sizes());
  }
  return Retyped(at::view_copy(value, {value.numel()}), like);
}

// Whether it is derived from a view that may have an element more than once.
bool FollowsRepeats(const View& last) {
  for (const View* view = &last; view && view != view->root; view = view->parent.get()) {
    if (view->kind == View::kExpand || (view->kind == View::kStrided && view != &last)) return true;
  }
  return false;
}

ViewPtr Shared(const ViewPtr& view, const View* ancestor) {
  return ancestor ? ViewPtr(view, const_cast<View*>(ancestor)) : nullptr;
}

}  // namespace

Bare::Bare()
    : keys_(c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
            c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset |
                c10::DispatchKeySet(c10::DispatchKey::Functionalize)) {}

View::View(Kind kind, ViewPtr parent, Tensor geometry, at::DimVector numbers)
    : ViewMeta(/*has_symbolic_inputs=*/false),
      kind(kind),
      parent(std::move(parent)),
      geometry(std::move(geometry)),
      numbers(std::move(numbers)),
      depth(this->parent ? this->parent->depth + 1 : 1),
      root(kind == kLayout ? this : (this->parent ? this->parent->root : nullptr)) {}

View::~View() = default;

Tensor View::forward(const Tensor& base) {
  if (kind == kLayout) return base;
  Bare bare;
  if (!IsCut()) return Derive(parent ? parent->forward(base) : base);
  const View* first = this;
  while (!first->HasParentsValue(base) && first->parent && first->parent->IsCut())
    first = first->parent.get();
  if (first->HasParentsValue(base)) return Window(*first, *this, first->parents_value).Take();
  return Window(*first, *this, first->parent ? first->parent->forward(base) : base).Take();
}

bool View::HasParentsValue(const Tensor& base) const {
  auto state = parents_value.defined() ? LazyStateOf(base) : nullptr;
  return state && state->unique_id == id_of_base;
}

Tensor View::FromParent(const Tensor& source) const {
  return IsCut() ? Window(*this, *this, source).Take() : Derive(source);
}

Tensor View::Derive(const Tensor& source) const {
  if (kind != kReshape && kind != kPermute && kind != kExpand && !IsCut()) return Trace(source);
  if (kind == kReshape && source.sizes() == geometry.sizes()) return source;
  static const char function = 0;
  Exclusive exclusive;
  CallKey key(&function);
  key.Add(uint64_t(kind));
  key.Add(at::IntArrayRef(numbers));
  key.Add(geometry.sizes());
  key.Add(source);
  return std::move(key.Call([&] { return Results{Trace(source)}; })[0]);
}

Tensor View::Trace(const Tensor& source) const {
  at::IntArrayRef sizes = geometry.sizes();
  switch (kind) {
    case kReshape:
      return Reshaped(source, sizes);
    case kPermute:
      return at::permute_copy(source, numbers);
    case kSlice:
      return at::slice_copy(source, numbers[0], numbers[1], SliceEnd(), numbers[2]);
    case kSelect:
      return at::select_copy(source, numbers[0], numbers[1]);
    case kDiagonal:
      return at::diagonal_copy(source, numbers[0], numbers[1], numbers[2]);
    case kExpand:
      return at::expand_copy(source, sizes);
    case kRetype:
      return Retyped(source, geometry);
    case kStrided:
      return at::_ops::as_strided_copy::call(source, geometry.sym_sizes(), geometry.sym_strides(),
                                             geometry.sym_storage_offset());
    case kForeign:
      return foreign->forward(source);
    case kLayout:
      break;
  }
  return source;
}

int64_t View::SliceEnd() const {
  int64_t length = geometry.size(numbers[0]);
  return length ? numbers[1] + (length - 1) * numbers[2] + 1 : numbers[1];
}

Tensor View::reverse(const Tensor& base, const Tensor& changed) {
  if (kind == kLayout) return changed;
  TORCH_CHECK(changed.sizes() == geometry.sizes(),
              "A view of an XLA tensor cannot be resized from ", geometry.sizes(), " to ",
              changed.sizes(), " by writing to it.");
  if (!changed.numel()) return base;
  Bare bare;
  if (FollowsRepeats(*this)) {
    // Such steps cannot be undone one by one, so the elements go to their places in memory.
    Tensor memory = root ? root->geometry : RowMajor(base.sizes(), base.scalar_type());
    return ByGeometry(Shared(parent, root), memory, geometry)->reverse(base, changed);
  }
  const View* first = this;
  while (IsCut() && first->parent && first->parent->IsCut()) first = first->parent.get();
  const ViewPtr& rest = first->parent;
  Tensor whole = IsCut() ? Window(*first, *this, rest ? rest->forward(base) : base).Put(changed)
                         : Undo(base, changed);
  return rest ? rest->reverse(base, whole) : whole;
}

Tensor View::Scatter(const Tensor& source, const Tensor& changed) const {
  if (kind == kSelect) return at::select_scatter(source, changed, numbers[0], numbers[1]);
  return at::slice_scatter(source, changed, numbers[0], numbers[1], SliceEnd(), numbers[2]);
}

Tensor View::Undo(const Tensor& base, const Tensor& changed) const {
  const Tensor& before = parent ? parent->geometry : base;
  auto source = [&] { return parent ? parent->forward(base) : base; };
  switch (kind) {
    case kReshape:
      return Reshaped(changed, before.sizes());
    case kPermute: {
      at::DimVector inverse(numbers);
      for (size_t dim = 0; dim < numbers.size(); ++dim) inverse[numbers[dim]] = dim;
      return at::permute_copy(changed, inverse);
    }
    case kSlice:
    case kSelect:
      return Scatter(source(), changed);
    case kDiagonal:
      return at::diagonal_scatter(source(), changed, numbers[0], numbers[1], numbers[2]);
    case kRetype:
      return Retyped(changed, before);
    case kStrided:
      return at::as_strided_scatter(source(), changed, geometry.sizes(), geometry.strides(),
                                    geometry.storage_offset());
    case kForeign:
      return foreign->reverse(source(), changed);
    case kExpand:
    case kLayout:
      break;
  }
  return changed;
}

View* ViewOf(const Wrapper& wrapper) {
  const auto& steps = wrapper.view_metas_;
  if (steps.size() != 1 || typeid(*steps[0]) != typeid(View)) return nullptr;
  auto* view = static_cast<View*>(steps[0].get());
  // An `out=` argument of the wrong size is resized, and is row-major from then on.
  bool is_resized = view->kind == View::kLayout && view->geometry.sizes() != wrapper.value_.sizes();
  return is_resized ? nullptr : view;
}

bool HasOnlyPlainSteps(const View& last) {
  for (const View* view = &last; view; view = view->parent.get()) {
    bool starts_a_memory = view == view->root && view->kind != View::kLayout;
    if (starts_a_memory || view->kind == View::kRetype || view->kind == View::kForeign)
      return false;
  }
  return true;
}

ViewPtr SharedViewOf(const Wrapper& wrapper) {
  return ViewOf(wrapper) ? std::static_pointer_cast<View>(wrapper.view_metas_[0]) : nullptr;
}

ViewPtr RootOf(const Wrapper& wrapper) {
  ViewPtr view = SharedViewOf(wrapper);
  const View* root = view ? view->root : nullptr;
  if (!root) return nullptr;
  while (view.get() != root) view = view->parent;
  return view;
}

const std::string* UnknownSince(const Wrapper& wrapper) {
  const View* view = ViewOf(wrapper);
  return view && view->root ? view->root->unknown_since : nullptr;
}

Wrapper* Followed(const Tensor& tensor) {
  if (!tensor.defined() || !tensor.key_set().has(c10::DispatchKey::Functionalize)) return nullptr;
  if (!tensor.key_set().has(c10::DispatchKey::XLA)) return nullptr;
  Exclusive exclusive;
  auto* wrapper = static_cast<Wrapper*>(tensor.unsafeGetTensorImpl());
  if (!IsRealXla(wrapper->value_)) return nullptr;
  if (SizesMayBeDynamic() && !c10::asIntArrayRefSlowOpt(wrapper->value_.sym_sizes()))
    return nullptr;
  const auto& steps = wrapper->view_metas_;
  bool is_ours = steps.empty() || (steps.size() == 1 && typeid(*steps[0]) == typeid(View));
  return is_ours ? wrapper : nullptr;
}

Tensor Reshaped(const Tensor& value, at::IntArrayRef sizes) {
  return value.sizes() == sizes ? value : at::view_copy(value, sizes);
}

Tensor RowMajor(at::IntArrayRef sizes, at::ScalarType type) {
  return at::detail::empty_meta(sizes, type);
}

Tensor Strided(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType type) {
  return at::detail::empty_strided_meta(sizes, strides, type);
}

bool HasRowMajorStrides(at::IntArrayRef sizes, at::IntArrayRef strides) {
  int64_t expected = 1;
  for (size_t dim = sizes.size(); dim--;) {
    if (strides[dim] != expected) return false;
    expected *= std::max<int64_t>(sizes[dim], 1);
  }
  return true;
}

Tensor GeometryOf(const Wrapper& wrapper) {
  const View* view = ViewOf(wrapper);
  return view ? view->geometry : RowMajor(wrapper.value_.sizes(), wrapper.value_.scalar_type());
}

at::DimVector MemoryOrder(at::IntArrayRef sizes, at::IntArrayRef strides) {
  // A dimension of size 1 keeps its place, so that a contiguous tensor's order is row-major.
  at::DimVector order(sizes.size()), moved;
  std::iota(order.begin(), order.end(), 0);
  std::copy_if(order.begin(), order.end(), std::back_inserter(moved),
               [&](int64_t dim) { return sizes[dim] > 1; });
  std::stable_sort(moved.begin(), moved.end(),
                   [&](int64_t first, int64_t second) { return strides[first] > strides[second]; });
  auto next = moved.begin();
  for (int64_t& dim : order) {
    if (sizes[dim] > 1) dim = *next++;
  }
  return order;
}

ViewPtr ByGeometry(ViewPtr root, const Tensor& memory, Tensor geometry) {
  ViewPtr view = std::move(root);
  auto then = [&](View::Kind kind, at::IntArrayRef sizes, at::ScalarType type,
                  at::DimVector numbers = {}) {
    view = std::make_shared<View>(kind, view, RowMajor(sizes, type), std::move(numbers));
  };
  at::ScalarType type = memory.scalar_type();
  if (!memory.is_contiguous()) {
    at::DimVector order = MemoryOrder(memory.sizes(), memory.strides()), sizes;
    for (int64_t dim : order) sizes.push_back(memory.size(dim));
    then(View::kPermute, sizes, type, order);
  }
  then(View::kReshape, {memory.numel()}, type);
  if (geometry.scalar_type() != type) {
    int64_t count = memory.nbytes() / geometry.itemsize();
    int64_t used = count * geometry.itemsize() / memory.itemsize();
    if (used != memory.numel()) then(View::kSlice, {used}, type, {0, 0, 1});
    then(View::kRetype, {count}, geometry.scalar_type());
  }
  return std::make_shared<View>(View::kStrided, view, std::move(geometry));
}

}  // namespace torch_xla_triton::tensors
