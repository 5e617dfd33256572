#include "csrc/torch/autocast_kernels.h"

#include "csrc/torch/kernels.h"

namespace torch_xla_triton::tensors {
namespace {

// As on CUDA, the other 16-bit float is an error unless a float32 comes before it.
at::ScalarType WidestType(const OperatorCall& call, at::ScalarType lower) {
  for (size_t i = 0; i < call.size(); ++i) {
    if (!call[i].isTensor()) continue;
    const Tensor& tensor = call[i].toTensor();
    if (!tensor.defined() || !tensor.is_xla() || !tensor.is_floating_point()) continue;
    at::ScalarType type = tensor.scalar_type();
    if (type == at::kFloat) return type;
    TORCH_CHECK(type == lower || type == at::kDouble, "Unexpected floating ScalarType ", type,
                " in ", call.op.schema().name(), ", under autocast to ", lower);
  }
  return lower;
}

void CastArguments(const OperatorCall& call, at::ScalarType type) {
  auto cast = [type](const Tensor& t) { return at::autocast::cached_cast(type, t, at::kXLA); };
  for (size_t i = 0; i < call.size(); ++i) {
    if (call[i].isTensor()) {
      call[i] = cast(call[i].toTensor());
    } else if (call[i].isTensorList()) {
      std::vector<Tensor> tensors = call[i].toTensorVector();
      std::transform(tensors.begin(), tensors.end(), tensors.begin(), cast);
      call[i] = std::move(tensors);
    }
  }
}

}  // namespace

void CastUnderAutocast(const std::string& name, Cast cast) {
  std::optional<int> dtype = FindOperator(name).schema().argumentIndexWithName("dtype");
  Override(name, c10::DispatchKey::AutocastXLA, [cast, dtype](const OperatorCall& call) {
    c10::impl::ExcludeDispatchKeyGuard autocast_off(c10::DispatchKey::AutocastXLA);
    at::ScalarType lower = at::autocast::get_autocast_dtype(at::kXLA);
    if (cast == Cast::kToLowerPrecision) CastArguments(call, lower);
    if (cast == Cast::kToWidest) CastArguments(call, WidestType(call, lower));
    if (cast == Cast::kToFloat32 || (cast == Cast::kToFloat32ByDefault && call[*dtype].isNone()))
      CastArguments(call, at::kFloat);
    call.op.callBoxed(&call.stack);
  });
}

}  // namespace torch_xla_triton::tensors
