// Makes XLA tensors, and reads and writes the storage behind them.
// See Note [Views] and Note [Deferred values] in tensors/storage.py.
#pragma once

#include "csrc/torch/view.h"

namespace torch_xla_triton::tensors {

// A tensor that shares the storage of `source`, and is `view` of it. `pieces` counts the views that
// are being made together.
Tensor Alias(const Wrapper& source, ViewPtr view, size_t pieces = 1);
// Makes `wrapper` itself another view of its storage.
void Become(Wrapper& wrapper, ViewPtr view);
// All the memory that the strides and offset of `wrapper` refer to.
Tensor MemoryOf(const Wrapper& wrapper);
Tensor MemoryGeometryOf(const Wrapper& wrapper);
// The same for a root, which may be null, of `storage`.
Tensor MemoryOf(const c10::Storage& storage, ViewPtr root);

// A tensor with no contents yet. Its strides may leave gaps.
Tensor Empty(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType type,
             c10::Device place);
bool IsFresh(const Wrapper& wrapper);

// A tensor of the first `sizes` elements of `padded`, which is cut only when something uses it.
// `strides` leave no gaps. See Note [Buckets] in compile/buckets.
Tensor Trimmed(const Tensor& padded, at::IntArrayRef sizes, at::IntArrayRef strides);
// The same at once, for a bare value.
Tensor FirstElements(Tensor value, at::IntArrayRef sizes);
// The padded value behind its storage. Undefined if there is none, or once it has been cut.
Tensor PaddedBase(const Wrapper& wrapper);

// Gives a new result the strides that it would have on CUDA, which leave no gaps.
void LayOut(Wrapper& result, at::IntArrayRef strides, const std::string* unknown_since = nullptr);

// A new result, from its bare value. `layout` is a meta tensor, or undefined for a row-major one.
Tensor Wrapped(const Tensor& value, const Tensor& layout, const std::string* unknown_since);

// The storage's value, with every write applied.
const Tensor& CurrentBase(const Wrapper& wrapper);
// Lets XLA put the value `after` in the buffer of `before`.
void ReuseBuffer(const Tensor& before, const Tensor& after);
// Gives the whole storage another value. With `in_place`, XLA may reuse the old one's buffer.
void ReplaceBase(Wrapper& wrapper, const Tensor& value, bool in_place);
// The same for the part that `wrapper` is.
void Write(Wrapper& wrapper, const Tensor& value, bool in_place);
// Frees the storage's value. Until it is written again, it is as after `torch.empty`.
void Discard(Wrapper& wrapper);
// An alias keeps its old value until it is next used, and a sync would compute that too. This drops
// those of `alias` and of the tensor that it was taken from.
void DropOldValues(const Tensor& alias);
// The same for every alias. An old value would also keep its buffer from being reused.
void DropAllOldValues();

// For two wrappers that have come to share a storage.
void NoteAliases(const Wrapper& source, Wrapper& alias);
// The live wrappers that were noted so.
std::vector<Tensor> AllAliases();

// Readies the deferred values for a sync, which computes only those that exist.
void SettleDeferred();
// The part of that which any graph needs: pieces that wait give up their values. See Note
// [Positions].
void ReleasePieces(const std::vector<Tensor>& except_for = {});

// With false, the new tensors of this thread get their values at once. Gives the earlier setting.
bool SetDeferring(bool wanted);

// A strong reference, or null if `target` is being destroyed.
template <typename Target>
c10::intrusive_ptr<Target> Revive(Target* target) {
  auto count = target->refcount_.load();
  while (count && !target->refcount_.compare_exchange_weak(count, count + 1)) {
  }
  return c10::intrusive_ptr<Target>::reclaim(count ? target : nullptr);
}

}  // namespace torch_xla_triton::tensors
