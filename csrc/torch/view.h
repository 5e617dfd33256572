// Where a tensor lies in its storage, and how its value follows from the storage's.
// See Note [Views] in tensors/storage.py.
#pragma once

#include <ATen/FunctionalTensorWrapper.h>

#include <memory>
#include <string>

#include "csrc/torch/positions.h"

namespace torch::lazy {
class Node;
}

namespace torch_xla_triton::tensors {

using at::Tensor;
using Wrapper = at::FunctionalTensorWrapper;
using at::functionalization::FunctionalStorageImpl;
using at::functionalization::ViewMeta;

class Addresses;
struct View;
using ViewPtr = std::shared_ptr<View>;

// PyTorch gives a wrapper a list of steps. Here it has at most one, which links to those before it,
// and a wrapper that has none is all of its storage, in row-major order.
struct View final : ViewMeta {
  enum Kind {
    // The storage's own value, which CUDA would not lay out in row-major order.
    kLayout,
    kReshape,
    // `numbers` are the dimensions.
    kPermute,
    // `numbers` are the dimension, the start and the step.
    kSlice,
    // `numbers` are the dimension and the index.
    kSelect,
    // `numbers` are the offset and the two dimensions.
    kDiagonal,
    kExpand,
    kRetype,
    // The parent is all the memory, flat, and the geometry picks from it.
    kStrided,
    // `foreign` is PyTorch's own step.
    kForeign,
  };

  View(Kind kind, ViewPtr parent, Tensor geometry, at::DimVector numbers = {});
  ~View() override;

  // This view's value, from the storage's.
  Tensor forward(const Tensor& base) override;
  // The storage's value, once this view has been given another.
  Tensor reverse(const Tensor& base, const Tensor& changed) override;

  // This view's value, from its parent's.
  Tensor FromParent(const Tensor& source) const;
  // The same, with the position of a slice or select built into the graph.
  Tensor Derive(const Tensor& source) const;
  // The parent's value, once this slice or select has been given another.
  Tensor Scatter(const Tensor& source, const Tensor& changed) const;
  bool IsCut() const { return kind == kSlice || kind == kSelect; }
  // Makes it the start of a memory of its own, as if CUDA had copied.
  void BecomeRoot() { root = this; }

  const Kind kind;
  const ViewPtr parent;
  // A meta tensor with CUDA's sizes, strides and offset.
  const Tensor geometry;
  const at::DimVector numbers;
  const int depth;
  std::shared_ptr<ViewMeta> foreign;
  // The view that is all the memory which `geometry` refers to. Null for a row-major storage.
  View* root;
  // Of a root. The operator that made it, if CUDA's layout for its result is not known.
  const std::string* unknown_since = nullptr;
  // Of a root. Made by the first `data_ptr()`.
  std::unique_ptr<Addresses> addresses;

  // The rest is of a slice or select. See Note [Positions].
  // Its storage's, or null if no tensor is this view.
  std::shared_ptr<StoragePositions> positions;
  // Whether a sync has found it unused among many like it.
  bool is_waiting_piece = false;
  // The value that it was last given at a moving position.
  mutable std::weak_ptr<torch::lazy::Node> moving_node;
  // If defined, the parent's value for as long as the storage has the value with that id.
  Tensor parents_value;
  int64_t id_of_base = -1;

 private:
  // `Derive`, by means of the dispatcher.
  Tensor Trace(const Tensor& source) const;
  bool HasParentsValue(const Tensor& base) const;
  Tensor Undo(const Tensor& base, const Tensor& changed) const;
  int64_t SliceEnd() const;
};

// A compiler's stand-in for an XLA tensor is a wrapper too, but its value is a Python tensor.
inline bool IsRealXla(const Tensor& value) {
  return value.key_set().has(c10::DispatchKey::XLA) &&
         !value.key_set().has(c10::DispatchKey::Python);
}

// Null unless `tensor` is a real XLA tensor that has no view steps of PyTorch's own.
Wrapper* Followed(const Tensor& tensor);
// Null if `wrapper` has no view of ours.
View* ViewOf(const Wrapper& wrapper);
ViewPtr SharedViewOf(const Wrapper& wrapper);
ViewPtr RootOf(const Wrapper& wrapper);
// The operator because of which the layout is not known, or null.
const std::string* UnknownSince(const Wrapper& wrapper);

inline FunctionalStorageImpl& StorageOf(const Wrapper& wrapper) {
  return *wrapper.functional_storage_impl();
}

// Whether the value of `view` is the storage's own.
inline bool IsLikeBase(const View* view) { return !view || view->kind == View::kLayout; }
// Whether its geometry alone says which of the storage's elements it has.
bool HasOnlyPlainSteps(const View& last);

Tensor Reshaped(const Tensor& value, at::IntArrayRef sizes);
Tensor RowMajor(at::IntArrayRef sizes, at::ScalarType type);
Tensor Strided(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType type);
bool HasRowMajorStrides(at::IntArrayRef sizes, at::IntArrayRef strides);
Tensor GeometryOf(const Wrapper& wrapper);
// Of a tensor with no gaps: its dimensions, from the slowest in memory to the fastest.
at::DimVector MemoryOrder(at::IntArrayRef sizes, at::IntArrayRef strides);

// The view that has `geometry` in the memory of `root`, whose own geometry is `memory`.
ViewPtr ByGeometry(ViewPtr root, const Tensor& memory, Tensor geometry);

// While it lives, operators go straight to their kernels, whatever the caller's modes.
class Bare {
 public:
  Bare();

 private:
  c10::impl::ForceDispatchKeyGuard keys_;
};

}  // namespace torch_xla_triton::tensors
