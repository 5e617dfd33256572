#include "csrc/torch/answers.h"

#include "csrc/torch/exclusive.h"
#include "csrc/torch/method_tables.h"
#include "csrc/torch/wrappers.h"

namespace torch_xla_triton::tensors {
namespace {

// A value's sizes are freed with it, and any operator may replace a deferred value while its caller
// still refers to them. So wherever the wrapper has a copy, that is the answer.
at::IntArrayRef Lasting(at::IntArrayRef of_value, at::IntArrayRef copy) {
  return of_value == copy ? copy : of_value;
}

c10::SymIntArrayRef Lasting(c10::SymIntArrayRef of_value, at::IntArrayRef copy) {
  return c10::asIntArrayRefUnchecked(of_value) == copy ? c10::fromIntArrayRefUnchecked(copy)
                                                       : of_value;
}

}  // namespace

at::IntArrayRef Answering::sizes_custom() const {
  Exclusive exclusive(key_set_);
  const View* view = ViewOf(*this);
  return Lasting(Wrapper::sizes_custom(),
                 view ? view->geometry.sizes() : sizes_and_strides_.sizes_arrayref());
}

c10::SymIntArrayRef Answering::sym_sizes_custom() const {
  Exclusive exclusive(key_set_);
  const View* view = ViewOf(*this);
  return Lasting(Wrapper::sym_sizes_custom(),
                 view ? view->geometry.sizes() : sizes_and_strides_.sizes_arrayref());
}

at::IntArrayRef Answering::strides_custom() const {
  Exclusive exclusive(key_set_);
  const View* view = ViewOf(*this);
  return view ? view->geometry.strides()
              : Lasting(Wrapper::strides_custom(), sizes_and_strides_.strides_arrayref());
}

c10::SymIntArrayRef Answering::sym_strides_custom() const {
  Exclusive exclusive(key_set_);
  const View* view = ViewOf(*this);
  return view ? view->geometry.sym_strides()
              : Lasting(Wrapper::sym_strides_custom(), sizes_and_strides_.strides_arrayref());
}

int64_t Answering::storage_offset_custom() const {
  Exclusive exclusive(key_set_);
  const View* view = ViewOf(*this);
  return view ? view->geometry.storage_offset() : Wrapper::storage_offset_custom();
}

c10::SymInt Answering::sym_storage_offset_custom() const {
  Exclusive exclusive(key_set_);
  const View* view = ViewOf(*this);
  return view ? view->geometry.sym_storage_offset() : Wrapper::sym_storage_offset_custom();
}

c10::SymBool Answering::sym_is_contiguous_custom(at::MemoryFormat format) const {
  Exclusive exclusive(key_set_);
  const View* view = ViewOf(*this);
  if (!view) {
    // torch_xla's values claim to be contiguous in every format.
    bool is_ours = format != at::MemoryFormat::Contiguous && IsRealXla(value_);
    return is_ours ? GeometryOf(*this).is_contiguous(format)
                   : Wrapper::sym_is_contiguous_custom(format);
  }
  // Where the layout is not known, `contiguous()` must copy, to give one that is.
  return !UnknownSince(*this) && view->geometry.is_contiguous(format);
}

bool Answering::is_strides_like_custom(at::MemoryFormat format) const {
  Exclusive exclusive(key_set_);
  const View* view = ViewOf(*this);
  return view ? view->geometry.unsafeGetTensorImpl()->is_strides_like(format)
              : Wrapper::is_strides_like_custom(format);
}

c10::SymBool Answering::sym_is_non_overlapping_and_dense_custom() const {
  Exclusive exclusive(key_set_);
  const View* view = ViewOf(*this);
  if (!view) return Wrapper::sym_is_non_overlapping_and_dense_custom();
  return view->geometry.is_non_overlapping_and_dense();
}

int64_t Answering::dim_custom() const {
  Exclusive exclusive(key_set_);
  return Wrapper::dim_custom();
}

int64_t Answering::numel_custom() const {
  Exclusive exclusive(key_set_);
  return Wrapper::numel_custom();
}

c10::SymInt Answering::sym_size_custom(int64_t dim) const {
  Exclusive exclusive(key_set_);
  return Wrapper::sym_size_custom(dim);
}

c10::Device Answering::device_custom() const {
  Exclusive exclusive(key_set_);
  return Wrapper::device_custom();
}

c10::Layout Answering::layout_impl() const {
  Exclusive exclusive(key_set_);
  return Wrapper::layout_impl();
}

c10::intrusive_ptr<c10::TensorImpl> Answering::shallow_copy_and_detach(
    const c10::VariableVersion& version, bool may_change) const {
  return Answering::shallow_copy_and_detach(c10::VariableVersion(version), may_change);
}

c10::intrusive_ptr<c10::TensorImpl> Answering::shallow_copy_and_detach(
    c10::VariableVersion&& version, bool may_change) const {
  Exclusive exclusive(key_set_);
  auto copy = Wrapper::shallow_copy_and_detach(std::move(version), may_change);
  if (IsRealXla(value_) && copy->key_set().has(c10::DispatchKey::Functionalize))
    NoteAliases(*this, static_cast<Wrapper&>(*copy));
  return copy;
}

void Answering::shallow_copy_from(const c10::intrusive_ptr<TensorImpl>& source) {
  Exclusive exclusive(key_set_);
  Wrapper::shallow_copy_from(source);
  if (IsRealXla(value_)) NoteAliases(static_cast<Wrapper&>(*source), *this);
}

void InstallAnswers() {
  using Copy = c10::intrusive_ptr<c10::TensorImpl>;
  using Version = c10::VariableVersion;
  static_assert(sizeof(Answering) == sizeof(Wrapper));
  Tensor value = RowMajor({2, 3}, at::kFloat);
  auto theirs = c10::make_intrusive<Wrapper>(value);
  auto ours = c10::make_intrusive<Answering>(value);
  for (size_t slot : {
           SlotOf(&Answering::sizes_custom),
           SlotOf(&Answering::sym_sizes_custom),
           SlotOf(&Answering::strides_custom),
           SlotOf(&Answering::sym_strides_custom),
           SlotOf(&Answering::storage_offset_custom),
           SlotOf(&Answering::sym_storage_offset_custom),
           SlotOf(&Answering::sym_is_contiguous_custom),
           SlotOf(&Answering::is_strides_like_custom),
           SlotOf(&Answering::sym_is_non_overlapping_and_dense_custom),
           SlotOf(&Answering::dim_custom),
           SlotOf(&Answering::numel_custom),
           SlotOf(&Answering::sym_size_custom),
           SlotOf(&Answering::device_custom),
           SlotOf(&Answering::layout_impl),
           SlotOf<Copy (Answering::*)(const Version&, bool) const>(
               &Answering::shallow_copy_and_detach),
           SlotOf<Copy (Answering::*)(Version&&, bool) const>(&Answering::shallow_copy_and_detach),
           SlotOf(&Answering::shallow_copy_from),
       }) {
    Overwrite(MethodTable(*theirs) + slot, MethodTable(*ours)[slot]);
  }

  Tensor geometry = Strided({2, 3}, {1, 2}, at::kFloat);
  theirs->view_metas_.push_back(std::make_shared<View>(View::kLayout, nullptr, geometry));
  Tensor copy(theirs->shallow_copy_and_detach(c10::VariableVersion(0), true));
  TORCH_CHECK(copy.strides() == geometry.strides() && !copy.is_contiguous(),
              "This build of torch lays out its tensors differently from the one that "
              "torch_xla_triton was built with. Reinstall torch_xla_triton.");
}

}  // namespace torch_xla_triton::tensors
