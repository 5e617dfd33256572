// Operators that give a tensor other sizes or another storage: `resize_`, `set_`, and any `out=` of
// the wrong size. Functionalization would resize the storage's value under its other aliases, or
// forbid writes to them.
#include <ATen/EmptyTensor.h>

#include "csrc/torch/kernels.h"
#include "csrc/torch/wrappers.h"

namespace torch_xla_triton::tensors {
namespace {

bool HasAliases(const Wrapper& wrapper) {
  return wrapper.storage_.use_count() > 1 || !IsLikeBase(ViewOf(wrapper));
}

// Makes `self` an alias of `source`. Its old aliases keep their storage.
void Rebind(Wrapper& self, const Tensor& source) {
  c10::DispatchKeySet keys = self.key_set_;
  self.shallow_copy_from(source.getIntrusivePtr());
  self.key_set_ = keys;
}

Tensor EmptyLike(const Wrapper& like, at::IntArrayRef sizes,
                 std::optional<at::MemoryFormat> format = {}) {
  at::ScalarType type = like.value_.scalar_type();
  Tensor geometry = at::detail::empty_meta(sizes, type, format);
  return Empty(sizes, geometry.strides(), type, like.value_.device());
}

void Resize(Wrapper& self, at::IntArrayRef sizes, std::optional<at::MemoryFormat> format = {}) {
  Tensor before = GeometryOf(self), memory = MemoryGeometryOf(self);
  if (!format && before.sizes() == sizes) return;
  Tensor after = at::detail::empty_meta(sizes, before.scalar_type(), format);
  if (after.nbytes() + before.storage_offset() * before.itemsize() <= memory.nbytes()) {
    after.unsafeGetTensorImpl()->set_storage_offset(before.storage_offset());
    return Become(self, ByGeometry(RootOf(self), memory, after));
  }
  TORCH_CHECK(!memory.numel() || self.storage_.use_count() == 1, "An XLA tensor cannot grow from ",
              before.sizes(), " to ", sizes,
              " while other tensors share its memory. Resize a clone() of it.");
  Tensor grown = EmptyLike(self, sizes, format);
  int64_t kept = memory.nbytes() / before.itemsize() - before.storage_offset();
  if (kept > 0) {
    auto first_elements = [&](const Wrapper& wrapper) {
      Tensor geometry = RowMajor({kept}, before.scalar_type());
      geometry.unsafeGetTensorImpl()->set_storage_offset(wrapper.storage_offset());
      return ByGeometry(RootOf(wrapper), MemoryGeometryOf(wrapper), geometry);
    };
    Wrapper& target = *Followed(grown);
    Tensor old = first_elements(self)->forward(CurrentBase(self));
    ReplaceBase(target, first_elements(target)->reverse(CurrentBase(target), old), false);
  }
  Rebind(self, grown);
}

// The operator writes to stand-ins, so that its results' sizes are known before a storage changes.
void WriteOutArguments(const OperatorCall& call) {
  const auto& parameters = call.op.schema().arguments();
  c10::SmallVector<std::pair<Tensor, Tensor>, 2> outs;
  for (size_t i = 0; i < parameters.size(); ++i) {
    Wrapper* out =
        parameters[i].is_out() && call[i].isTensor() ? Followed(call[i].toTensor()) : nullptr;
    if (!out || !HasAliases(*out)) continue;
    outs.emplace_back(call[i].toTensor(), EmptyLike(*out, out->sizes()));
    call[i] = outs.back().second;
  }
  call.PassOn();
  for (auto& [out, stand_in] : outs) {
    const Tensor& value = CurrentBase(*Followed(stand_in));
    Resize(*Followed(out), value.sizes());
    Write(*Followed(out), value, true);
    for (size_t i = 0; i < call.size(); ++i) {
      if (call[i].isTensor() && call[i].toTensor().is_same(stand_in)) call[i] = out;
    }
  }
}

void InPlace(const std::string& name, std::function<void(const OperatorCall&, Wrapper&)> change) {
  Override(name, c10::DispatchKey::Functionalize, [change](const OperatorCall& call) {
    Wrapper* self = Followed(call[0].toTensor());
    if (!self) return call.PassOn();
    change(call, *self);
    call.Return(call[0]);
  });
}

}  // namespace

void InstallResizingKernels() {
  InPlace("resize_", [](const OperatorCall& call, Wrapper& self) {
    Resize(self, call[1].toDimVector(), call[2].toOptional<at::MemoryFormat>());
  });
  InPlace("resize_as_", [](const OperatorCall& call, Wrapper& self) {
    const Tensor& like = call[1].toTensor();
    auto format = call[2].toOptional<at::MemoryFormat>();
    if (format == at::MemoryFormat::Preserve) format = like.suggest_memory_format();
    Resize(self, at::DimVector(like.sizes()), format);
  });
  InPlace("set_", [](const OperatorCall&, Wrapper& self) { Rebind(self, EmptyLike(self, {0})); });
  InPlace("set_.source_Tensor", [](const OperatorCall& call, Wrapper& self) {
    const Tensor& source = call[1].toTensor();
    TORCH_CHECK(
        Followed(source) && source.device() == self.device() && source.dtype() == self.dtype(),
        "set_: 'source' must be a tensor of ", self.dtype(), " on ", self.device(),
        ", but is one of ", source.dtype(), " on ", source.device(), ".");
    Rebind(self, Alias(*Followed(source), SharedViewOf(*Followed(source))));
  });
  for (const char* name : {"set_.source_Storage", "set_.source_Storage_storage_offset"}) {
    InPlace(name, [](const OperatorCall&, Wrapper&) {
      TORCH_CHECK_NOT_IMPLEMENTED(false,
                                  "set_: an XLA tensor cannot be made from a storage. Use "
                                  "x.set_(y.as_strided(size, stride, offset)).");
    });
  }

  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (!op || name.getNamespace() != "aten") continue;
    const auto& parameters = op->schema().arguments();
    if (!parameters.empty() && parameters.back().is_out() &&
        op->hasKernelForDispatchKey(c10::DispatchKey::Functionalize)) {
      Override(c10::toString(name).substr(std::strlen("aten::")), c10::DispatchKey::Functionalize,
               WriteOutArguments);
    }
  }
}

}  // namespace torch_xla_triton::tensors
