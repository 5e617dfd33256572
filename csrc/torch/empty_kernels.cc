// `torch.empty` and its relatives, whose results are fresh. None touches the lazy graph.
// See Note [Deferred values] in tensors/storage.py.
#include <ATen/Dispatch_v2.h>
#include <ATen/EmptyTensor.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/strides.h>

#include "csrc/torch/kernels.h"
#include "csrc/torch/layouts.h"
#include "csrc/torch/modes.h"
#include "csrc/torch/wrappers.h"

namespace torch_xla_triton::tensors {
namespace {

struct Options {
  at::ScalarType type;
  c10::Device place;
};

// From the four arguments that start at `first`. Nothing if torch_xla's own kernel has to decide.
std::optional<Options> OptionsOf(const OperatorCall& call, size_t first, const Wrapper* like) {
  auto layout = call[first + 1].toOptional<at::Layout>().value_or(at::kStrided);
  auto given = call[first + 2].toOptional<c10::Device>();
  c10::Device place = given.value_or(like ? like->value_.device() : c10::Device(at::kXLA));
  bool is_pinned = call[first + 3].toOptional<bool>().value_or(false);
  if (layout != at::kStrided || !place.is_xla() || is_pinned) return {};
  if (given || !like) {
    const auto& devices = *c10::impl::getDeviceGuardImpl(at::kXLA);
    if (!place.has_index()) place = devices.getDevice();
    if (place.index() && place.index() >= devices.deviceCount()) return {};
  }
  at::ScalarType usual = like ? like->value_.scalar_type() : c10::get_default_dtype_as_scalartype();
  return Options{call[first].toOptional<at::ScalarType>().value_or(usual), place};
}

bool AreNumbers(const c10::IValue& list) {
  auto items = list.toListRef();
  return std::all_of(items.begin(), items.end(),
                     [](const c10::IValue& item) { return item.isInt(); });
}

// What deterministic mode puts into new memory.
c10::Scalar Filler(at::ScalarType type) {
  if (type == at::kBool) return true;
  if (!at::isIntegralType(type, /*includeBool=*/false)) return NAN;
  return AT_DISPATCH_V2(type, "empty",
                        AT_WRAP([] { return c10::Scalar(std::numeric_limits<scalar_t>::max()); }),
                        AT_EXPAND(AT_INTEGRAL_TYPES_V2));
}

void ReturnNew(const OperatorCall& call, Tensor result) {
  if (MustFillNewMemory()) {
    c10::impl::ExcludeDispatchKeyGuard unseen(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
    result.fill_(Filler(result.scalar_type()));
  }
  call.Return(std::move(result));
}

void Return(const OperatorCall& call, at::IntArrayRef sizes, std::optional<at::MemoryFormat> format,
            Options options) {
  at::detail::check_size_nonnegative(sizes);
  at::DimVector strides = c10::contiguous_strides(sizes);
  if (format && format != at::MemoryFormat::Contiguous) {
    strides = at::DimVector(at::detail::empty_meta(sizes, options.type, format).strides());
  }
  ReturnNew(call, Empty(sizes, strides, options.type, options.place));
}

// Its arguments are the sizes, perhaps the strides, and the options. Before them may be a tensor.
void Allocate(const OperatorCall& call, bool has_self, bool has_strides) {
  const Wrapper* self = has_self ? Followed(call[0].toTensor()) : nullptr;
  // Below functionalization, a kernel's results are bare values.
  bool wants_wrapper =
      has_self ? self != nullptr
               : !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::Functionalize);
  size_t first_option = has_self + 1 + has_strides;
  if (!wants_wrapper || !AreNumbers(call[has_self])) return call.PassOn();
  std::optional<Options> options = OptionsOf(call, first_option, self);
  if (!options) return call.PassOn();
  at::DimVector sizes = call[has_self].toDimVector();
  if (!has_strides) {
    return Return(call, sizes,
                  has_self ? std::nullopt : call[first_option + 4].toOptional<at::MemoryFormat>(),
                  *options);
  }
  at::DimVector strides = call[has_self + 1].toDimVector();
  Strided(sizes, strides, options->type);  // Checks them.
  ReturnNew(call, Empty(sizes, strides, options->type, options->place));
}

void AllocateLike(const OperatorCall& call) {
  const Tensor& like = call[0].toTensor();
  const Wrapper* self = Followed(like);
  std::optional<Options> options = self ? OptionsOf(call, 1, self) : std::nullopt;
  if (!options) return call.PassOn();
  auto format = call[5].toOptional<at::MemoryFormat>().value_or(at::MemoryFormat::Preserve);
  if (format != at::MemoryFormat::Preserve || !ViewOf(*self)) {
    at::DimVector sizes(like.sizes());
    return Return(call, sizes,
                  format == at::MemoryFormat::Preserve ? at::MemoryFormat::Contiguous : format,
                  *options);
  }
  Tensor result = Empty(like.sizes(), PreservedStrides(like), options->type, options->place);
  if (const std::string* cause = UnknownSince(*self))
    ApplyRule(cause, Rule::kLikeInput, like, result);
  ReturnNew(call, std::move(result));
}

// Functionalization would wrap the result whatever its device, and a wrapper has no memory. These
// operators use only their model's geometry, so a CPU tensor that is never touched can take its
// place.
void AllowOtherDevices(const std::string& name) {
  Override(name, c10::DispatchKey::Functionalize, [](const OperatorCall& call) {
    const Wrapper* model = Followed(call[0].toTensor());
    if (!model) return call.PassOn();
    const c10::IValue& place = call[*call.op.schema().argumentIndexWithName("device")];
    if (place.isNone() || place.toDevice().is_xla()) return call.PassOn();
    Bare bare;
    call[0] = Tensor(at::detail::empty_strided_cpu(model->sizes(), model->strides(),
                                                   model->value_.scalar_type()));
    call.op.callBoxed(&call.stack);
  });
}

// The same for `linspace` and `logspace`, whose ends may be XLA tensors wherever the result goes.
void ReadEndsForOtherDevices(const std::string& name) {
  Override(name, c10::DispatchKey::Functionalize, [](const OperatorCall& call) {
    auto place = call[*call.op.schema().argumentIndexWithName("device")].toOptional<c10::Device>();
    bool has_ours = false;
    for (size_t end : {0, 1}) {
      if ((place && place->is_xla()) || !call[end].isTensor()) continue;
      if (!Followed(call[end].toTensor())) continue;
      call[end] = call[end].toTensor().cpu();
      has_ours = true;
    }
    has_ours ? call.op.callBoxed(&call.stack) : call.PassOn();
  });
}

}  // namespace

void InstallEmptyKernels() {
  using c10::DispatchKey;
  auto allocating = [](bool has_self, bool has_strides) {
    return [=](const OperatorCall& call) { Allocate(call, has_self, has_strides); };
  };
  Override("empty.memory_format", DispatchKey::XLA, allocating(false, false));
  Override("empty_strided", DispatchKey::XLA, allocating(false, true));
  Override("new_empty", DispatchKey::Functionalize, allocating(true, false));
  Override("new_empty_strided", DispatchKey::Functionalize, allocating(true, true));
  Override("empty_like", DispatchKey::Functionalize, AllocateLike);
  for (const char* name :
       {"empty_like", "full_like", "ones_like", "zeros_like", "rand_like", "randn_like",
        "randint_like", "randint_like.low_dtype", "randint_like.Tensor", "new_empty",
        "new_empty_strided", "new_full", "new_ones", "new_zeros"}) {
    AllowOtherDevices(name);
  }
  for (std::string ends : {".Tensor_Tensor", ".Tensor_Scalar", ".Scalar_Tensor"}) {
    ReadEndsForOtherDevices("linspace" + ends);
    ReadEndsForOtherDevices("logspace" + ends);
  }
}

}  // namespace torch_xla_triton::tensors
