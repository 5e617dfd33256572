// PyTorch's view operators. Each runs on a meta tensor, which checks its arguments and gives CUDA's
// geometry. None touches the lazy graph.
#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/InferSize.h>
#include <ATen/TensorUtils.h>
#include <ATen/WrapDimUtils.h>
#include <ATen/ops/zeros.h>
#include <c10/util/ScopeExit.h>

#include <numeric>

#include "csrc/torch/kernels.h"
#include "csrc/torch/lazy_state.h"
#include "csrc/torch/repeats.h"
#include "csrc/torch/view_geometry.h"
#include "csrc/torch/window.h"
#include "csrc/torch/wrappers.h"

namespace torch_xla_triton::tensors {
namespace {

// A value is derived step by step, so a longer chain is replaced by its geometry.
constexpr int kMaxDepth = 64;

// One result of a view operator.
struct Request {
  const Wrapper& source;
  // The source's view and geometry, and the result's geometry.
  const ViewPtr& parent;
  const Tensor& before;
  const Tensor& after;
  const OperatorCall& call;
  // Among the operator's results.
  int64_t position;
  // The sum of the earlier results' sizes, in each dimension.
  at::IntArrayRef covered;

  int64_t Dim(size_t argument) const {
    return at::maybe_wrap_dim(call[argument].toInt(), before.dim());
  }
  ViewPtr Step(View::Kind kind, at::DimVector numbers = {}) const {
    auto view = std::make_shared<View>(kind, parent, after, std::move(numbers));
    if (view->IsCut()) view->positions = PositionsOf(StorageOf(source));
    return view;
  }
};
using Recipe = ViewPtr (*)(const Request&);

ViewPtr FromMemory(const Wrapper& source, const Tensor& geometry) {
  return ByGeometry(RootOf(source), MemoryGeometryOf(source), geometry);
}

ViewPtr Anywhere(const Request& request) { return FromMemory(request.source, request.after); }
ViewPtr Reshape(const Request& request) { return request.Step(View::kReshape); }
ViewPtr Retype(const Request& request) { return request.Step(View::kRetype); }

ViewPtr Expand(const Request& request) {
  return request.Step(request.after.numel() == request.before.numel() ? View::kReshape
                                                                      : View::kExpand);
}

ViewPtr Swapping(const Request& request, int64_t first, int64_t second) {
  if (first == second) return request.parent;
  at::DimVector dims(request.before.dim());
  std::iota(dims.begin(), dims.end(), 0);
  std::swap(dims[first], dims[second]);
  return request.Step(View::kPermute, dims);
}

ViewPtr T(const Request& request) { return Swapping(request, 0, request.before.dim() == 2); }
ViewPtr Transpose(const Request& request) {
  return Swapping(request, request.Dim(1), request.Dim(2));
}

ViewPtr Permute(const Request& request) {
  at::DimVector dims = request.call[1].toDimVector();
  at::maybe_wrap_dims(dims, request.before.dim());
  return std::is_sorted(dims.begin(), dims.end()) ? request.parent
                                                  : request.Step(View::kPermute, dims);
}

ViewPtr Slicing(const Request& request, int64_t dim, int64_t start, int64_t step) {
  bool is_all = request.after.size(dim) == request.before.size(dim);
  return is_all ? Reshape(request) : request.Step(View::kSlice, {dim, start, step});
}

int64_t FirstIndex(int64_t given, int64_t size) {
  return std::clamp<int64_t>(given < 0 ? given + size : given, 0, size);
}

ViewPtr Slice(const Request& request) {
  int64_t dim = request.Dim(1), size = request.before.size(dim);
  int64_t start = FirstIndex(request.call[2].toOptional<int64_t>().value_or(0), size);
  return Slicing(request, dim, start, request.call[4].toInt());
}

ViewPtr Split(const Request& request) {
  return Slicing(request, request.Dim(2), request.covered[request.Dim(2)], 1);
}

ViewPtr Select(const Request& request) {
  int64_t dim = request.Dim(1), index = request.call[2].toInt();
  return request.Step(View::kSelect, {dim, index < 0 ? index + request.before.size(dim) : index});
}

ViewPtr Unbind(const Request& request) {
  return request.Step(View::kSelect, {request.Dim(1), request.position});
}

ViewPtr Diagonal(const Request& request) {
  return request.Step(View::kDiagonal, {request.call[1].toInt(), request.Dim(2), request.Dim(3)});
}

bool AreSame(const Tensor& first, const Tensor& second) {
  return first.sizes() == second.sizes() && first.strides() == second.strides() &&
         first.storage_offset() == second.storage_offset() && first.dtype() == second.dtype();
}

// The views that `op`, which takes the arguments of `call`, gives.
c10::SmallVector<ViewPtr, 1> Views(const c10::OperatorHandle& op, const OperatorCall& call,
                                   const Wrapper& source, Recipe recipe) {
  ViewPtr parent = SharedViewOf(source);
  const ViewGeometry geometry = GeometryOfViews(op, call, source);
  const Tensor& before = geometry.source;
  c10::SmallVector<ViewPtr, 1> views;
  at::DimVector covered(before.dim());
  for (const Tensor& after : geometry.results) {
    Request request{source, parent, before, after, call, int64_t(views.size()), covered};
    bool is_deep = parent && parent->depth > kMaxDepth;
    views.push_back(AreSame(before, after) ? parent : (is_deep ? Anywhere : recipe)(request));
    for (int64_t dim = 0; recipe == Split && dim < after.dim(); ++dim)
      covered[dim] += after.size(dim);
  }
  return views;
}

// CUDA refuses such a `view`, but XLA has always taken it. The result is laid out as a copy would
// be.
ViewPtr ImpossibleView(const Wrapper& source, at::IntArrayRef shape) {
  const View* parent = ViewOf(source);
  if (!parent || parent->geometry.is_contiguous()) return nullptr;
  const Tensor& before = parent->geometry;
  at::DimVector sizes = at::infer_size_dv(shape, before.numel());
  if (at::detail::computeStride(before.sizes(), before.strides(), sizes)) return nullptr;
  auto view = std::make_shared<View>(View::kReshape, SharedViewOf(source),
                                     RowMajor(sizes, before.scalar_type()));
  view->BecomeRoot();
  return view;
}

// The same for a `view` as another type, whose strides CUDA needs to allow it.
ViewPtr ImpossibleRetyping(const Wrapper& source, at::ScalarType type) {
  const View* parent = ViewOf(source);
  if (!parent) return nullptr;
  Bare bare;
  const Tensor& before = parent->geometry;
  try {
    before.view(type);
    return nullptr;
  } catch (const c10::Error&) {
    Tensor after = RowMajor(before.sizes(), before.scalar_type()).view(type);
    auto view = std::make_shared<View>(View::kRetype, SharedViewOf(source), after);
    view->BecomeRoot();
    return view;
  }
}

void CheckBounds(const Wrapper& source, const View* view) {
  if (!view || view->kind != View::kStrided || !view->geometry.numel()) return;
  const Tensor& geometry = view->geometry;
  size_t needed = at::detail::computeStorageNbytes(geometry.sizes(), geometry.strides(),
                                                   geometry.itemsize(), geometry.storage_offset());
  size_t present = MemoryGeometryOf(source).nbytes();
  TORCH_CHECK(needed <= present, "setStorage: sizes ", geometry.sizes(), ", strides ",
              geometry.strides(), ", storage offset ", geometry.storage_offset(), ", and itemsize ",
              geometry.itemsize(), " requiring a storage size of ", needed,
              " are out of bounds for storage of size ", present);
}

using ViewKernel = std::function<void(const OperatorCall&, Wrapper&)>;

void OnWrappers(const std::string& name, ViewKernel kernel) {
  Override(name, c10::DispatchKey::Functionalize, [kernel](const OperatorCall& call) {
    Wrapper* self = Followed(call[0].toTensor());
    self ? kernel(call, *self) : call.PassOn();
  });
}

c10::OperatorHandle Find(const char* name, const char* overload = "") {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
}

// `same` is an operator that makes the same views, for one whose own meta kernel is in Python.
ViewKernel Making(Recipe recipe, std::optional<c10::OperatorHandle> same = {}) {
  return [recipe, same](const OperatorCall& call, Wrapper& self) {
    auto views = Views(same.value_or(call.op), call, self, recipe);
    if (call.op.schema().returns()[0].type()->kind() == c10::TypeKind::TensorType) {
      CheckBounds(self, views[0].get());
      return call.Return(Alias(self, views[0]));
    }
    c10::List<Tensor> results;
    for (const ViewPtr& view : views) results.push_back(Alias(self, view, views.size()));
    call.Return(std::move(results));
  };
}

// For the in-place form of an operator.
ViewKernel Becoming(const char* name, const char* overload, Recipe recipe) {
  return [op = Find(name, overload), recipe](const OperatorCall& call, Wrapper& self) {
    ViewPtr view = Views(op, call, self, recipe)[0];
    CheckBounds(self, view.get());
    Become(self, std::move(view));
    call.Return(call[0]);
  };
}

void SameAgain(const OperatorCall& call, Wrapper& self) {
  call.Return(Alias(self, SharedViewOf(self)));
}

// PyTorch appends a step of its own, which becomes part of ours.
View& AddForeignStep(const OperatorCall& call, Wrapper& self, const Tensor& geometry) {
  self.sync_();
  ViewPtr parent = SharedViewOf(self);
  call.PassOn();
  auto& result = *static_cast<Wrapper*>(call[0].toTensor().unsafeGetTensorImpl());
  auto view = std::make_shared<View>(View::kForeign, parent, geometry);
  view->foreign = result.view_metas_.back();
  result.view_metas_ = {view};
  return *view;
}

void Foreign(const OperatorCall& call, Wrapper& self) {
  AddForeignStep(call, self, GeometryOf(self));
}

// An XLA tensor has no conjugate or negative bit: such a view's value is computed. Its elements are
// not those in its source's memory, so it is a memory of its own, laid out as a copy would be.
void Computed(const OperatorCall& call, Wrapper& self) {
  Tensor before = GeometryOf(self);
  const std::string* unknown_since = UnknownSince(self);
  at::DimVector strides = before.is_non_overlapping_and_dense()
                              ? at::DimVector(before.strides())
                              : at::DimVector(at::IntArrayRef(
                                    at::infer_dense_strides(before.sizes(), before.strides())));
  View& view = AddForeignStep(call, self, Strided(before.sizes(), strides, before.scalar_type()));
  view.BecomeRoot();
  view.unknown_since = unknown_since;
}

// Libraries write `x[a:b] = part` after a kernel has filled `part = x[a:b]`. CUDA skips it too.
void CopyUnlessSame(const OperatorCall& call, Wrapper& self) {
  const Wrapper* source = Followed(call[1].toTensor());
  // Once a view has a value, torch_xla's functions may have changed that in place.
  if (!source || &StorageOf(*source) != &StorageOf(self) || source->is_up_to_date())
    return call.PassOn();
  const View *from = ViewOf(*source), *to = ViewOf(self);
  bool is_same = from && to && HasOnlyPlainSteps(*from) && HasOnlyPlainSteps(*to) &&
                 AreSame(from->geometry, to->geometry);
  is_same ? call.Return(call[0]) : call.PassOn();
}

// `select_backward` or `slice_backward`, whose own kernels build the position into the graph.
void PlaceGradient(const OperatorCall& call, View::Kind kind) {
  const Tensor& gradient = call[0].toTensor();
  if (!call[1].isIntList() || !LazyStateOf(gradient)) return call.PassOn();
  Tensor placed = [&] {
    Bare bare;
    Tensor whole = RowMajor(call[1].toDimVector(), gradient.scalar_type());
    int64_t dim = at::maybe_wrap_dim(call[2].toInt(), whole.dim()), start = call[3].toInt();
    int64_t stride = kind == View::kSlice ? call[5].toInt() : 1;
    Tensor part = kind == View::kSlice ? whole.slice(dim, start, call[4].toInt(), stride)
                                       : whole.select(dim, start);
    View step(kind, nullptr, part, {dim, FirstIndex(start, whole.size(dim)), stride});
    if (part.sizes() != gradient.sizes() || !Window(step, step, whole).IsMoving()) return Tensor();
    return Window(step, step, at::zeros(whole.sizes(), gradient.options())).PutMoving(gradient);
  }();
  placed.defined() ? call.Return(std::move(placed)) : PassOnOrRepeat(call);
}

}  // namespace

void InstallViewKernels() {
  for (const char* name : {"alias", "detach", "lift_fresh"}) OnWrappers(name, SameAgain);
  // `torch.tensor` ends with this, which gets here in inference mode and in a custom operator.
  OnWrappers("detach_",
             [](const OperatorCall& call, Wrapper&) { call.Return(Tensor(call[0].toTensor())); });
  for (const char* name : {"_fw_primal", "_make_dual"}) OnWrappers(name, Foreign);
  for (const char* name : {"_conj", "_neg_view"}) OnWrappers(name, Computed);
  for (auto [name, recipe] : std::initializer_list<std::pair<const char*, Recipe>>{
           {"_reshape_alias", Reshape},
           {"squeeze", Reshape},
           {"squeeze.dim", Reshape},
           {"squeeze.dims", Reshape},
           {"unsqueeze", Reshape},
           {"t", T},
           {"transpose.int", Transpose},
           {"permute", Permute},
           {"slice.Tensor", Slice},
           {"select.int", Select},
           {"split.Tensor", Split},
           {"split_with_sizes", Split},
           {"unbind.int", Unbind},
           {"expand", Expand},
           {"diagonal", Diagonal},
           {"unfold", Anywhere},
           {"as_strided", Anywhere},
           {"view_as_real", Retype},
       }) {
    OnWrappers(name, Making(recipe));
  }
  OnWrappers("unsafe_split.Tensor", Making(Split, Find("aten::split", "Tensor")));
  OnWrappers("unsafe_split_with_sizes", Making(Split, Find("aten::split_with_sizes")));
  for (const char* name : {"view", "_unsafe_view"}) {
    OnWrappers(name, [possible = Making(Reshape, Find("aten::view"))](const OperatorCall& call,
                                                                      Wrapper& self) {
      ViewPtr view = ImpossibleView(self, call[1].toDimVector());
      view ? call.Return(Alias(self, view)) : possible(call, self);
    });
  }
  OnWrappers("view.dtype", [possible = Making(Retype)](const OperatorCall& call, Wrapper& self) {
    ViewPtr view = ImpossibleRetyping(self, call[1].toScalarType());
    view ? call.Return(Alias(self, view)) : possible(call, self);
  });
  OnWrappers(
      "view_as_complex", [possible = Making(Retype)](const OperatorCall& call, Wrapper& self) {
        bool are_pairs =
            self.dim() && self.size(-1) == 2 && c10::isFloatingType(self.value_.scalar_type());
        ViewPtr view = are_pairs
                           ? ImpossibleRetyping(self, c10::toComplexType(self.value_.scalar_type()))
                           : nullptr;
        view ? call.Return(Alias(self, view).squeeze(-1)) : possible(call, self);
      });

  OnWrappers("t_", Becoming("aten::t", "", T));
  OnWrappers("transpose_", Becoming("aten::transpose", "int", Transpose));
  OnWrappers("squeeze_", Becoming("aten::squeeze", "", Reshape));
  OnWrappers("squeeze_.dim", Becoming("aten::squeeze", "dim", Reshape));
  OnWrappers("squeeze_.dims", Becoming("aten::squeeze", "dims", Reshape));
  OnWrappers("unsqueeze_", Becoming("aten::unsqueeze", "", Reshape));
  OnWrappers("as_strided_", Becoming("aten::as_strided", "", Anywhere));
  OnWrappers("copy_", CopyUnlessSame);
  InstallResizingKernels();
  for (auto [name, kind] :
       {std::pair("select_backward", View::kSelect), std::pair("slice_backward", View::kSlice)}) {
    Override(name, c10::DispatchKey::XLA,
             [kind = kind](const OperatorCall& call) { PlaceGradient(call, kind); });
  }

  // torch_xla's slice holds on to its source for `as_strided`, which has another kernel here.
  Override("slice_copy.Tensor", c10::DispatchKey::XLA, [](const OperatorCall& call) {
    call.PassOn();
    const Wrapper* wrapper = Followed(call[0].toTensor());
    if (XlaValue* value = WholeValue(wrapper ? wrapper->value_ : call[0].toTensor()))
      value->tensor->base.reset();
  });

  // torch_xla 2.9's kernel takes the values of the views that it ends with, without deriving them.
  Override("convolution_backward", c10::DispatchKey::XLA, [](const OperatorCall& call) {
    auto restore = c10::make_scope_exit([before = SetDeferring(false)] { SetDeferring(before); });
    call.PassOn();
  });
}

}  // namespace torch_xla_triton::tensors
