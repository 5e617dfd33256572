#include "csrc/torch/window.h"

#include <ATen/ops/slice_copy.h>
#include <ATen/ops/slice_scatter.h>
#include <c10/util/hash.h>

#include <numeric>

#include "csrc/torch/exclusive.h"
#include "csrc/torch/known_values.h"
#include "csrc/torch/lazy_state.h"
#include "csrc/torch/positions.h"

namespace torch_xla_triton::tensors {

Window::Window(const View& first, const View& last, const Tensor& source)
    : first_(first),
      last_(last),
      source_(source),
      starts_(source.dim(), 0),
      counts_(source.sizes()),
      strides_(source.dim(), 1),
      dims_(source.dim()) {
  std::iota(dims_.begin(), dims_.end(), 0);
  Follow(last);
}

void Window::Follow(const View& step) {
  if (&step != &first_) Follow(*step.parent);
  is_of_waiting_piece_ |= step.is_waiting_piece;
  int64_t dim = dims_[step.numbers[0]];
  starts_[dim] += step.numbers[1] * strides_[dim];
  if (step.kind == View::kSelect) {
    counts_[dim] = 1;
    dims_.erase(dims_.begin() + step.numbers[0]);
  } else {
    counts_[dim] = step.geometry.size(step.numbers[0]);
  }
  strides_[dim] = counts_[dim] > 1 ? strides_[dim] * step.numbers[2] : 1;
}

bool Window::IsMoving() const {
  if (!last_.geometry.numel() || Spans() == source_.sizes()) return false;
  Exclusive exclusive;
  SliceUse slice{size_t(source_.scalar_type()), 0, source_.scalar_type(), false};
  for (size_t dim = 0; dim < starts_.size(); ++dim) {
    int64_t size = source_.size(dim);
    slice.shape = c10::hash_combine(slice.shape, c10::get_hash(size, counts_[dim], strides_[dim]));
    slice.position = slice.position * size + starts_[dim];
    slice.is_row |= counts_[dim] == 1 && size > 1;
  }
  return is_of_waiting_piece_ ? CanMove(slice.type) : Moves(last_.positions.get(), slice);
}

at::DimVector Window::Spans() const {
  at::DimVector spans(counts_);
  for (size_t dim = 0; dim < spans.size(); ++dim) spans[dim] = (spans[dim] - 1) * strides_[dim] + 1;
  return spans;
}

Tensor Window::TakeSpans() const {
  Tensor spans =
      moving_slices.take(source_, at::IntArrayRef(starts_).vec(), at::IntArrayRef(Spans()).vec());
  FollowPart(source_, starts_, spans);
  return spans;
}

Tensor Window::Take() const {
  if (!IsMoving()) return TakeFixed(last_);
  Tensor value = TakeSpans();
  for (size_t dim = 0; dim < strides_.size(); ++dim) {
    if (strides_[dim] > 1) value = at::slice_copy(value, dim, 0, value.size(dim), strides_[dim]);
  }
  value = Reshaped(value, last_.geometry.sizes());
  last_.moving_node = LazyStateOf(value)->ir_value.node;
  return value;
}

Tensor Window::Put(const Tensor& changed) const {
  return IsMoving() ? PutMoving(changed) : PutFixed(last_, changed);
}

Tensor Window::PutMoving(const Tensor& changed) const {
  Tensor part = Reshaped(changed, counts_);
  if (Spans() != counts_) part = PutInSpans(TakeSpans(), part, 0);
  return moving_slices.put(source_, at::IntArrayRef(starts_).vec(), part);
}

Tensor Window::PutInSpans(const Tensor& spans, const Tensor& changed, size_t dim) const {
  if (dim == strides_.size()) return changed;
  if (strides_[dim] == 1) return PutInSpans(spans, changed, dim + 1);
  Tensor picked = at::slice_copy(spans, dim, 0, spans.size(dim), strides_[dim]);
  return at::slice_scatter(spans, PutInSpans(picked, changed, dim + 1), dim, 0, spans.size(dim),
                           strides_[dim]);
}

Tensor Window::TakeFixed(const View& step) const {
  return step.Derive(&step == &first_ ? source_ : TakeFixed(*step.parent));
}

Tensor Window::PutFixed(const View& step, const Tensor& changed) const {
  if (&step == &first_) return step.Scatter(source_, changed);
  return PutFixed(*step.parent, step.Scatter(TakeFixed(*step.parent), changed));
}

}  // namespace torch_xla_triton::tensors
